"""What a program keeps between steps: KV for each token, and recurrent state for each sequence."""

from typing import NamedTuple

from multigraft.model.ops import Attend, Program


class CacheLayout(NamedTuple):
    """Layers with the same window share a block table, whose block ids are its own."""

    windows: tuple[int, ...]  # of each table, rising; 0 is the whole context
    kv_values: tuple[int, ...]  # of each table, for one token
    state_values: int  # float32, in one state slot


def cache_layout(program: Program) -> CacheLayout:
    attends = [op for op in program if isinstance(op, Attend)]
    windows = tuple(sorted({op.window for op in attends}))
    values = (sum(op.kv_values for op in attends if op.window == window) for window in windows)
    return CacheLayout(windows, tuple(values), sum(op.state_values for op in program))
