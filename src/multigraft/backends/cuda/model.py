"""Binds each op of the list to its weights and kernels, once, and runs the forward pass."""

from collections.abc import Iterable, Mapping, Set
from functools import partial
from typing import assert_never

import numpy as np
import torch
from torch import Tensor

from multigraft.backends.cache_size import CacheSize
from multigraft.backends.cuda.geometry import kind_of
from multigraft.backends.cuda.kernels import attention, prompts, rows
from multigraft.backends.cuda.layers import linear, lora_fallback, recurrent
from multigraft.backends.cuda.layers.common import bind_common
from multigraft.backends.cuda.layers.forward_context import Bound, Cache, ForwardContext, Reduce
from multigraft.backends.cuda.layers.matrix import Table
from multigraft.backends.cuda.steps.metadata import DeviceMetadata
from multigraft.backends.cuda.weights import Weights
from multigraft.model import ops
from multigraft.model.cache import cache_layout
from multigraft.model.operands import Buffer, Weight

Values = Mapping[Buffer, Tensor]


class CudaModel:
    """The ops whose indices are in `partial_ops` give one rank's share of a sum."""

    def __init__(
        self,
        program: ops.Program,
        weights: Weights,
        partial_ops: Set[int],
        reduce: Reduce,
    ) -> None:
        self._device, self._program = weights.device, program
        self._reduce = reduce if partial_ops else None
        bound = [
            _bind(program, index, weights, reduce if index in partial_ops else None)
            for index in range(len(program))
        ]
        [select] = (op for op in program if isinstance(op, ops.Select))
        middle = program.index(select)
        self._body, self._head, self.selected = bound[:middle], bound[middle + 1 :], select.buffers
        last = program[-1]
        assert isinstance(last, ops.Linear)
        self._lm_head, self.slots = last, weights.slots

    def new_cache(self, size: CacheSize, block_size: int) -> Cache:
        num_blocks = dict(zip(cache_layout(self._program).windows, size.num_blocks, strict=True))
        empty, cache = self._device.empty, {}
        for index, op in enumerate(self._program):
            if isinstance(op, ops.Attend) and op.kv_values:
                shape = 2 * op.num_kv_heads, block_size, op.head_size
                cache[index] = empty(num_blocks[op.window], *shape)
            elif isinstance(op, ops.Convolve | ops.DeltaRule | ops.SelectiveScan):
                cache[index] = empty(size.num_slots, op.state_values, dtype=torch.float32)
        return cache

    def body(self, metadata: DeviceMetadata, cache: Cache) -> tuple[Values, Tensor]:
        """Run the ops before the `Select`. Return its buffers, and which rows are finite."""
        context = _run(self._body, ForwardContext(metadata, cache, None), {})
        hidden = {buffer: context[buffer] for buffer in self.selected}
        sums = torch.stack([values.sum(1, dtype=torch.float32) for values in hidden.values()])
        if self._reduce:  # Only one rank answers, and the fault may be in another's heads.
            self._reduce(sums)
        return hidden, sums.isfinite().all(0)

    def head(self, metadata: DeviceMetadata, cache: Cache, selected: Values, out: Tensor) -> Tensor:
        """Turn the selected rows into logits, which are in `out` unless tokens were added."""
        context = ForwardContext(metadata, cache, out)
        return _run(self._head, context, selected)[self._lm_head.dst]

    def hidden(self, metadata: DeviceMetadata, cache: Cache, selected: Values) -> Tensor:
        """Turn the selected rows into what the LM head would read, in float32."""
        context = ForwardContext(metadata, cache, None)
        return _run(self._head[:-1], context, selected)[self._lm_head.src].float()


def _run(bound: Iterable[Bound], context: ForwardContext, given: Values) -> ForwardContext:
    for buffer, values in given.items():
        context[buffer] = values
    for run in bound:
        run(context)
    return context


