"""The CUDA back end on one device: sizing the cache, warming up and handling failed steps."""

import math
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import torch

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cache_size import CacheSize, CacheSizer
from multigraft.backends.cuda.adapters import AdapterPool, DeviceAdapter
from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.geometry import geometry_of
from multigraft.backends.cuda.kernels import card
from multigraft.backends.cuda.model import CudaModel
from multigraft.backends.cuda.quantized.packing import formats
from multigraft.backends.cuda.steps.buckets import Buckets
from multigraft.backends.cuda.steps.forward import Forward
from multigraft.backends.cuda.steps.runner import ModelRunner
from multigraft.backends.cuda.steps.sampler import Sampler
from multigraft.backends.cuda.steps.split_batch import SCRATCH_SLOTS, can_halve, in_halves
from multigraft.backends.cuda.steps.state_tables import check_slots
from multigraft.backends.cuda.tp.collectives import SINGLE_GPU, TensorParallelGroup
from multigraft.backends.cuda.vision.tower import CudaTower
from multigraft.backends.cuda.weights import Read, Weights
from multigraft.backends.formats import NONE_QUANTIZED, QuantizedWeights
from multigraft.backends.interface import (
    Batch,
    ModuleDelta,
    SampleSpec,
    Sampling,
    SequenceInput,
    SequenceOutput,
)
from multigraft.errors import EngineClosedError, ModelError
from multigraft.model import ops
from multigraft.model.cache import cache_layout
from multigraft.model.vision.tower import Tower
from multigraft.utils import checks, fork

_MAX_ROWS = 8192
_LEAST_LOGITS = 256  # inputs and rows of logits at a time, or `max_num_seqs` if that is more
_BLOCK_MULTIPLE = 16
_ADAPTER_SHARE = 0.2  # of the memory that the weights and a step leave
# Neither is measured. The driver keeps a few launches for each op of each graph.
_GRAPH_BYTES_AN_OP, _WORKSPACE_BYTES = 24 << 10, 64 << 20


