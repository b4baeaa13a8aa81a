"""Requests that wait for adapter memory or for blocks, and how often others may overtake them."""

from collections import Counter
from collections.abc import Iterable, Set
from typing import Protocol

from multigraft.core.adapter import AdapterRef, LoadedAdapter
from multigraft.core.group import SequenceGroup
from multigraft.core.sequence import Sequence

MAX_OVERTAKES = 64
_MAX_REFUSALS = 8  # of one tenant in one step, since each costs a search of the adapters in memory


class Adapters(Protocol):
    def reserve(self, refs: Set[AdapterRef], pinned: Set[AdapterRef]) -> bool:
        """Start loading `refs`, evicting none of `pinned`. Returns False if they do not fit."""

    def get(self, ref: AdapterRef) -> LoadedAdapter | None:
        """Return a reserved adapter, or None while it loads."""


def refs_of(groups: Iterable[SequenceGroup]) -> set[AdapterRef]:
    return set().union(*[group.refs for group in groups])  # A union hashes no ref again.


class Blocked:
    """The requests that found no room in one kind of memory.

    Once `MAX_OVERTAKES` others have taken some, the later requests of its tenant wait behind such
    a request. Other tenants wait too only while that tenant runs nothing, so a flood holds up none.
    """

    def __init__(self) -> None:
        self._deadlines: dict[SequenceGroup, int] = {}  # in rising order
        self._num_taken = 0
        self._overdue: dict[tuple[str, int], int] | None = None  # None once it is out of date

    def add(self, group: SequenceGroup) -> None:
        self._deadlines.setdefault(group, self._num_taken + MAX_OVERTAKES)

    def discard(self, group: SequenceGroup) -> None:
        self._deadlines.pop(group, None)
        self._overdue = None

    def note_taken(self, group: SequenceGroup) -> None:
        self.discard(group)
        self._num_taken += 1

    def holds_back(self, group: SequenceGroup, running: list[Sequence]) -> bool:
        if self._overdue is None:
            self._overdue = self._oldest_overdue()
        if not self._overdue:
            return False
        call = group.call
        ahead = [key for key, number in self._overdue.items() if number < group.number]
        if any(tenant == call.tenant and priority <= call.priority for tenant, priority in ahead):
            return True
        others = {tenant for tenant, _ in ahead if tenant != call.tenant}
        return any(all(each.group.call.tenant != name for each in running) for name in others)

    def _oldest_overdue(self) -> dict[tuple[str, int], int]:
        """The number of the oldest overdue request, for each tenant and priority."""
        numbers: dict[tuple[str, int], int] = {}
        for group, deadline in self._deadlines.items():
            if deadline > self._num_taken:
                break
            key = group.call.tenant, group.call.priority
            numbers[key] = min(numbers.get(key, group.number), group.number)
        return numbers


class AdapterAdmission:
    """Decides which requests get their adapters. A request pins them from then to its end."""

    def __init__(self, adapters: Adapters) -> None:
        self.admitted: set[SequenceGroup] = set()
        self._adapters, self._blocked = adapters, Blocked()
        self._pinned: set[AdapterRef] | None = None  # worked out once in a step, if it is needed
        self._num_refusals: Counter[str] = Counter()  # by tenant

    def begin_step(self) -> None:
        self._pinned = None
        self._num_refusals.clear()

    def discard(self, group: SequenceGroup) -> None:
        self.admitted.discard(group)
        self._blocked.discard(group)

    def take(self, group: SequenceGroup, running: list[Sequence]) -> bool:
        """Give a request its adapters, or else begin to load them if there is room."""
        if group not in self.admitted and not self._reserve(group, running):
            return False
        wanted = group.request.adapters
        loaded = tuple((got, scale) for ref, scale in wanted if (got := self._adapters.get(ref)))
        if len(loaded) == len(wanted):
            group.adapters = loaded
        return bool(group.adapters)

    def _reserve(self, group: SequenceGroup, running: list[Sequence]) -> bool:
        if self._blocked.holds_back(group, running):
            return False
        if self._pinned is None:
            self._pinned = refs_of(self.admitted)
        tenant = group.call.tenant
        if not group.refs <= self._pinned:
            is_asked = self._num_refusals[tenant] < _MAX_REFUSALS
            if not (is_asked and self._adapters.reserve(group.refs, self._pinned)):
                self._num_refusals[tenant] += 1
                self._blocked.add(group)
                return False
            self._pinned |= group.refs
        self._blocked.note_taken(group)
        self.admitted.add(group)
        return True
