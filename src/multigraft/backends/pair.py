"""Make the back ends of a base and its draft model, inside one engine's budgets."""

import math
from dataclasses import replace

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cache_size import CacheSizer
from multigraft.backends.choose import make_backend
from multigraft.backends.interface import Backend
from multigraft.model.cache import cache_layout
from multigraft.model.draft import NoDraftModelError
from multigraft.model.model import Model
from multigraft.utils import checks

_TYPICAL_TOKENS = 2048
# Of what the weights leave: about what adapters and a step leave of that.
_MAX_CACHE_SHARE = 0.6
_GPU_ROWS = 8192


def make_pair(
    base: Model, config: EngineConfig, length: int, draft: Model, options: EngineConfig
) -> tuple[Backend, Backend]:
    """`config.device` is not auto, and `options` are the draft model's, with its length."""
    draft_weights, ranks = weight_bytes(draft, options), max(config.tensor_parallel_size, 1)
    if config.device == "cuda":
        from multigraft.backends.cuda.start import memory

        free, total = memory()
        spare = config.gpu_memory_utilization * total - weight_bytes(base, config) // ranks
        alone = config.kv_cache_memory_bytes or int(_MAX_CACHE_SHARE * spare)
        usual = config.kv_cache_memory_bytes or int(_MAX_CACHE_SHARE * (spare - draft_weights))
        most = usual
    else:
        from multigraft.backends.cpu import budget, machine

        given = machine.memory_bytes(), base.program, config, length, base.quantized
        alone, plan = budget.divide(*given).cache_bytes, budget.divide(*given, draft_weights)
        usual = checks.integer("kv_cache_memory_bytes", plan.cache_bytes, 1, plan.spare_bytes)
        most = config.kv_cache_memory_bytes or int(_MAX_CACHE_SHARE * plan.spare_bytes)
        config = replace(config, adapter_memory_bytes=plan.adapter_bytes)

    # The two caches hold about as many tokens, but the base keeps the length that it has alone.
    sizer, draft_sizer = _sizer(base, config), _sizer(draft, options)
    kept = math.ceil(sizer.least_for_same_length(alone * ranks, config, length) / ranks)
    typical = min(options.max_model_len or length, _TYPICAL_TOKENS)
    own = draft_sizer.least_bytes(typical)
    other = replace(sizer, max_rows=draft_sizer.max_rows).least_bytes(typical)
    cache_bytes = min(max(usual, kept + own), most)
    room, least = cache_bytes - kept, draft_sizer.least_bytes()
    if room < least:
        raise NoDraftModelError(
            "the base leaves no cache for the draft model; "
            "lower max_model_len, or raise kv_cache_memory_bytes"
        )
    draft_bytes = min(max(usual * own // (own + other), cache_bytes - usual, least), room)
    options = replace(options, kv_cache_memory_bytes=draft_bytes)
    draft_backend = make_backend(draft, options, options.max_model_len or length)
    if config.kv_cache_memory_bytes or config.device == "cpu":
        config = replace(config, kv_cache_memory_bytes=cache_bytes - draft_bytes)
    if config.device == "cuda":
        # A back end counts from the memory that it finds free.
        left = config.gpu_memory_utilization - max(free - memory()[0], 0) / total
        config = replace(config, gpu_memory_utilization=max(left, 1 / total))
    return make_backend(base, config, length), draft_backend


def weight_bytes(model: Model, config: EngineConfig) -> int:
    given = model.program, config.integer_format, _value_bytes(config), model.quantized
    if config.device == "cuda":
        from multigraft.backends.cuda.quantized import packing

        return packing.stored_bytes(*given)
    from multigraft.backends.cpu.quantization import stored_bytes

    return stored_bytes(*given)


def _value_bytes(config: EngineConfig) -> int:
    return 4 if config.dtype == "float32" else 2


def _sizer(model: Model, config: EngineConfig) -> CacheSizer:
    max_rows = _GPU_ROWS
    if config.device == "cpu":
        from multigraft.backends.cpu.backend import default_rows

        max_rows = default_rows(model.program, model.vision)
    return CacheSizer(
        cache_layout(model.program),
        _value_bytes(config),
        math.ceil(config.block_size / 16) * 16,
        config.max_num_batched_tokens or max_rows,
    )
