"""The bounds on what waits or runs: samples, and bytes of memory. Use them from one event loop."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from multigraft.errors import InvalidRequestError, OverloadedError
from multigraft.server.client import Client

_MOST_FOR_A_TENANT = 0.8  # of the memory, if there are other tenants
_RESERVED = 0.1  # of the memory. Each tenant has a part by its weight, which no other may take.
# Large requests leave some of a tenant's room, so that they cannot shut out the usual ones.
_LARGE_BYTES, _MOST_FOR_LARGE = 1 << 20, 0.875


class SampleBound:
    """Counts the samples that wait or run, for --max-num-queued-reqs.

    A tenant gets its share of the limit even while others hold more than theirs.
    """

    def __init__(self, limit: int, unit: str = "samples") -> None:
        self._limit, self._unit = limit, unit
        self._held: Counter[str] = Counter()  # by tenant
        self._total = self.num_requests = 0

    def check(self, client: Client, count: int = 1) -> None:
        own, limit = self._held[client.tenant.name], self._limit
        # A request that is past the limit by itself is its tenant's only one, or it could not run.
        if own and own + count > client.share * limit and self._total + count > limit:
            raise OverloadedError(
                f"{own:,} {self._unit} are waiting or running, with no room for {count:,} more: "
                f"--max-num-queued-reqs is {limit:,}; try again later"
            )

    @contextmanager
    def hold(self, client: Client, count: int = 1) -> Iterator[None]:
        self.check(client, count)
        name = client.tenant.name
        self._held[name] += count
        self._total += count
        self.num_requests += 1
        try:
            yield
        finally:
            self._held[name] -= count
            self._total -= count
            self.num_requests -= 1
            if not self._held[name]:
                del self._held[name]


class MemoryBound:
    """Counts the bytes that requests hold, from a body's first byte to a response's last."""

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self.num_freed = 0  # bytes, since the start
        self._held: dict[str, tuple[int, float]] = {}  # a tenant's bytes, and its share

    @contextmanager
    def reserve(self, client: Client) -> Iterator["Reservation"]:
        reservation = Reservation(self, client)
        try:
            yield reservation
        finally:
            self.add(client, -reservation.total)

    def most(self, client: Client, is_large: bool = True) -> int:
        """The bytes that a tenant may hold while no other holds any."""
        part = _MOST_FOR_A_TENANT if client.share < 1 else 1
        return int(self.limit * part * (_MOST_FOR_LARGE if is_large else 1))

    def room(self, client: Client, is_large: bool) -> float:
        name, reserve = client.tenant.name, self.limit * _RESERVED
        others = (held for other, held in self._held.items() if other != name)
        used = sum(min(num_bytes, share * reserve) for num_bytes, share in others)
        kept = max((1 - client.share) * reserve - used, 0)
        return min(self.limit - self.total - kept, self.most(client, is_large) - self._own(client))

    def add(self, client: Client, num_bytes: int) -> None:
        self.total += num_bytes
        self.num_freed += max(-num_bytes, 0)
        if own := self._own(client) + num_bytes:
            self._held[client.tenant.name] = own, client.share
        else:
            self._held.pop(client.tenant.name, None)

    def add_unowned(self, num_bytes: int) -> None:
        """Count bytes that belong to no request, and so to no tenant's limit."""
        self.total += num_bytes
        self.num_freed += max(-num_bytes, 0)

    def _own(self, client: Client) -> int:
        return self._held.get(client.tenant.name, (0, 0))[0]


class Reservation:
    """One request's part of a `MemoryBound`, by what it is for."""

    def __init__(self, bound: MemoryBound, client: Client) -> None:
        self.client, self.total = client, 0
        self._bound = bound
        self._parts: dict[str, int] = {}

    def resize(self, **parts: int) -> None:
        """Set the bytes of these parts. If they do not fit, raise and change nothing."""
        bound, client, parts = self._bound, self.client, self._parts | parts
        total = sum(parts.values())
        more, is_large = total - self.total, total > _LARGE_BYTES
        if more > 0 and total > (most := bound.most(client, is_large)):
            cause = max(parts, key=parts.__getitem__)
            raise InvalidRequestError(
                f"the request needs {total:,} bytes of memory, {parts[cause]:,} of them for its "
                f"{cause}, and may have {most:,}; make it smaller, or raise --request-memory-bytes"
            )
        if more > 0 and more > bound.room(client, is_large):
            raise OverloadedError(
                f"requests in progress leave no room for {more:,} more bytes of memory: "
                f"--request-memory-bytes is {bound.limit:,}; try again later"
            )
        bound.add(client, more)
        self._parts, self.total = parts, total
