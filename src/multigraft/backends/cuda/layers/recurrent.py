"""The ops with recurrent state. Long prompts go chunk by chunk, and the rest token by token."""

import math

import numpy as np
import torch
from torch import Tensor

from multigraft.backends.cuda.kernels import chunked_scan, recurrent, rows
from multigraft.backends.cuda.layers.forward_context import ForwardContext
from multigraft.backends.cuda.weights import Weights
from multigraft.model import ops


class Convolution:
    def __init__(self, op: ops.Convolve, index: int, weights: Weights) -> None:
        self._op, self._index = op, index
        self._taps = weights.vector(op.weight)[:, 0].T.contiguous()
        self._bias = weights.vector(op.bias) if op.bias else None

    def __call__(self, context: ForwardContext) -> None:
        op, state = self._op, context.cache[self._index]
        context[op.dst] = recurrent.convolve(
            op.function, context.columns(op.src), self._taps, self._bias, state, context.state
        )


class _Scan:
    def __init__(self, op: ops.DeltaRule | ops.SelectiveScan, index: int, weights: Weights) -> None:
        self._dst, self._index, self._dtype = op.dst, index, weights.device.dtype
        self._a, self._dt_bias = -weights.vector(op.a_log).exp(), weights.vector(op.dt_bias)

    def _scan(self, context: ForwardContext, inputs: recurrent.Recurrence) -> None:
        state, tables = context.cache[self._index], context.state
        dst = inputs.v.new_empty(inputs.v.shape)
        recurrent.scan(inputs, dst, state, tables)
        if len(tables.chunks):
            chunked_scan.scan(inputs, dst, state, tables, self._dtype)
        context[self._dst] = dst.flatten(1)


class DeltaNet(_Scan):
    def __init__(self, op: ops.DeltaRule, index: int, weights: Weights) -> None:
        super().__init__(op, index, weights)
        self._op, heads, size = op, op.num_key_heads, op.key_size
        # With these gains, an RMS norm gives keys of length 1, and queries that hold the scale.
        self._norm = ops.Norm(
            op.qkv, op.qkv, op.a_log, None, 1e-6 / size, centred=False, num_groups=2 * heads
        )
        gains = np.repeat([1 / size, size**-0.5], heads * size)
        self._gains = weights.device.tensor(gains, torch.float32)

    def __call__(self, context: ForwardContext) -> None:
        op = self._op
        qk, v = context[op.qkv].float().split([len(self._gains), op.dst.width], 1)
        rows.norm(self._norm, qk, normed := qk.new_empty(qk.shape), self._gains, None)
        q, k = _heads(normed, op.key_size).chunk(2, 1)
        a, b = context.columns(op.a), context.columns(op.b)
        gates = recurrent.gates(a, self._dt_bias, (0, math.inf), self._a, b)
        v = _heads(v, op.value_size)
        self._scan(context, recurrent.Recurrence(q, k, v, gates, None, is_delta=True))


class Mamba(_Scan):
    def __init__(self, op: ops.SelectiveScan, index: int, weights: Weights) -> None:
        super().__init__(op, index, weights)
        self._op, self._skip = op, weights.vector(op.skip)

    def __call__(self, context: ForwardContext) -> None:
        op = self._op
        keys = op.num_groups * op.state_size
        x, b, c = context[op.xbc].float().split([op.dst.width, keys, keys], 1)
        x, b, c = _heads(x, op.head_size), _heads(b, op.state_size), _heads(c, op.state_size)
        gates = recurrent.gates(context.columns(op.dt), self._dt_bias, op.dt_limit, self._a, None)
        self._scan(context, recurrent.Recurrence(c, b, x, gates, self._skip, is_delta=False))


def _heads(x: Tensor, size: int) -> Tensor:
    return torch.unflatten(x, 1, (-1, size))
