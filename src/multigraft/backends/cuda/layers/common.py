"""The ops, besides `Linear`, that a decoder and a tower both have."""

import itertools
from functools import partial

import numpy as np
import torch
from torch import Tensor

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import rows
from multigraft.backends.cuda.layers import lora_fallback
from multigraft.backends.cuda.layers.forward_context import Bound, ForwardContext
from multigraft.backends.cuda.weights import Weights
from multigraft.model import ops

CommonOp = ops.Norm | ops.NormHeads | ops.Rope | ops.Activate | ops.Gate | ops.Gather


def bind_common(op: CommonOp, weights: Weights) -> Bound:
    device = weights.device
    match op:
        case ops.Norm() | ops.NormHeads():
            bias = weights.vector(op.bias) if op.bias else None
            return partial(_norm, op, device, weights.vector(op.weight), bias)
        case ops.Rope():
            return lambda context: rows.rotate(op, context[op.qkv], context[op.angles])
        case ops.Activate():
            return partial(_activate, op, device.dtype)
        case ops.Gate():
            return partial(_gate, op, device.dtype if op.dst.narrow else torch.float32)
        case ops.Gather():
            return _bind_gather(op, device)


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


def _activate(op: ops.Activate, dtype: torch.dtype, context: ForwardContext) -> None:
    context[op.dst] = rows.activate(op.function, context[op.src], op.dst.width, dtype)


def _gate(op: ops.Gate, dtype: torch.dtype, context: ForwardContext) -> None:
    y = rows.gate(op.function, context.columns(op.gate), context.columns(op.src), dtype)
    context.put(op.dst, y, op.accumulate)


def _bind_gather(op: ops.Gather, device: Device) -> Bound:
    """Neighbouring parts from one buffer take one launch, since there may be two for each head."""
    sources = []
    for buffer, parts in itertools.groupby(op.parts, lambda part: part.buffer):
        columns = np.hstack([np.arange(start, start + width) for _, start, width in parts])
        sources.append((buffer, device.tensor(columns, torch.int32)))

    def gather(context: ForwardContext) -> None:
        pieces = [context[buffer].index_select(1, columns) for buffer, columns in sources]
        y = torch.cat(pieces, 1) if pieces[1:] else pieces[0]
        context[op.dst] = y.to(device.dtype) if op.dst.narrow else y

    return gather
