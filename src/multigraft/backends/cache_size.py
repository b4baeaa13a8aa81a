"""Divide the cache's bytes between the block tables and the state slots."""

import bisect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

from multigraft.api.engine_config import EngineConfig
from multigraft.model.cache import CacheLayout
from multigraft.utils import checks

_MAX_BLOCKS = 2**24
_STEP_SLOTS = 2  # a step reads one and writes the other, so that it can be repeated
# The pools are in proportion to what one typical sequence holds, with two snapshots.
_TYPICAL_TOKENS, _TYPICAL_CHUNK, _TYPICAL_SLOTS = 2048, 256, _STEP_SLOTS + 2
_LEAST_STATE_SHARE = 1 / 8  # of the KV's bytes, so that cheap slots do not limit the batch
_EXTRA_SLOTS = 32  # so that a small max_num_seqs still leaves snapshots for several chats


class CacheSize(NamedTuple):
    num_blocks: tuple[int, ...]  # for each table of the `CacheLayout`
    num_slots: int = 0  # of recurrent state

    def max_running(self, max_num_seqs: int) -> int:
        """How many sequences may run at once. A fifth of the slots is left for snapshots."""
        if not self.num_slots:
            return max_num_seqs
        return min(max_num_seqs, max(self.num_slots * 4 // 5 // _STEP_SLOTS, 1))


def window_blocks(window: int, num_rows: int, block_size: int) -> int:
    """The most blocks that a chunk and the window before it can touch."""
    return math.ceil((window + num_rows - 2) / block_size) + 1


@dataclass(frozen=True)
class CacheSizer:
    """Sizes one back end's cache. A list of counts has each table's blocks, then the slots."""

    layout: CacheLayout
    bytes_per_value: int  # of KV
    block_size: int
    max_rows: int

    def least_bytes(self, length: int = 1) -> int:
        """The smallest cache in which a sequence of this length can finish."""
        return self._bytes(self._needs(length, self.max_rows))

    def longest(self, size: CacheSize, max_model_len: int) -> int:
        """The longest sequence, up to `max_model_len`, that can finish alone."""

        def fits(length: int) -> bool:
            return all(map(int.__le__, self._needs(length, self.max_rows), size.num_blocks))

        return _largest(max_model_len, fits)

    def divide(self, cache_bytes: int, config: EngineConfig, max_model_len: int) -> CacheSize:
        """Make room for one sequence of `max_model_len`, or as near as can be; share the rest."""
        checks.integer("kv_cache_memory_bytes", cache_bytes, self.least_bytes())
        weights = self._weights(max_model_len)
        max_slots = _TYPICAL_SLOTS * config.max_num_seqs + _EXTRA_SLOTS
        caps = [min(_MAX_BLOCKS, 2**31 // self.block_size)] * len(self.layout.windows) + [max_slots]

        def fill(floors: list[int]) -> list[int]:
            def counts(scale: int) -> list[int]:
                shares = (int(scale * weight) for weight in weights)
                return list(map(min, map(max, shares, floors), caps))

            return counts(_largest(2**40, lambda scale: self._bytes(counts(scale)) <= cache_bytes))

        kept = self._needs(1, self.max_rows)
        if config.max_model_len is None:
            # A length that nobody asked for takes half of the slots at most, and no window's share.
            *shares, num_slots = fill(kept)
            even = cache_bytes // max(self._bytes([1] * len(shares)), 1)
            tables = zip(shares, self.layout.windows, strict=True)
            kept = [min(share, even) if window else 0 for share, window in tables]
            kept.append(num_slots // 2)

        def floors(length: int) -> list[int]:
            return list(map(max, self._needs(length, self.max_rows), kept))

        length = _largest(max_model_len, lambda each: self._bytes(floors(each)) <= cache_bytes)
        *num_blocks, num_slots = fill(floors(length))
        return CacheSize(tuple(num_blocks), num_slots)

    def least_for_same_length(self, cache_bytes: int, config: EngineConfig, length: int) -> int:
        """The fewest bytes that hold as long a sequence, up to `length`, as these do."""

        def longest(num_bytes: int) -> int:
            if num_bytes < self.least_bytes():
                return 0
            return self.longest(self.divide(num_bytes, config, length), length)

        wanted = max(longest(cache_bytes), 1)
        return _largest(cache_bytes, lambda each: longest(each) < wanted) + 1

    def _needs(self, length: int, num_rows: int) -> list[int]:
        whole = math.ceil(length / self.block_size)
        blocks = [
            min(whole, window_blocks(window, num_rows, self.block_size)) if window else whole
            for window in self.layout.windows
        ]
        return [*blocks, _STEP_SLOTS if self.layout.state_values else 0]

    def _weights(self, max_model_len: int) -> list[float]:
        """Each pool's count for a typical sequence, over the largest of them."""
        *blocks, slots = self._needs(min(max_model_len, _TYPICAL_TOKENS), _TYPICAL_CHUNK)
        cheap = _LEAST_STATE_SHARE * self._bytes(blocks) / max(self._slot_bytes, 1)
        counts = [*blocks, max(_TYPICAL_SLOTS, cheap) if slots else 0]
        return [count / max(*counts, 1) for count in counts]

    def _bytes(self, counts: Iterable[int]) -> int:
        each = [self.bytes_per_value * self.block_size * kv for kv in self.layout.kv_values]
        return sum(map(mul, counts, [*each, self._slot_bytes]))

    @property
    def _slot_bytes(self) -> int:
        return 4 * self.layout.state_values


def _largest(high: int, holds: Callable[[int], bool]) -> int:
    """The largest number up to `high` for which this holds, or 0. It holds for all below that."""
    return bisect.bisect(range(1, high + 1), False, key=lambda number: not holds(number))
