"""Linear layers and mixtures of experts: the base GEMMs, with LoRA on top."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import experts, lora, rows
from multigraft.backends.cuda.layers import lora_fallback
from multigraft.backends.cuda.layers.forward_context import ForwardContext, Reduce
from multigraft.backends.cuda.weights import Weights
from multigraft.model import ops


class LinearLayer:
    def __init__(
        self,
        op: ops.Linear,
        weights: Weights,
        float32_output: bool,
        last: bool,
        reduce: Reduce | None,
    ) -> None:
        self._op, self._device, self._reduce = op, weights.device, reduce
        self._float32_output, self._last = float32_output, last
        self._weight = weights.matrix([[part.weight for part in op.parts]])
        self._lora_modules = weights.add_modules([op.parts])
        biases = weights.biases(op.parts, torch.float32 if float32_output else None)
        self._biases = self._weight.split_biases(biases)

    def __call__(self, context: ForwardContext) -> None:
        op, modules = self._op, [part.module for part in self._op.parts]
        deltas = list(
            lora_fallback.place_deltas(context.lora.fallback, modules, self._lora_modules.widths)
        )
        gemm = partial(self._gemm_float32, context) if self._float32_output else self._gemm
        x = context[op.src].to(self._device.dtype)
        y = _with_lora(self._device, x, gemm, self._lora_modules, context.lora.tiles, None, deltas)
        if self._reduce:
            self._reduce(y)
        if op.scale != 1:
            y.mul_(op.scale)
        if op.clip:
            y.clamp_(-op.clip, op.clip)
        if op.soft_cap:
            y.div_(op.soft_cap).tanh_().mul_(op.soft_cap)
        context.put(op.dst, y, op.accumulate)

    def _gemm(self, x: Tensor) -> Tensor:
        return self._weight.linear(x, self._biases)

    def _gemm_float32(self, context: ForwardContext, x: Tensor) -> Tensor:
        y = context.logits if self._last else None
        if y is None:
            y = self._device.empty(len(x), self._weight.width, dtype=torch.float32)
        self._weight.linear_float32(x, self._biases, y)
        added = context.metadata.vocab_size - y.shape[1] if self._last else 0
        return functional.pad(y, (0, added)) if added else y


class MoeLayer:
    def __init__(self, op: ops.Experts, weights: Weights, reduce: Reduce | None) -> None:
        self._op, self._device, self._reduce = op, weights.device, reduce
        self._routing_vectors = [
            weights.vector(each) if each else None
            for each in (op.routing.choice_bias, op.routing.expert_scales)
        ]
        self._stages = []
        for parts in ([each[:-1] for each in op.experts], [each[-1:] for each in op.experts]):
            joined = [part for each in parts for part in each]
            matrix = weights.matrix([[part.weight for part in each] for each in parts])
            biases = matrix.split_biases(weights.biases(joined, torch.float32))
            self._stages.append((matrix, biases, weights.add_modules(parts)))

    def __call__(self, context: ForwardContext) -> None:
        op, dtype = self._op, self._device.dtype
        routes = experts.route(op.routing, context[op.router], *self._routing_vectors)
        inner = self._gemm(0, context, context[op.src].to(dtype), routes)
        inner = rows.activate(op.function, inner, op.experts[0][0].weight.shape[0], dtype)
        y = self._gemm(1, context, inner, routes)
        y = (y.view(-1, op.routing.top_k, y.shape[1]) * routes.shares[:, :, None]).sum(1)
        if self._reduce:
            self._reduce(y)
        context.put(op.dst, y, op.accumulate)

    def _gemm(
        self, stage: int, context: ForwardContext, x: Tensor, routes: experts.Routes
    ) -> Tensor:
        matrix, biases, lora_modules = self._stages[stage]
        picks = lora.ExpertRoutes(routes.picks, self._op.routing.top_k)
        gemm = partial(matrix.grouped_gemm, biases=biases, routes=routes)
        return _with_lora(self._device, x, gemm, lora_modules, context.lora.tiles, picks, ())


def _with_lora(
    device: Device,
    x: Tensor,
    gemm: Callable[[Tensor], Tensor],
    lora_modules: lora.LoraModules,
    tiles: Sequence[lora.LoraTiles],
    routes: lora.ExpertRoutes | None,
    deltas: Sequence[lora_fallback.PlacedDelta],
) -> Tensor:
    if not tiles and not deltas:
        return gemm(x)
    x = lora_fallback.scale_inputs(x, deltas)
    pairs = [(each, lora.new_shrunk(x, lora_modules, each, routes)) for each in tiles]

    def shrink() -> None:
        for each, shrunk in pairs:
            lora.shrink(x, shrunk, lora_modules, each, routes, device.num_cores)

    with device.overlapped(shrink):
        y = gemm(x)
    for each, shrunk in pairs:
        lora.expand(shrunk, y, device.dtype, lora_modules, each, routes)
    lora_fallback.apply_deltas(x, y, deltas)
    return y
