"""What each sequence holds of the cache: blocks in a table for each window, and state slots."""

import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from multigraft.backends.cache_size import CacheSize, window_blocks
from multigraft.backends.interface import NO_SLOT
from multigraft.core.blocks import BlockPool
from multigraft.core.sequence import Sequence
from multigraft.core.snapshots import SlotPool

_MAX_SEEN = 2**16


class Hit(NamedTuple):
    """Counts of a sequence's first blocks."""

    num_blocks: int  # the prefix cache hit, whose end every table and a snapshot cover
    num_seen: int  # shared with an earlier sequence, even where no snapshot was kept


class Table(BlockPool):
    def __init__(self, num_blocks: int, window: int, block_size: int, max_rows: int) -> None:
        super().__init__(num_blocks)
        self.window, self._block_size = window, block_size
        self._max_held = window_blocks(window, max_rows, block_size)

    def first(self, position: int) -> int:
        """The index of the first block that the token at this position sees."""
        return max(position + 1 - self.window, 0) // self._block_size if self.window else 0

    def stop(self, position: int, length: int) -> int:
        """How long a table must be for a sequence of this length to go on from this position."""
        whole = math.ceil(length / self._block_size)
        return min(whole, self.first(position) + self._max_held) if self.window else whole


class Cache:
    """A running sequence holds the blocks from each table's `first` to its table's end."""

    def __init__(
        self,
        windows: tuple[int, ...],
        size: CacheSize,
        block_size: int,
        max_rows: int,
        shares_cache: bool,
    ) -> None:
        self.tables = [
            Table(num_blocks, window, block_size, max_rows)
            for window, num_blocks in zip(windows, size.num_blocks, strict=True)
        ]
        self.slots = SlotPool(size.num_slots, block_size, shares_cache) if size.num_slots else None
        self._windowed = [(index, each) for index, each in enumerate(self.tables) if each.window]
        self._whole = next((table for table in self.tables if not table.window), None)
        # Hashes that were seen before show where sequences branch. If no table spans the context,
        # a pool with no KV behind it remembers them.
        self._seen = self._whole or BlockPool(_MAX_SEEN)
        self._pools: list[BlockPool] = [*self.tables, *filter(None, [self.slots])] or [BlockPool(1)]
        self._block_size = block_size
        self.num_tokens = min(size.num_blocks, default=_MAX_SEEN) * block_size

    @property
    def num_free_tokens(self) -> int:
        free = (table.num_blocks - table.num_used for table in self.tables)
        return min(free, default=_MAX_SEEN) * self._block_size

    def fullest(self) -> BlockPool:
        if len(self._pools) == 1:
            return self._pools[0]
        return max(self._pools, key=lambda pool: pool.num_used / pool.num_blocks)

    def lookup(self, hashes: list[bytes]) -> Hit:
        num_seen = len(self._seen.cached_prefix(hashes))
        count = num_seen if self._whole else len(hashes)
        while count and (usable := self._upper_bound(hashes, count)) < count:
            count = usable
        return Hit(count, num_seen)

    def allocate(self, sequence: Sequence, hit: Hit, is_new: bool, num_spare: int = 0) -> bool:
        """Start a sequence from its hit, or change nothing if a table has too few blocks."""
        size, hashes = self._block_size, sequence.hashes()
        position, parts = hit.num_blocks * size, self._needs(sequence, hit)
        if not all(table.has_room(cached, num_new + num_spare) for table, cached, num_new in parts):
            return False
        sequence.num_computed = position
        sequence.blocks = [
            (*[0] * table.first(position), *table.acquire(cached, num_new))
            for table, cached, num_new in parts
        ]
        self._measure(sequence)
        if self.slots:
            if position and (slot := self.slots.find(hashes[hit.num_blocks - 1])) is not None:
                self.slots.resume(sequence, slot, is_new)
            if hit.num_seen > hit.num_blocks + 1:  # One block is not worth a slot.
                sequence.branches.add(hit.num_seen * size)
        return True

    def spare_after(self, sequence: Sequence, hit: Hit, victims: list[Sequence]) -> Iterator[int]:
        """The most `num_spare` with which `allocate` would succeed, as each victim is freed."""
        parts, tables = self._needs(sequence, hit), []
        for index, (table, cached, _) in enumerate(parts):
            tables.append(table.free_after(cached, map(partial(self._held, index), victims)))
        for _ in victims:
            spare = (
                next(free) - num_new for free, (*_, num_new) in zip(tables, parts, strict=True)
            )
            yield min(spare, default=sys.maxsize)

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Add the blocks for the next chunk of this length, or none if a table has too few."""
        parts = []
        for table, blocks in zip(self.tables, sequence.blocks, strict=True):
            num_new = table.stop(sequence.num_computed, length) - len(blocks)
            if not table.has_room((), num_new):
                return False
            parts.append((table, blocks, num_new))
        sequence.blocks = [
            blocks + tuple(table.acquire((), num_new)) for table, blocks, num_new in parts
        ]
        self._measure(sequence)
        return True

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Count tokens that a step has computed, publish what they filled and free what is past."""
        size, start = self._block_size, sequence.num_computed
        sequence.num_computed = end = start + num_tokens
        if end % size < num_tokens:
            hashes = sequence.hashes()
            for table, blocks in zip(self.tables, sequence.blocks, strict=True):
                for index in range(start // size, end // size):
                    table.publish(blocks[index], hashes[index])
            if self.slots and not self._whole:
                for digest in hashes[start // size : end // size]:
                    [block] = self._seen.acquire((), 1)
                    self._seen.publish(block, digest)
                    self._seen.release([block])
        if self._windowed:
            for index, table in self._windowed:
                if unseen := sequence.blocks[index][table.first(start) : table.first(end)]:
                    table.release(unseen, sequence.group.request.is_transient)
        if self.slots:
            self.slots.commit(sequence)

    def hold_draft(self, sequence: Sequence, num_tokens: int) -> int:
        """Take room for as much of a draft as can be spared, and return how many tokens that is."""
        length = len(sequence.tokens)
        if sequence.capacity < length + num_tokens:
            self.grow(sequence, length + num_tokens)
        count = min(num_tokens, sequence.capacity - length)
        if self.slots and not (count := self.slots.hold_draft(sequence, count)):
            self._trim(sequence, length)
        return count

    def accept_draft(self, sequence: Sequence) -> None:
        """Advance over the tokens that a step has appended, and give back the rest of its room."""
        end = len(sequence.tokens) - 1
        if self.slots:
            end = self.slots.cut_writes(sequence, end)
        if end > sequence.num_computed:
            self.advance(sequence, end - sequence.num_computed)
        self._trim(sequence, len(sequence.tokens))

    def withdraw_draft(self, sequence: Sequence) -> None:
        if self.slots:
            self.slots.withdraw_draft(sequence)
        self._trim(sequence, len(sequence.tokens))

    def free(self, sequence: Sequence) -> None:
        is_transient = sequence.group.request.is_transient
        for index, table in enumerate(self.tables):
            table.release(self._held(index, sequence), is_transient)
        if self.slots:
            self.slots.free(sequence)
        sequence.blocks, sequence.num_computed, sequence.capacity = [], 0, 0
        sequence.state, sequence.state_writes = NO_SLOT, ()

    def _needs(self, sequence: Sequence, hit: Hit) -> list[tuple[Table, list[int], int]]:
        """Each table, with the cached blocks and the number of new ones that a start takes."""
        hashes, position, parts = sequence.hashes(), hit.num_blocks * self._block_size, []
        for table in self.tables:
            cached = table.cached_prefix(hashes[table.first(position) : hit.num_blocks])
            num_new = table.stop(position, len(sequence.tokens)) - hit.num_blocks
            parts.append((table, cached, num_new))
        return parts

    def _held(self, index: int, sequence: Sequence) -> tuple[int, ...]:
        return sequence.blocks[index][self.tables[index].first(sequence.num_computed) :]

    def _upper_bound(self, hashes: list[bytes], count: int) -> int:
        """`count` if a sequence can go on after that many blocks, or else the next to try."""
        if self.slots and self.slots.find(hashes[count - 1]) is None:
            return count - 1
        for _, table in self._windowed:
            first = min(table.first(count * self._block_size), max(count - 1, 0))
            count = first + len(table.cached_prefix(hashes[first:count]))
        return count

    def _trim(self, sequence: Sequence, length: int) -> None:
        count = math.ceil(length / self._block_size)
        for table, blocks in zip(self.tables, sequence.blocks, strict=True):
            table.release(blocks[count:])
        sequence.blocks = [blocks[:count] for blocks in sequence.blocks]
        self._measure(sequence)

    def _measure(self, sequence: Sequence) -> None:
        sequence.capacity = min(map(len, sequence.blocks), default=sys.maxsize) * self._block_size
