"""Tokens and finish reasons by tenant and adapter, summed from the bills that the log reads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy

from multigraft.engine.token_counts import TokenCounts
from multigraft.server.billing import Bill
from multigraft.server.telemetry.metrics.families import AdapterCap

# A tenant; an adapter, None for the rest or "" for none; and what is counted.
Key = tuple[str, str | None, str]


class Ledger:
    """The sums of one engine's bills. Use it from one event loop only."""

    def __init__(self) -> None:
        self.finished: Counter[Key] = Counter()  # samples, by their finish reason
        self._open: dict[Bill, str] = {}  # with the tenant
        self._by_tenant: Counter[tuple[str, str]] = Counter()
        self._by_adapter: Counter[Key] = Counter()
        self._cap = AdapterCap()

    @contextmanager
    def counting(
        self, bill: Bill, tenant: str, adapters: Sequence[str], counts: TokenCounts
    ) -> Iterator[None]:
        """The bill follows the engine's `counts` until the block ends, however it ends."""
        bill.adapters, bill.counts, self._open[bill] = adapters, counts, tenant
        try:
            yield
        finally:
            bill.counts = copy(counts)  # The engine may finish a step before it sees an abort.
            self._add(bill, self._by_tenant, self._by_adapter)
            del self._open[bill]

    def add_finished(self, bill: Bill, reason: str, num_samples: int) -> None:
        tenant = self._open[bill]
        for name in [self._cap.admit(tenant, name) for name in bill.adapters] or [""]:
            self.finished[tenant, name, reason] += num_samples

    def totals(self) -> tuple[Counter[tuple[str, str]], Counter[Key]]:
        """By tenant and by adapter, with what unfinished requests have used so far."""
        totals = self._by_tenant.copy(), self._by_adapter.copy()
        for bill in self._open:
            self._add(bill, *totals)
        return totals

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        """Those of requests that run, and of those that wait. A prompt counts once it starts."""
        running: set[str] = set()
        waiting: set[str] = set()
        for bill in self._open:
            (running if bill.counts.prompt else waiting).update(bill.adapters)
        return running, waiting

    def _add(
        self, bill: Bill, by_tenant: Counter[tuple[str, str]], by_adapter: Counter[Key]
    ) -> None:
        tokens, tenant = bill.tokens() | {"requests": 1}, self._open[bill]
        if not tokens["prompt"]:  # It never started.
            return
        for kind, count in tokens.items():
            by_tenant[tenant, kind] += count
        for adapter in bill.adapters:
            name = self._cap.admit(tenant, adapter)
            for kind, count in tokens.items():
                by_adapter[tenant, name, kind] += count
