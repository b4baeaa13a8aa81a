"""The ops with recurrent state. PyTorch does what needs no earlier token, and kernels the rest."""

import torch
from torch import Tensor
from torch.nn import functional

from multigraft.backends.cuda.forward_context import ForwardContext
from multigraft.backends.cuda.kernels import recurrent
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


class DeltaNet:
    def __init__(self, op: ops.DeltaRule, index: int, weights: Weights) -> None:
        self._op, self._index = op, index
        self._a, self._dt_bias = -weights.vector(op.a_log).exp(), weights.vector(op.dt_bias)

    def __call__(self, context: ForwardContext) -> None:
        op, state = self._op, context.cache[self._index]
        keys = 2 * op.num_key_heads * op.key_size
        qk, v = context[op.qkv].float().split([keys, op.dst.width], 1)
        qk = _heads(qk, op.key_size)
        q, k = (qk * (qk.square().sum(2, keepdim=True) + 1e-6).rsqrt()).chunk(2, 1)
        decay = (self._a * functional.softplus(context.columns(op.a) + self._dt_bias)).exp()
        rate = context.columns(op.b).float().sigmoid().contiguous()
        v = _heads(v, op.value_size)
        y = recurrent.scan(q, k, v, decay.contiguous(), rate, True, state, context.state)
        context[op.dst] = y.mul_(op.key_size**-0.5).flatten(1)


class Mamba:
    def __init__(self, op: ops.SelectiveScan, index: int, weights: Weights) -> None:
        self._op, self._index = op, index
        self._a, self._dt_bias = -weights.vector(op.a_log).exp(), weights.vector(op.dt_bias)
        self._skip = weights.vector(op.skip)[:, None]

    def __call__(self, context: ForwardContext) -> None:
        op, state = self._op, context.cache[self._index]
        keys = op.num_groups * op.state_size
        x, b, c = context[op.xbc].float().split([op.dst.width, keys, keys], 1)
        x, b, c = _heads(x, op.head_size), _heads(b, op.state_size), _heads(c, op.state_size)
        step = functional.softplus(context.columns(op.dt) + self._dt_bias)
        step = step.clamp(*op.dt_limit).contiguous()
        y = recurrent.scan(c, b, x, (self._a * step).exp(), step, False, state, context.state)
        context[op.dst] = y.addcmul_(x, self._skip).flatten(1)


def _heads(x: Tensor, size: int) -> Tensor:
    return torch.unflatten(x, 1, (-1, size))