class CudaBackend:
    def __init__(
        self,
        program: ops.Program,
        read: Read,
        config: EngineConfig,
        max_model_len: int,
        torch_device: torch.device,
        tp_group: TensorParallelGroup = SINGLE_GPU,
        quantized: QuantizedWeights = NONE_QUANTIZED,
    ) -> None:
        dtype = dtype_of(config)
        self.bytes_per_value: int = dtype.itemsize
        self.max_rows = config.max_num_batched_tokens or _MAX_ROWS
        self.block_size = math.ceil(config.block_size / _BLOCK_MULTIPLE) * _BLOCK_MULTIPLE
        self._device, self._tp_group = Device(torch_device, dtype), tp_group
        self._is_forked = False
        fork.after_fork(self._mark_forked)
        self._max_logits = max(min(config.max_num_seqs, self.max_rows), _LEAST_LOGITS)
        self._geometry = geometry_of(program, self._device, self.block_size, max_model_len)
        self._buckets = Buckets(
            self.max_rows, self._max_logits, card.is_before_ampere(torch_device)
        )
        self.runs_ahead = not (config.enforce_eager or self._geometry.has_state)
        self._num_scratch = SCRATCH_SLOTS * self._geometry.has_state
        weakref.finalize(self, _release, self._device, vars(self)).atexit = False
        with self._device.current():
            free, total = self._device.memory()
            held_as = (
                {} if dtype.itemsize > 2 else formats(program, config.integer_format, quantized)
            )
            weights = Weights(self._device, read, held_as, quantized)
            model = CudaModel(program, weights, tp_group.partial_ops, tp_group.all_reduce)
            self._pool = AdapterPool(self._device, model.slots)
            self._sampler = Sampler(
                self._device, self._geometry.vocab_size, config.logprobs_mode, tp_group.broadcast
            )
            self._new_forward = partial(
                Forward, self._device, model, self._geometry, self._buckets, self.max_rows
            )
            unused = max(free - int(config.gpu_memory_utilization * total), 0)
            self._plan_memory(program, config, unused)
            num_blocks, num_slots = self.cache_size
            self._scratch = range(num_slots, num_slots + self._num_scratch)
            held = CacheSize(num_blocks, self._scratch.stop)
            self._forward = self._new_forward(held, uses_graphs=not config.enforce_eager)
        self._runner = ModelRunner(self._forward, self._sampler, self._geometry, self.max_rows)

    def warm_up(self) -> None:
        """Compile the kernels and capture the graphs now, so that no request waits for that."""
        buckets, adapter = self._buckets, self._dummy_adapter()
        with self._device.current():
            for adapters in ([(adapter, 1.0)], []):
                one = self._dummy_input(1, adapters)
                inputs, _ = self._forward.reader.read([one])
                # The largest graph goes first, so that the others fit in its memory.
                for body in sorted(buckets.body, reverse=True):
                    self._forward.launch(inputs, buckets=(body, buckets.head[0]))
                for head in buckets.head:
                    self._runner.run([one] * head.rows, may_run_ahead=False)
                self._run_largest(self._runner, adapters)

    def prepare_adapter(self, modules: Mapping[str, ModuleDelta]) -> DeviceAdapter:
        try:
            with self._device.current():
                return self._pool.prepare(modules)
        except Exception:
            self._device.raise_if_lost()
            raise

    def load_tower(self, tower: Tower, read: Read) -> CudaTower:
        return CudaTower(tower, read, self._device, self.spare_bytes)

    def run(self, batch: Batch) -> list[SequenceOutput]:
        num_rows = sum([len(seq_input.tokens) for seq_input in batch])
        if num_rows > self.max_rows:
            raise ValueError(f"a batch has {num_rows} tokens, and at most {self.max_rows} fit")
        if self.cache_size.num_slots:
            check_slots(batch, self.cache_size.num_slots)
        return self._run(batch, num_rows, self.runs_ahead)

    def after_fork(self) -> None:
        if self._device.is_gpu and self._is_forked:
            raise forked_error()

    def _run(self, batch: Batch, num_rows: int, may_run_ahead: bool) -> list[SequenceOutput]:
        # An input counts at least once, so that this bounds the inputs too.
        counts = [len(each.sample_specs) + len(each.targets) or 1 for each in batch]
        if num_rows > 1 and sum(counts) > self._max_logits:
            return self._in_halves(batch)
        try:
            with self._device.current():
                return self._runner.run(batch, may_run_ahead) if batch else []
        except torch.OutOfMemoryError:
            # Other ranks would wait for this one in the middle of the step.
            is_alone = self._tp_group.world_size == 1
            if not (is_alone and can_halve(batch, self._geometry.is_bidirectional)):
                raise
        except Exception:
            self._device.raise_if_lost()
            raise
        return self._in_halves(batch)  # out here, the failed step's memory is free again

    def _in_halves(self, batch: Batch) -> list[SequenceOutput]:
        def run(half: Batch) -> list[SequenceOutput]:
            return self._run(half, sum(len(each.tokens) for each in half), may_run_ahead=False)

        return in_halves(batch, run, self._scratch, self._geometry.is_bidirectional)

    def _mark_forked(self) -> None:
        self._is_forked = True

    def _plan_memory(self, program: ops.Program, config: EngineConfig, unused: int) -> None:
        """`unused` is how much of the free memory lies beyond gpu_memory_utilization."""
        cache_bytes, reserve = config.kv_cache_memory_bytes, 0
        if cache_bytes is None:
            reserve = self._step_bytes(0 if config.enforce_eager else len(program))
        free, _ = self._device.memory()
        spare = free - unused - reserve
        self.adapter_budget_bytes = config.adapter_memory_bytes or max(
            int(min(_ADAPTER_SHARE * spare, free - (cache_bytes or 0))), 0
        )
        sizer = CacheSizer(
            cache_layout(program), self.bytes_per_value, self.block_size, self.max_rows
        )
        least = sizer.least_bytes()
        if cache_bytes is None:
            cache_bytes = spare - self.adapter_budget_bytes
            if cache_bytes < least:
                raise ModelError(
                    f"the weights, a step and the adapters leave no GPU memory for the cache "
                    f"({least - cache_bytes:,} bytes are lacking); raise "
                    "gpu_memory_utilization or tensor_parallel_size, or lower "
                    "max_num_batched_tokens or adapter_memory_bytes"
                )
        checks.integer("kv_cache_memory_bytes", cache_bytes, least, free)
        self.spare_bytes = free - reserve - self.adapter_budget_bytes - cache_bytes  # for a tower
        self.cache_size = sizer.divide(cache_bytes, config, self._geometry.max_length)

    def _step_bytes(self, num_graphed_ops: int) -> int:
        """What steps and their graphs take, by trials that write all their KV to one block."""
        device, buckets, adapters = self._device, self._buckets, [(self._dummy_adapter(), 1.0)]
        free, _ = device.memory()
        # The scratch slots are counted here, since they lie outside the cache's budget.
        size = CacheSize((1,) * len(self._geometry.windows), self._num_scratch)
        forward = self._new_forward(size, uses_graphs=False)
        total = free - device.memory()[0]
        runner = ModelRunner(forward, self._sampler, self._geometry, self.max_rows)
        total += device.peak_bytes(partial(self._run_largest, runner, adapters))
        if num_graphed_ops:  # Graphs have a pool of their own, which the largest one sizes.
            inputs, _ = forward.reader.read([self._dummy_input(1, adapters)])
            largest = buckets.body[-1], buckets.head[-1]
            total += device.peak_bytes(partial(forward.launch, inputs, buckets=largest))
            total += 2 * len(buckets.body) * num_graphed_ops * _GRAPH_BYTES_AN_OP + _WORKSPACE_BYTES
            # The hidden states of a pass that was launched ahead are held during the next.
            total += self.max_rows // 2 * self._geometry.hidden_size * torch.float32.itemsize
        return total

    def _run_largest(
        self, runner: ModelRunner, adapters: list[tuple[DeviceAdapter, float]]
    ) -> None:
        """Run the step with the most logits, and then the one with the most hidden states."""
        count = min(self._max_logits, self.max_rows)
        lengths = ((self.max_rows + index) // count for index in range(count))
        batch = [self._dummy_input(min(n, self._geometry.max_length), adapters) for n in lengths]
        runner.run(batch, may_run_ahead=False)
        batch = [each._replace(sample_specs=(), num_hidden=len(each.tokens)) for each in batch]
        runner.run(batch, may_run_ahead=False)

    def _dummy_input(
        self, length: int, adapters: list[tuple[DeviceAdapter, float]]
    ) -> SequenceInput:
        """It takes every kernel of sampling, and reads and writes no state slot."""
        sampling = Sampling(logit_bias=((0, 1.0),), temperature=1, top_k=2, top_p=0.9)
        sample_spec = SampleSpec(sampling, self._geometry.vocab_size, num_logprobs=20)
        blocks = [[0] * math.ceil(length / self.block_size)] * len(self._geometry.windows)
        return SequenceInput([0] * length, 0, blocks, adapters, [sample_spec])

    def _dummy_adapter(self) -> DeviceAdapter:
        return self.prepare_adapter(self._pool.dummy())


def dtype_of(config: EngineConfig) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, "bfloat16" if config.dtype == "auto" else config.dtype)
    return dtype


@contextmanager
def explained_memory_errors(config: EngineConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ModelError(
            f"there is not enough GPU memory for {config.model} and its cache; lower "
            "kv_cache_memory_bytes or max_num_batched_tokens, or raise tensor_parallel_size"
        ) from None


def _release(device: Device, attributes: dict[str, object]) -> None:
    """Free a dropped back end's memory, which PyTorch would keep from other programs."""
    if attributes["_is_forked"]:
        return
    with suppress(RuntimeError), device.current():  # A lost device has nothing to free.
        device.release()
        attributes.clear()
        device.empty_cache()


def forked_error() -> EngineClosedError:
    return EngineClosedError(
        "a GPU cannot be used after fork; make the engine in the child process before the parent "
        "uses CUDA, or start the child with multiprocessing's 'spawn' method"
    )
