"""Binds a tower's ops to their weights and kernels, stage by stage."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from multigraft.backends.cuda.layers.common import bind_common
from multigraft.backends.cuda.layers.forward_context import Bound, ForwardContext
from multigraft.backends.cuda.layers.linear import LinearLayer
from multigraft.backends.cuda.weights import Weights
from multigraft.model import ops
from multigraft.model.operands import Buffer
from multigraft.model.vision.tower import Tower, stages

# cuDNN's is left out: it builds a plan for each new shape, and pieces have many.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Stage(NamedTuple):
    attention: ops.AttendAll | None
    before_merge: list[Bound]  # and the merge itself
    after_merge: list[Bound]
    reads: set[Buffer]  # of which it takes its own rows from the stage before
    keeps: set[Buffer]  # for the stage after


def bind_stages(tower: Tower, weights: Weights) -> list[Stage]:
    last, bound = tower.ops[-1], list[Stage]()
    assert isinstance(last, ops.Linear)
    live = {last.dst}
    # Attention and activations round these anyway. Other sums may pass the range of float16.
    rounded = {op.qkv for op in tower.ops if isinstance(op, ops.AttendAll)}
    rounded |= {op.src for op in tower.ops if isinstance(op, ops.Activate)}
    for own in reversed(stages(tower.ops)):
        keeps, attention = live, own[0] if isinstance(own[0], ops.AttendAll) else None
        rest = own[bool(attention) :]
        for op in reversed(rest):
            live = {each for each in live if each != op.replaces} | {*op.reads}
        reads = live - {attention.dst} if attention else live
        live = reads | {attention.qkv} if attention else reads
        layers = [*_bind(rest, weights, rounded)]
        middle = next((i + 1 for i, op in enumerate(rest) if isinstance(op, ops.Merge)), len(rest))
        bound.append(Stage(attention, layers[:middle], layers[middle:], reads, keeps))
    return bound[::-1]


def attend_all(op: ops.AttendAll, qkv: Tensor, rows: slice) -> Tensor:
    heads = torch.unflatten(qkv, 1, (-1, op.head_size)).transpose(0, 1)[None]
    queries, context = heads[:, : op.num_heads, rows], heads[:, op.num_heads :]
    if (group := op.num_heads // op.num_kv_heads) > 1:
        # The memory-efficient back end, which is the only fused one on a T4, takes no groups.
        context = context.repeat_interleave(group, 1)
    keys, values = context.chunk(2, 1)
    with sdpa_kernel(_SDPA_BACKENDS):
        out = functional.scaled_dot_product_attention(queries, keys, values, scale=op.scale)
    return out[0].transpose(0, 1).flatten(1).contiguous()


def _bind(stage: Sequence[ops.TowerOp], weights: Weights, rounded: set[Buffer]) -> Iterator[Bound]:
    def dtype_of(buffer: Buffer) -> torch.dtype:
        return weights.device.dtype if buffer.narrow else torch.float32

    for op in stage:
        match op:
            case ops.Linear():
                yield LinearLayer(op, weights, op.dst not in rounded, False, None)
            case ops.Clamp():
                low, high = (float(weights.read(each).item()) for each in (op.low, op.high))
                yield partial(_clamp, op, low, high, dtype_of(op.dst))
            case ops.Standardize():
                yield partial(_standardize, op, weights.vector(op.mean), weights.vector(op.scale))
            case ops.Merge():
                yield partial(_merge, op, dtype_of(op.dst))
            case _:
                assert not isinstance(op, ops.AttendAll)
                yield bind_common(op, weights)


def _clamp(
    op: ops.Clamp, low: float, high: float, dtype: torch.dtype, context: ForwardContext
) -> None:
    # PyTorch refuses a finite bound that the tensor's own type cannot hold.
    context[op.dst] = context[op.src].float().clamp(low, high).to(dtype)


def _standardize(op: ops.Standardize, mean: Tensor, scale: Tensor, context: ForwardContext) -> None:
    context[op.buffer] = (context[op.buffer].float() * op.factor - mean) * scale


def _merge(op: ops.Merge, dtype: torch.dtype, context: ForwardContext) -> None:
    groups = torch.unflatten(context[op.src], 0, (-1, op.count))
    is_mean = op.dst.width == op.src.width
    y = groups.mean(1, dtype=torch.float32) if is_mean else groups.flatten(1)
    context[op.dst] = y.to(dtype, copy=not is_mean)
