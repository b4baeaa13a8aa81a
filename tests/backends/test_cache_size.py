import math
import random

import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cache_size import CacheSize, CacheSizer
from multigraft.errors import InvalidRequestError
from multigraft.model.cache import CacheLayout

HYBRID = CacheSizer(CacheLayout((0,), (6144,), 5_000_000), 2, 16, 256)  # near Qwen3.5-0.8B


def num_bytes(sizer, size):
    values = sum(map(math.prod, zip(size.num_blocks, sizer.layout.kv_values, strict=True)))
    return 2 * sizer.block_size * values + 4 * sizer.layout.state_values * size.num_slots


@pytest.mark.parametrize("seed", range(4))
def test_the_pools_fit_the_budget_and_hold_what_one_table_for_all_layers_would(seed):
    rng = random.Random(seed)
    for _ in range(150):
        windows = tuple(sorted(rng.sample([0, 20, 512, 4096], rng.randint(1, 3))))
        kv_values = tuple(rng.randint(1, 5000) for _ in windows)
        layout = CacheLayout(windows, kv_values, rng.choice([0, 0, 1000, 5_000_000]))
        sizer = CacheSizer(layout, 2, 16, rng.choice([7, 256, 8192]))
        even, length = int(2 ** rng.uniform(0, 14)), int(2 ** rng.uniform(1, 18))
        budget = 32 * sum(kv_values) * even + 8 * layout.state_values + rng.randrange(32)
        config = EngineConfig(max_model_len=rng.choice([None, length]))
        size = sizer.divide(budget, config, length)
        assert num_bytes(sizer, size) <= budget
        assert min(size.num_blocks) > 0 and (size.num_slots >= 2) == bool(layout.state_values)
        if config.max_model_len or not layout.state_values:
            assert sizer.longest(size, length) >= min(length, 16 * even)
        if len(windows) == 1 and not layout.state_values:
            assert size == CacheSize((even,))


def test_a_length_that_was_asked_for_takes_the_slots_and_a_default_one_does_not():
    budget = HYBRID.least_bytes(262_144)
    asked = HYBRID.divide(budget, EngineConfig(max_model_len=262_144), 262_144)
    assert (HYBRID.longest(asked, 262_144), asked.max_running(256)) == (262_144, 1)
    default = HYBRID.divide(budget, EngineConfig(), 262_144)
    assert HYBRID.longest(default, 262_144) > 150_000 and default.max_running(256) > 20


def test_a_small_batch_leaves_the_bytes_to_the_blocks():
    size = HYBRID.divide(40 << 30, EngineConfig(max_num_seqs=4), 4096)
    assert size.num_slots == 48 and num_bytes(HYBRID, size) > 0.999 * (40 << 30)


def test_cheap_slots_do_not_limit_the_batch():
    sizer = CacheSizer(CacheLayout((0,), (6144,), 40_000), 2, 16, 256)
    assert sizer.divide(2 << 30, EngineConfig(), 32_768).max_running(256) == 256


def test_a_model_without_attention_has_any_length_in_two_slots():
    sizer = CacheSizer(CacheLayout((), (), 100), 2, 16, 256)
    size = sizer.divide(800, EngineConfig(), 10**6)
    assert (size, sizer.longest(size, 10**6)) == (CacheSize((), 2), 10**6)
    with pytest.raises(InvalidRequestError, match=r"kv_cache_memory_bytes.*800"):
        sizer.divide(799, EngineConfig(), 10**6)
