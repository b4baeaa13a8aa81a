"""The scheduler's limits."""

from dataclasses import dataclass, field

from multigraft.backends.cache_size import CacheSize
from multigraft.core.images.config import ImageConfig


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    block_size: int
    cache_size: CacheSize
    windows: tuple[int, ...]  # of each table, as in `CacheLayout`
    max_rows: int
    max_num_seqs: int
    break_even_context: float
    max_loras: int | None = None
    max_chunk: int | None = None  # tokens of one prompt in one step
    shares_cache: bool = True
    runs_ahead: bool = False
    images: ImageConfig = field(default_factory=ImageConfig)
