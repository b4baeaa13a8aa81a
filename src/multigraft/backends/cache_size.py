"""Divide the cache's bytes between the block tables and the state slots."""

from typing import NamedTuple


class CacheSize(NamedTuple):
    num_blocks: tuple[int, ...]  # for each table of the `CacheLayout`
    num_slots: int = 0  # of recurrent state
