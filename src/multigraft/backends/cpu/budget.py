"""Divide memory between the weights, the KV cache, adapters and requests."""

import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cpu.quantization import stored_bytes
from multigraft.errors import ModelError
from multigraft.model.cache import cache_layout
from multigraft.model.operands import Weight
from multigraft.model.ops import Program
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.vision.tower import Tower

logger = logging.getLogger("multigraft")

_INTERPRETER_BYTES = 300 << 20
_CACHE_SHARE, _ADAPTER_SHARE = 0.4, 0.25  # of the memory that the weights leave
_REQUEST_SHARE, _LEAST_REQUEST_BYTES = 0.25, 32 << 20
_AMPLE_CACHE_BYTES, _AMPLE_CONTEXTS = 4 << 30, 4  # the default cache stops growing with both


class MemoryBudget(NamedTuple):
    spare_bytes: int  # beside the weights and the interpreter
    cache_bytes: int
    adapter_bytes: int
    request_bytes: int

    def admit(self, tower: Tower, config: EngineConfig) -> None:
        """A tower lives in what the other parts leave, so that text alone pays nothing for it.

        By default that is a tenth of `spare_bytes` or more. It may also reach into the requests'
        part, which only a flooded server fills.
        """
        weights = {weight for op in tower.ops for weight in op.weights}
        value_bytes = 4 if config.dtype == "float32" else 2
        size = sum(value_bytes * math.prod(weight.shape) for weight in weights)
        size += 4 * math.prod(tower.table.shape)
        room = max(self.spare_bytes - self.cache_bytes - self.adapter_bytes, 0)
        if size > room:
            raise ModelError(
                f"the vision tower takes {size:,} bytes, and the cache and the adapters leave "
                f"{room:,}; lower kv_cache_memory_bytes or adapter_memory_bytes"
            )
        if (excess := size + config.image_cache_bytes + self.request_bytes - room) > 0:
            logger.warning(
                "With the vision tower, the memory budgets exceed this process's memory by %d MB. "
                "Under full load, lower mm_processor_cache_gb or kv_cache_memory_bytes.",
                math.ceil(excess / 1e6),
            )


def divide(
    memory: int,
    program: Program,
    config: EngineConfig,
    max_model_len: int,
    quantized: Mapping[Weight, EncodedTensor],
    draft_bytes: int = 0,
) -> MemoryBudget:
    value_bytes = 4 if config.dtype == "float32" else 2
    weight_bytes = stored_bytes(program, config.integer_format, value_bytes, quantized)
    weight_bytes += draft_bytes
    spare = memory - weight_bytes - _INTERPRETER_BYTES
    if spare <= 0:
        raise ModelError(
            f"the weights take {weight_bytes:,} bytes and this process may use {memory:,}; "
            "use a smaller model or dtype, or give it more memory"
        )
    layout = cache_layout(program)
    context_bytes = value_bytes * max_model_len * sum(layout.kv_values)
    ample = max(_AMPLE_CACHE_BYTES, _AMPLE_CONTEXTS * context_bytes)
    cache_bytes = config.kv_cache_memory_bytes or min(ample, int(_CACHE_SHARE * spare))
    adapter_bytes = config.adapter_memory_bytes or int(_ADAPTER_SHARE * spare)
    left = min(int(_REQUEST_SHARE * spare), spare - cache_bytes - adapter_bytes)
    request_bytes = config.request_memory_bytes or max(left, _LEAST_REQUEST_BYTES)
    return MemoryBudget(spare, cache_bytes, adapter_bytes, request_bytes)
