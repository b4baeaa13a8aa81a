"""One rank's part of a program, its weights and its adapters.

A rank takes some heads of each attention and some columns of each MLP and expert. The linear layer
before them is column-parallel (cut by outputs). The linear layer after them is row-parallel (cut by
inputs), and gives a partial sum.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.backends.cuda.weights import Read
from multigraft.backends.interface import ModuleDelta, Rows
from multigraft.model import ops
from multigraft.model.operands import Buffer, Projection, Weight

Indices = NDArray[np.intp]  # rising
_OUTPUTS, _INPUTS = 0, 1


class Shard:
    def __init__(self, program: ops.Program, read: Read, rank: int, count: int) -> None:
        self._read, self._rank, self._count = read, rank, count
        self._ops = list(program)
        self._weights: dict[Weight, tuple[Weight, int, Indices]] = {}
        self._modules: dict[str, tuple[int, Indices]] = {}
        self.partial_ops: set[int] = set()
        self.has_whole_attention = False
        for index, op in enumerate(program):
            if isinstance(op, ops.Attend):
                self._cut_attention(index, op)
            elif isinstance(op, ops.Activate):
                self._cut_mlp(index, op)
            elif isinstance(op, ops.Experts):
                self._cut_experts(index, op)
        self.program: ops.Program = tuple(self._ops)

    def read(self, weight: Weight) -> NDArray[Any]:
        if weight not in self._weights:
            return self._read(weight)
        whole, axis, own = self._weights[weight]
        return self._read(whole).take(own, axis)

    def adapter(self, modules: Mapping[str, ModuleDelta]) -> dict[str, ModuleDelta]:
        return {name: self._cut_delta(name, delta) for name, delta in modules.items()}

    def _cut_delta(self, name: str, delta: ModuleDelta) -> ModuleDelta:
        if name not in self._modules:
            return delta
        (axis, own), rows = self._modules[name], delta.rows

        def cut(array: NDArray[Any] | None) -> NDArray[Any] | None:
            return None if array is None else array.take(own, axis if array.ndim > 1 else 0)

        if axis == _INPUTS:
            return delta._replace(
                a=cut(delta.a),
                rows=rows and Rows(rows.indices, rows.values[:, own]),
                bias=None if self._rank else delta.bias,
                input_gain=cut(delta.input_gain),
            )
        if rows:
            kept = np.isin(rows.indices, own)
            rows = Rows(own.searchsorted(rows.indices[kept]).astype(np.int32), rows.values[kept])
        return delta._replace(b=cut(delta.b), rows=rows, gain=cut(delta.gain), bias=cut(delta.bias))

    def _cut_attention(self, index: int, op: ops.Attend) -> None:
        count, size = self._count, op.head_size
        between = range(self._producer(index, op.qkv) + 1, index)
        norms = [each for i in between if isinstance(each := self._ops[i], ops.NormHeads)]
        if (
            op.num_heads % count
            or (op.num_kv_heads % count and count % op.num_kv_heads)
            or any(norm.weight.shape[0] != size for norm in norms)  # such a norm spans all heads
        ):
            self.has_whole_attention = True
            return
        heads = self._share(op.num_heads)
        kv_heads = np.unique(heads // (op.num_heads // op.num_kv_heads))
        own = np.hstack([heads, op.num_heads + kv_heads, op.num_heads + op.num_kv_heads + kv_heads])
        outputs, inputs = (
            (each[:, None] * size + np.arange(size)).ravel() for each in (own, heads)
        )
        qkv, dst = self._cut_around(index, op.qkv, outputs, op.dst, inputs)
        for i in between:
            if isinstance(each := self._ops[i], ops.Rope):
                self._ops[i] = replace(each, qkv=qkv, num_heads=int((own < each.num_heads).sum()))
            elif isinstance(each, ops.NormHeads):
                first, end = own.searchsorted(
                    each.column // size + np.array([0, each.num_heads])
                ).tolist()
                self._ops[i] = replace(each, qkv=qkv, column=first * size, num_heads=end - first)
        slopes = op.slopes[heads[0] : heads[-1] + 1]
        self._ops[index] = replace(
            op, qkv=qkv, dst=dst, num_heads=len(heads), num_kv_heads=len(kv_heads), slopes=slopes
        )

    def _cut_mlp(self, index: int, op: ops.Activate) -> None:
        own = self._share(op.dst.width)
        outputs = np.hstack([own + start for start in range(0, op.src.width, op.dst.width)])
        src, dst = self._cut_around(index, op.src, outputs, op.dst, own)
        self._ops[index] = replace(op, src=src, dst=dst)

    def _cut_experts(self, index: int, op: ops.Experts) -> None:
        own, cut = self._share(op.experts[0][0].weight.shape[0]), self._cut_projection
        experts = tuple(
            (cut(gate, _OUTPUTS, own), cut(up, _OUTPUTS, own), cut(down, _INPUTS, own))
            for gate, up, down in op.experts
        )
        self._ops[index] = replace(op, experts=experts)
        self.partial_ops.add(index)

    def _cut_around(
        self, index: int, src: Buffer, outputs: Indices, dst: Buffer, inputs: Indices
    ) -> tuple[Buffer, Buffer]:
        """Cut the linear ops that write `src` and read `dst`, and return the narrower buffers."""
        first = self._producer(index, src)
        last = next(i for i in range(index, len(self._ops)) if isinstance(self._ops[i], ops.Linear))
        before, after = self._ops[first], self._ops[last]
        assert isinstance(before, ops.Linear) and isinstance(after, ops.Linear) and after.src == dst
        src, dst = replace(src, width=len(outputs)), replace(dst, width=len(inputs))
        parts = []
        for part in before.parts:
            width = part.weight.shape[0]
            parts.append(self._cut_projection(part, _OUTPUTS, outputs[outputs < width]))
            outputs = outputs[outputs >= width] - width
        self._ops[first] = replace(before, dst=src, parts=tuple(parts))
        parts = [self._cut_projection(part, _INPUTS, inputs) for part in after.parts]
        self._ops[last] = replace(after, src=dst, parts=tuple(parts))
        self.partial_ops.add(last)
        return src, dst

    def _cut_projection(self, part: Projection, axis: int, own: Indices) -> Projection:
        def cut(whole: Weight) -> Weight:
            shape = tuple(len(own) if i == axis else n for i, n in enumerate(whole.shape))
            self._weights[weight := replace(whole, shape=shape)] = whole, axis, own
            return weight

        self._modules[part.module] = axis, own
        if axis == _OUTPUTS:
            return replace(part, weight=cut(part.weight), bias=part.bias and cut(part.bias))
        return replace(part, weight=cut(part.weight), bias=None if self._rank else part.bias)

    def _producer(self, index: int, buffer: Buffer) -> int:
        earlier = enumerate(self._ops[:index])
        return max(i for i, op in earlier if isinstance(op, ops.Linear) and op.dst == buffer)

    def _share(self, size: int) -> Indices:
        return np.array_split(np.arange(size), self._count)[self._rank]
