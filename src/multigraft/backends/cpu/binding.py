"""Hand an op list, its weights and its adapters to the native code."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, assert_never

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from multigraft.backends.cpu import _native
from multigraft.backends.cpu.quantization import formats
from multigraft.backends.interface import ModuleDelta
from multigraft.model import ops
from multigraft.model.operands import Buffer, Weight

_MIN_CENTRED_ROWS = 1024
_MIN_MEAN_SHARE = 0.02  # of the rows' squared length; random rows give one over their number


class Binding:
    def __init__(
        self,
        program: ops.Program,
        read: Callable[[Weight], NDArray[Any]],
        isa: str,
        bfloat16: bool,
        quantization: str | None,
        num_threads: int,
    ) -> None:
        self.model, self._read = _native.Model(isa, bfloat16, num_threads), read
        self._buffers: dict[Buffer, _native.Buffer] = {}
        self._matrices: dict[Weight, _native.Matrix] = {}  # so that a tied head is packed once
        self._sites: dict[str, _native.Site] = {}
        self._tables: set[str] = set()
        self._centres: dict[Weight, _native.Matrix] = {}
        self._formats = formats(program, quantization)
        if bfloat16 and isinstance(head := program[-1], ops.Linear):
            self._pack_centred(head.parts[0].weight)
        for op in program:
            self._add(op)

    def adapter(self, deltas: Mapping[str, ModuleDelta]) -> _native.Adapter:
        return _native.Adapter(self.model, [self._export(*each) for each in deltas.items()])

    def _export(self, module: str, delta: ModuleDelta) -> tuple[Any, ...]:
        a, b, scale, rows, *vectors = delta
        if a is not None and b is not None:
            a, b = map(_exported, (a.T, b.T) if module in self._tables else (a, b))
        indices = np.ascontiguousarray(rows.indices, np.int32) if rows else None
        floats = (None if v is None else np.ascontiguousarray(v, np.float32) for v in vectors)
        values = _exported(rows.values) if rows else None
        return self._sites[module], a, b, scale, indices, values, *floats

    def _add(self, op: ops.Op) -> None:
        model, buffer, matrix = self.model, self._buffer, self._matrix
        centre, vector = self._centres.get, self._vector
        modules: list[str] = []
        sites: list[_native.Site] = []
        match op:
            case ops.Embed(dst, tokens, positions, scale):
                table = matrix(positions) if positions else None
                sites = model.embed(buffer(dst), matrix(tokens), table, scale, centre(tokens))
                modules = [weight.module for weight in (tokens, positions) if weight]
                self._tables.update(modules)
            case ops.Angles(dst, rotary):
                model.angles(buffer(dst), rotary.frequencies, rotary.magnitude)
            case ops.Norm(src, dst):
                modules = [op.weight.module]
                sites = model.norm(buffer(src), buffer(dst), 0, 1, *self._norm(op), op.accumulate)
            case ops.NormHeads(qkv, column, count):
                modules = [op.weight.module]
                sites = model.norm(buffer(qkv), buffer(qkv), column, count, *self._norm(op), False)
            case ops.Linear(src, dst, parts):
                modules = [part.module for part in parts]
                packed = [
                    _native.Projection(matrix(p.weight), vector(p.bias), centre(p.weight))
                    for p in parts
                ]
                epilogue = _native.Epilogue(op.accumulate, op.scale, op.clip, op.soft_cap)
                sites = model.linear(buffer(src), buffer(dst), packed, epilogue)
            case ops.Rope(qkv, angles, num_heads, head_size):
                model.rope(buffer(qkv), buffer(angles), num_heads, head_size)
            case ops.Attend(qkv, dst):
                heads = op.num_heads, op.num_kv_heads, op.head_size
                model.attend(
                    buffer(qkv), buffer(dst), *heads, op.scale, op.window, op.soft_cap, op.slopes
                )
            case ops.Activate(src, dst, function):
                model.activate(buffer(src), buffer(dst), _native.Activation[function])
            case ops.Experts():
                modules = [part.module for expert in op.experts for part in expert]
                sites = self._add_experts(op)
            case ops.Select(buffers):
                model.select([buffer(each) for each in buffers])
            case _:
                assert_never(op)
        self._sites.update(zip(modules, sites, strict=True))

    def _add_experts(self, op: ops.Experts) -> list[_native.Site]:
        buffer, matrix = self._buffer, self._matrix
        inner = op.experts[0][0].weight.shape[0]
        expert = partial(
            _native.Expert,
            buffer(Buffer("expert's src", op.src.width, narrow=True)),
            buffer(Buffer("expert's inner", 2 * inner)),
            buffer(Buffer("expert's activated", inner, narrow=True)),
            buffer(Buffer("expert's dst", op.dst.width)),
        )
        function = _native.Activation[op.function]
        experts = [
            expert(matrix(gate.weight), matrix(up.weight), matrix(down.weight), function)
            for gate, up, down in op.experts
        ]
        ends = buffer(op.src), buffer(op.router), buffer(op.dst)
        return self.model.experts(*ends, experts, op.routing.top_k, op.routing.normalize)

    def _pack_centred(self, weight: Weight) -> None:
        """Subtract the LM head's mean row if it is large, which would use up bf16's precision."""
        values = self._read(weight)
        if values.dtype != ml_dtypes.bfloat16 and len(values) >= _MIN_CENTRED_ROWS:
            mean = values.mean(0, np.float32, keepdims=True).astype(ml_dtypes.bfloat16)
            exact = mean.astype(np.float32)
            if (
                np.square(exact).mean()
                > _MIN_MEAN_SHARE * np.square(values[::64], dtype="f").mean()
            ):
                self._centres[weight] = self.model.pack(_exported(mean), _native.Format.plain)
                values = values - exact
        self._pack(weight, values)

    def _pack(self, weight: Weight, values: NDArray[Any]) -> None:
        kind = _native.Format[self._formats.get(weight, "plain")]
        self._matrices[weight] = self.model.pack(_exported(values), kind)

    def _buffer(self, buffer: Buffer) -> _native.Buffer:
        if buffer not in self._buffers:
            self._buffers[buffer] = self.model.buffer(buffer.width, buffer.narrow)
        return self._buffers[buffer]

    def _matrix(self, weight: Weight) -> _native.Matrix:
        if weight not in self._matrices:
            self._pack(weight, self._read(weight))
        return self._matrices[weight]

    def _vector(self, weight: Weight | None) -> list[float]:
        return self._read(weight).astype(np.float32).tolist() if weight else []

    def _norm(self, op: ops.Norm | ops.NormHeads) -> tuple[list[float], list[float], float, bool]:
        return self._vector(op.weight), self._vector(op.bias), op.eps, op.centred


def _exported(array: NDArray[Any]) -> NDArray[Any]:
    array = np.ascontiguousarray(array)
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
