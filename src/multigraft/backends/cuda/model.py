"""Binds each op of the list to its weights and kernels, once, and runs the forward pass."""

from collections.abc import Callable, Set
from functools import partial
from typing import assert_never

import numpy as np
import torch
from torch import Tensor

from multigraft.backends.cuda import linear, lora_fallback
from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.forward_context import ForwardContext
from multigraft.backends.cuda.kernels import attention, rows
from multigraft.backends.cuda.metadata import DeviceMetadata
from multigraft.backends.cuda.weights import Read, Weights
from multigraft.model import ops
from multigraft.model.operands import Weight

Bound = Callable[[ForwardContext], None]


class CudaModel:
    """The ops whose indices are in `partial_ops` give one rank's share of a sum."""

    def __init__(
        self,
        program: ops.Program,
        read: Read,
        device: Device,
        partial_ops: Set[int],
        reduce: linear.Reduce,
    ) -> None:
        weights = Weights(device, read)
        self._device, self._logits = device, program[-1]
        self._attends = [op for op in program if isinstance(op, ops.Attend)]
        self._bound = [
            (op, _bind(program, index, weights, reduce if index in partial_ops else None))
            for index, op in enumerate(program)
        ]
        self.slots = weights.slots

    def new_cache(self, num_blocks: int, block_size: int) -> list[Tensor]:
        return [
            self._device.empty(num_blocks, 2 * op.num_kv_heads, block_size, op.head_size)
            for op in self._attends
        ]

    def forward(
        self, metadata: DeviceMetadata, cache: list[Tensor], out: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the selected rows' logits and, if rows were dropped, which rows were finite."""
        context = ForwardContext(metadata, cache, out)
        for op, run in self._bound:
            run(context)
            if isinstance(op, ops.Select) and not len(context[op.buffers[0]]):
                return self._device.empty(
                    0, metadata.vocab_size, dtype=torch.float32
                ), context.finite
        assert isinstance(self._logits, ops.Linear)
        return context[self._logits.dst], context.finite


def _bind(
    program: ops.Program, index: int, weights: Weights, reduce: linear.Reduce | None
) -> Bound:
    device = weights.device
    match op := program[index]:
        case ops.Embed():
            positions = weights.matrix((op.positions,)) if op.positions else None
            return partial(_embed, op, weights.matrix((op.tokens,)), positions)
        case ops.Angles():
            return partial(
                _angles, op, device.tensor(np.array(op.rotary.frequencies), torch.float32)
            )
        case ops.Norm() | ops.NormHeads():
            bias = weights.vector(op.bias) if op.bias else None
            return partial(_norm, op, device, weights.vector(op.weight), bias)
        case ops.Linear():
            last = index == len(program) - 1
            routes = any(isinstance(o, ops.Experts) and o.router == op.dst for o in program)
            return linear.LinearLayer(op, weights, last or routes, last, reduce)
        case ops.Rope():
            if _fused_rope(program, index + 1):
                return lambda _: None
            return lambda context: rows.rotate(op, context[op.qkv], context[op.angles])
        case ops.Attend():
            layer = sum(isinstance(earlier, ops.Attend) for earlier in program[:index])
            slopes = device.tensor(np.array(op.slopes), torch.float32) if op.slopes else None
            return partial(_attend, op, _fused_rope(program, index), layer, slopes)
        case ops.Activate():
            return partial(_activate, op, device.dtype)
        case ops.Experts():
            return linear.MoeLayer(op, weights, reduce)
        case ops.Select():
            return lambda context: context.select(op.buffers)
        case _:
            assert_never(op)


def _fused_rope(program: ops.Program, index: int) -> ops.Rope | None:
    """The RoPE just before the op at `index`, if that op's KV cache write can fuse it."""
    match program[index - 1 : index + 1]:
        case ops.Rope() as rope, ops.Attend() as op:
            turned = op.qkv, op.num_heads + op.num_kv_heads, op.head_size
            return rope if (rope.qkv, rope.num_heads, rope.head_size) == turned else None
    return None


def _embed(
    op: ops.Embed, tokens: Tensor, positions: Tensor | None, context: ForwardContext
) -> None:
    def look_up(weight: Weight, table: Tensor, ids: Tensor) -> Tensor:
        if context.lora.tiles or context.lora.fallback:
            return lora_fallback.embed(context.lora.fallback, weight.module, table, ids)
        return table.index_select(0, ids).float()

    x = look_up(op.tokens, tokens, context.metadata.tokens)
    if op.scale != 1:
        x *= op.scale
    if op.positions and positions is not None:
        x += look_up(op.positions, positions, context.metadata.positions)
    context[op.dst] = x


def _angles(op: ops.Angles, frequencies: Tensor, context: ForwardContext) -> None:
    angles = context.metadata.positions[:, None] * frequencies
    both = torch.cat([angles.cos(), angles.sin()], 1)
    context[op.dst] = both if op.rotary.magnitude == 1 else both * op.rotary.magnitude


def _norm(
    op: ops.Norm | ops.NormHeads,
    device: Device,
    weight: Tensor,
    bias: Tensor | None,
    context: ForwardContext,
) -> None:
    changed = list(
        lora_fallback.norm_vectors(context.lora.fallback, op.weight.module, weight, bias)
    )
    if isinstance(op, ops.NormHeads):
        src = dst = context[op.qkv][:, op.column : op.column + op.num_heads * len(weight)]
        addend = None
    else:
        src, addend = (context[op.src], None) if changed else context.take_sum(op.src)
        dst = device.empty(*src.shape, dtype=None if op.dst.narrow else torch.float32)
    originals = [src[own] for own, _, _ in changed]
    rows.norm(op, src, dst, weight, bias, addend)
    for x, (own, own_weight, own_bias) in zip(originals, changed, strict=True):
        rows.norm(op, x, y := torch.empty_like(x, dtype=dst.dtype), own_weight, own_bias)
        dst[own] = y
    if isinstance(op, ops.Norm):
        context.put(op.dst, dst, op.accumulate)


def _attend(
    op: ops.Attend,
    rope: ops.Rope | None,
    layer: int,
    slopes: Tensor | None,
    context: ForwardContext,
) -> None:
    qkv, cache, metadata = context[op.qkv], context.cache[layer], context.metadata
    rows.rotate_and_store(op, qkv, context[rope.angles] if rope else None, cache, metadata.slots)
    context[op.dst] = dst = cache.new_empty((len(qkv), op.dst.width))
    for tiles in metadata.attention:
        attention.attend(op, qkv, dst, cache, metadata.blocks, slopes, tiles)


def _activate(op: ops.Activate, dtype: torch.dtype, context: ForwardContext) -> None:
    context[op.dst] = rows.activate(op.function, context[op.src], op.dst.width, dtype)