def _bind(program: ops.Program, index: int, weights: Weights, reduce: Reduce | None) -> Bound:
    device = weights.device
    match op := program[index]:
        case ops.Embed():
            positions = weights.table(op.positions) if op.positions else None
            tables = (each.tokens for each in program if isinstance(each, ops.Embed))
            is_short = op.tokens.shape[0] < next(tables).shape[0]
            return partial(_embed, op, weights.table(op.tokens), positions, is_short)
        case ops.Angles():
            frequencies = device.tensor(np.array(op.rotary.frequencies), torch.float32)
            axes = np.array(op.rotary.axes or [0] * len(frequencies))
            return partial(_angles, op, frequencies, device.tensor(axes, torch.int64))
        case ops.Rope() if _fused_rope(program, index + 1):
            return lambda _: None
        case ops.Norm() | ops.NormHeads() | ops.Rope() | ops.Activate() | ops.Gate() | ops.Gather():
            return bind_common(op, weights)
        case ops.Linear():
            last = index == len(program) - 1
            routes = any(isinstance(o, ops.Experts) and o.router == op.dst for o in program)
            return linear.LinearLayer(op, weights, last or routes, last, reduce)
        case ops.Attend():
            writer = max(
                i
                for i, each in enumerate(program[: index + 1])
                if isinstance(each, ops.Attend) and each.layer == op.layer and each.kv_values
            )
            slopes = device.tensor(np.array(op.slopes), torch.float32) if op.slopes else None
            sinks = weights.vector(op.sinks) if op.sinks else None
            return partial(_attend, op, _fused_rope(program, index), writer, slopes, sinks)
        case ops.Scale():
            return partial(_scale, op, float(weights.read(op.weight).item()))
        case ops.ScaleByPosition():
            return partial(_scale_by_position, op)
        case ops.Convolve():
            return recurrent.Convolution(op, index, weights)
        case ops.DeltaRule():
            return recurrent.DeltaNet(op, index, weights)
        case ops.SelectiveScan():
            return recurrent.Mamba(op, index, weights)
        case ops.Experts():
            return linear.MoeLayer(op, weights, reduce)
        case ops.Select():
            return lambda _: None
        case _:
            assert_never(op)


def _fused_rope(program: ops.Program, index: int) -> ops.Rope | None:
    """The RoPE just before the op at `index`, if that op's KV cache write can fuse it."""
    match program[index - 1 : index + 1]:
        case ops.Rope() as rope, ops.Attend() as op if op.kv_values:
            turned = op.qkv, op.num_heads + op.num_kv_heads, op.head_size
            return rope if (rope.qkv, rope.num_heads, rope.head_size) == turned else None
    return None


def _embed(
    op: ops.Embed, tokens: Table, positions: Table | None, is_short: bool, context: ForwardContext
) -> None:
    """`is_short` says that some of the model's tokens have no row in this table."""

    def look_up(weight: Weight, table: Table, ids: Tensor) -> Tensor:
        if is_short or context.lora.tiles or context.lora.fallback:
            return lora_fallback.embed(context.lora.fallback, weight.module, table, ids)
        return table[ids].float()

    x = look_up(op.tokens, tokens, context.tokens)
    if op.scale != 1:
        x *= op.scale
    if op.positions and positions is not None:
        x += look_up(op.positions, positions, context.positions)
    if op.takes_images and (images := context.metadata.images):
        x.index_copy_(0, *images)
    context[op.dst] = x


def _angles(op: ops.Angles, frequencies: Tensor, axes: Tensor, context: ForwardContext) -> None:
    given = context.metadata.rotary_positions
    positions = context.positions if given is None else given
    by_pair = positions[:, None] if positions.ndim == 1 else positions.T.index_select(1, axes)
    angles = by_pair * frequencies
    both = torch.cat([angles.cos(), angles.sin()], 1)
    context[op.dst] = both if op.rotary.magnitude == 1 else both * op.rotary.magnitude


def _attend(
    op: ops.Attend,
    rope: ops.Rope | None,
    writer: int,
    slopes: Tensor | None,
    sinks: Tensor | None,
    context: ForwardContext,
) -> None:
    qkv, cache, metadata = context[op.qkv], context.cache[writer], context.metadata
    if op.kv_values:
        angles = context[rope.angles] if rope else None
        rows.rotate_and_store(op, qkv, angles, cache, metadata.slots[op.window])
    context[op.dst] = dst = cache.new_empty((len(qkv), op.dst.width))
    for tiles in context.attention[kind_of(op)]:
        if isinstance(tiles, prompts.Prompt):
            prompts.attend(op, qkv, dst, cache, metadata.blocks[op.window], tiles)
        else:
            attention.attend(op, qkv, dst, cache, metadata.blocks[op.window], slopes, sinks, tiles)


def _scale(op: ops.Scale, factor: float, context: ForwardContext) -> None:
    context[op.buffer].mul_(factor)


def _scale_by_position(op: ops.ScaleByPosition, context: ForwardContext) -> None:
    periods = context.positions[:, None] // op.period
    context.columns(op.columns).mul_(1 + op.beta * periods.log1p())
