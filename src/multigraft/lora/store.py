"""Decides which adapters are in memory, within a budget of bytes, with no I/O or thread."""

from collections import OrderedDict
from collections.abc import Callable, Set
from itertools import chain, filterfalse

from multigraft.core.adapter import AdapterRef, LoadedAdapter
from multigraft.lora.events import defer_event


class AdapterStore:
    """The caller says which adapters are in use each time, so there is no count to go wrong."""

    def __init__(
        self,
        budget_bytes: int,
        bytes_per_value: int,
        max_count: int | None,
        start_load: Callable[[AdapterRef], None],
    ) -> None:
        self.bytes_used = self.num_loads = self.num_evictions = 0
        self.retired: set[AdapterRef] = set()  # to drop as soon as no request wants them
        self.overdue: set[AdapterRef] = set()  # loading for so long that others may take the room
        self.refs: frozenset[AdapterRef] = frozenset()  # loaded or loading; never changed in place
        self._budget_bytes, self._bytes_per_value = budget_bytes, bytes_per_value
        self._max_count = max_count or 2**63
        self._start_load = start_load
        # The least recently used adapter is first, and one that is loading has the value None.
        self._entries: OrderedDict[AdapterRef, LoadedAdapter | None] = OrderedDict()
        self._newest: dict[str, AdapterRef] = {}  # by source

    def get(self, ref: AdapterRef) -> LoadedAdapter | None:
        self._entries.move_to_end(ref)
        return self._entries[ref]

    def has(self, ref: AdapterRef) -> bool:
        return self._entries.get(ref) is not None

    def is_loading(self, ref: AdapterRef) -> bool:
        return ref in self._entries and not self.has(ref)

    def reserve(self, refs: Set[AdapterRef], pinned: Set[AdapterRef]) -> bool:
        missing = [ref for ref in refs if ref not in self._entries]
        if not missing:
            return True
        excess_bytes = self.bytes_used + sum(map(self._size, missing)) - self._budget_bytes
        excess_count = len(self._entries) + len(missing) - self._max_count
        cause = "memory" if excess_bytes > 0 else "max_cpu_loras"
        victims: list[AdapterRef] = []
        idle = (
            ref
            for ref, resident in self._entries.items()
            if resident and ref not in pinned and ref not in refs
        )
        evictable = chain(idle, filterfalse(pinned.__contains__, self.overdue - refs))
        while excess_bytes > 0 or excess_count > len(victims):
            if (victim := next(evictable, None)) is None:
                return False
            victims.append(victim)
            excess_bytes -= self._size(victim)
        self.num_evictions += len(victims)
        for victim in victims:
            self._evict(victim, cause)
        for ref in missing:
            if older := self._newest.get(ref.source):
                self.retire(older)
            self._entries[ref], self._newest[ref.source] = None, ref
            self.bytes_used += self._size(ref)
            self._start_load(ref)
        self.refs = self.refs.union(missing)  # A union does not hash every ref again.
        return True

    def preload(self, ref: AdapterRef) -> None:
        """Load an adapter ahead of its first request, unless another would have to make room."""
        self.retired.discard(ref)
        self.reserve({ref}, pinned=self._entries.keys())

    def loaded(self, ref: AdapterRef, resident: LoadedAdapter) -> None:
        self._entries[ref] = resident
        self.num_loads += 1
        self.overdue.discard(ref)

    def drop(self, ref: AdapterRef) -> None:
        del self._entries[ref]
        self.overdue.discard(ref)
        self.bytes_used -= self._size(ref)
        if self._newest.get(ref.source) == ref:
            del self._newest[ref.source]
        self.refs -= {ref}

    def retire(self, ref: AdapterRef) -> None:
        """Mark an adapter to be freed. It need not be in memory: a waiting request may load it."""
        self.retired.add(ref)

    def drop_retired(self, wanted: Set[AdapterRef]) -> None:
        for ref in self.retired - wanted:
            if self.has(ref):
                self._evict(ref, "retired")
            if ref not in self._entries:  # An adapter that is still loading stays marked.
                self.retired.remove(ref)

    def _evict(self, ref: AdapterRef, cause: str) -> None:
        if held := self._entries[ref]:
            defer_event(
                "eviction", held.name, digest=held.digest, bytes=self._size(ref), cause=cause
            )
        self.drop(ref)

    def _size(self, ref: AdapterRef) -> int:
        return ref.num_values * self._bytes_per_value
