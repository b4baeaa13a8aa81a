"""Make the back ends of a base and its draft model, inside one engine's budgets."""

import math
from dataclasses import replace

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cache_size import CacheSizer
from multigraft.backends.choose import make_backend
from multigraft.backends.interface import Backend
from multigraft.model.cache import cache_layout
from multigraft.model.load import Model
from multigraft.model.program import weights
from multigraft.utils import checks

_TYPICAL_TOKENS = 2048
_GPU_CACHE_SHARE = 0.6  # of what the weights leave: about what adapters and a step leave of that
_MAX_ROWS = {"cpu": 1024, "cuda": 8192}  # that a back end chooses by itself


def make_pair(
    base: Model, config: EngineConfig, length: int, draft: Model, options: EngineConfig
) -> tuple[Backend, Backend]:
    """`config.device` is not auto, and `options` are the draft model's, with its length."""
    others = weight_bytes(draft, options)
    if config.device == "cuda":
        from multigraft.backends.cuda.start import memory

        free, total = memory()
        others += weight_bytes(base, config) // max(config.tensor_parallel_size, 1)
        spare = config.gpu_memory_utilization * total - others
        cache_bytes = config.kv_cache_memory_bytes or int(_GPU_CACHE_SHARE * spare)
    else:
        from multigraft.backends.cpu import budget, machine

        plan = budget.divide(
            machine.memory_bytes(), base.program, config, length, base.quantized, others
        )
        cache_bytes = checks.integer("kv_cache_memory_bytes", plan.cache_bytes, 1, plan.spare_bytes)
        config = replace(
            config, kv_cache_memory_bytes=cache_bytes, adapter_memory_bytes=plan.adapter_bytes
        )
    sizer, draft_sizer = _sizer(base, config), _sizer(draft, options)
    least = draft_sizer.least_bytes()
    if config.kv_cache_memory_bytes:
        checks.integer("kv_cache_memory_bytes", cache_bytes, sizer.least_bytes() + least)
    # The two caches hold about as many tokens, but the base's length comes first. Only one that
    # nobody asked for is cut, if it would leave the draft model too little to be of use.
    typical = min(length, _TYPICAL_TOKENS)
    own = draft_sizer.least_bytes(typical)
    other = replace(sizer, max_rows=draft_sizer.max_rows).least_bytes(typical)
    room = cache_bytes - sizer.least_bytes(length)
    if room < own and not config.max_model_len:
        room = cache_bytes - sizer.least_bytes()
    draft_bytes = max(min(cache_bytes * own // (own + other), room), least)
    options = replace(options, kv_cache_memory_bytes=draft_bytes)
    draft_backend = make_backend(draft, options, options.max_model_len or length)
    if config.kv_cache_memory_bytes:
        config = replace(config, kv_cache_memory_bytes=cache_bytes - draft_bytes)
    if config.device == "cuda":
        # A back end counts from the memory that it finds free.
        left = config.gpu_memory_utilization - max(free - memory()[0], 0) / total
        config = replace(config, gpu_memory_utilization=max(left, 1 / total))
    return make_backend(base, config, length), draft_backend


def weight_bytes(model: Model, config: EngineConfig) -> int:
    if config.device == "cuda":
        return _value_bytes(config) * sum(math.prod(each.shape) for each in weights(model.program))
    from multigraft.backends.cpu.quantization import stored_bytes

    return stored_bytes(model.program, config.integer_format, _value_bytes(config), model.quantized)


def _value_bytes(config: EngineConfig) -> int:
    return 4 if config.dtype == "float32" else 2


def _sizer(model: Model, config: EngineConfig) -> CacheSizer:
    return CacheSizer(
        cache_layout(model.program),
        _value_bytes(config),
        math.ceil(config.block_size / 16) * 16,
        config.max_num_batched_tokens or _MAX_ROWS[config.device],
    )
