"""The CPU back end: sizing the KV cache, and running each step in one native call."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cache_size import CacheSizer
from multigraft.backends.cpu import _native, budget, machine
from multigraft.backends.cpu.binding import Binding
from multigraft.backends.cpu.tower import CpuTower
from multigraft.backends.formats import NONE_QUANTIZED
from multigraft.backends.interface import (
    Batch,
    ModuleDelta,
    Scores,
    SequenceOutput,
    StepResult,
)
from multigraft.model.cache import cache_layout
from multigraft.model.operands import Weight
from multigraft.model.ops import Experts, Program
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.vision.tower import Tower, Vision
from multigraft.utils import checks

# GEMMs reach full speed well below this many rows, and more would make streams stutter.
_MAX_ROWS = 256
# An expert gets only some of a step's rows, and with few it waits for its weights.
_EXPERT_ROWS, _MAX_MIXTURE_ROWS = 64, 1024

instruction_sets = _native.instruction_sets
logger = logging.getLogger("multigraft")


def default_rows(program: Program, vision: Vision | None = None) -> int:
    mixtures = (op for op in program if isinstance(op, Experts))
    wanted = (_EXPERT_ROWS * len(op.experts) // op.routing.top_k for op in mixtures)
    crop = vision.usual_crop_tokens if vision else 0  # which no step may split
    return max(min(max([_MAX_ROWS, *wanted]), _MAX_MIXTURE_ROWS), crop)


class CpuBackend:
    runs_ahead = False

    def __init__(
        self,
        program: Program,
        read: Callable[[Weight], NDArray[Any]],
        config: EngineConfig,
        max_model_len: int,
        quantized: Mapping[Weight, EncodedTensor] = NONE_QUANTIZED,
        vision: Vision | None = None,
    ) -> None:
        isa = os.environ.get("MULTIGRAFT_ISA") or instruction_sets()[0]
        self.isa = checks.choice("MULTIGRAFT_ISA", isa, instruction_sets())
        if config.dtype == "float16":
            logger.warning("On the CPU, dtype float16 runs as bfloat16.")
        self.bytes_per_value = 4 if config.dtype == "float32" else 2
        self.max_rows = config.max_num_batched_tokens or default_rows(program, vision)
        self.block_size = math.ceil(config.block_size / _native.PAGE_TOKENS) * _native.PAGE_TOKENS
        plan = budget.divide(machine.memory_bytes(), program, config, max_model_len, quantized)
        sizer = CacheSizer(
            cache_layout(program), self.bytes_per_value, self.block_size, self.max_rows
        )
        checks.integer(
            "kv_cache_memory_bytes", plan.cache_bytes, sizer.least_bytes(), plan.spare_bytes
        )
        self.cache_size = sizer.divide(plan.cache_bytes, config, max_model_len)
        self.adapter_budget_bytes = plan.adapter_bytes
        self._admit = partial(plan.admit, config=config)

        num_threads = config.num_threads or machine.num_cores()
        bfloat16 = self.bytes_per_value == 2
        self._binding = Binding(
            program, read, self.isa, bfloat16, config.integer_format, num_threads, quantized
        )
        self._new_runner = partial(
            _native.Runner,
            self._binding.model,
            self.max_rows,
            sizer.longest(self.cache_size, max_model_len),
            self.block_size,
            self.cache_size.num_blocks,
            self.cache_size.num_slots,
            num_threads,
            config.logprobs_mode.startswith("processed"),
            config.logprobs_mode.endswith("logprobs"),
        )
        self._runner, self._hidden_size = self._new_runner(), program[-1].reads[0].width

    def prepare_adapter(self, modules: Mapping[str, ModuleDelta]) -> object:
        return self._binding.adapter(modules)

    def load_tower(self, tower: Tower, read: Callable[[Weight], NDArray[Any]]) -> CpuTower:
        self._admit(tower)
        return CpuTower(tower, read, self.isa, self.bytes_per_value == 2, lambda: self._runner)

    def run(self, batch: Batch) -> StepResult:
        outputs, width = self._runner.run(batch), self._hidden_size
        return [
            SequenceOutput(
                *(finite, tokens, [Scores(*each) for each in scores]),
                hidden=np.frombuffer(hidden, np.float32).reshape(-1, width) if hidden else None,
            )
            for finite, tokens, scores, hidden in outputs
        ]

    def after_fork(self) -> None:
        self._runner = self._new_runner()
