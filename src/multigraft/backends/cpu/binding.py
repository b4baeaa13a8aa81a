"""Hand an op list, its weights and its adapters to the native code."""

from collections.abc import Callable, Mapping
from typing import Any, assert_never, cast

import numpy as np
from numpy.typing import NDArray

from multigraft.backends.cpu import _native
from multigraft.backends.cpu.matrices import Matrices, exported
from multigraft.backends.cpu.quantization import formats
from multigraft.backends.formats import NONE_QUANTIZED
from multigraft.backends.interface import ModuleDelta
from multigraft.model import ops
from multigraft.model.operands import Buffer, Columns, Projection, Weight
from multigraft.model.quantized.tensor import EncodedTensor


class Binding:
    def __init__(
        self,
        program: ops.Program | tuple[ops.TowerOp, ...],
        read: Callable[[Weight], NDArray[Any]],
        isa: str,
        bfloat16: bool,
        quantization: str | None,
        num_threads: int,
        quantized: Mapping[Weight, EncodedTensor] = NONE_QUANTIZED,
        is_tower: bool = False,
    ) -> None:
        self.model, self._read = _native.Model(isa, bfloat16, num_threads, is_tower), read
        self._buffers: dict[Buffer, _native.Buffer] = {}
        self._sites: dict[str, _native.Site] = {}
        self._tables: set[str] = set()
        is_rounded_decoder = bfloat16 and not is_tower
        decoder = cast(ops.Program, program)
        chosen = formats(decoder, quantization, quantized) if is_rounded_decoder else {}
        self._matrices = Matrices(self.model, read, chosen, quantized)
        if is_rounded_decoder and isinstance(head := program[-1], ops.Linear):
            self._matrices.centre(head.parts[0].weight)
        for op in program:
            self._add(op)

    def adapter(self, deltas: Mapping[str, ModuleDelta]) -> _native.Adapter:
        return _native.Adapter(self.model, [self._export(*each) for each in deltas.items()])

    def _export(self, module: str, delta: ModuleDelta) -> tuple[Any, ...]:
        a, b, scale, rows, *vectors = delta
        if a is not None and b is not None:
            a, b = map(exported, (a.T, b.T) if module in self._tables else (a, b))
        indices = np.ascontiguousarray(rows.indices, np.int32) if rows else None
        floats = (None if v is None else np.ascontiguousarray(v, np.float32) for v in vectors)
        values = exported(rows.values) if rows else None
        return self._sites[module], a, b, scale, indices, values, *floats

    def _add(self, op: ops.Op | ops.TowerOp) -> None:
        model, buffer, matrix = self.model, self.buffer, self._matrices.get
        centre, columns, vector = self._matrices.centres.get, self._columns, self._vector
        modules: list[str] = []
        sites: list[_native.Site] = []
        match op:
            case ops.Embed(dst, tokens, positions, scale):
                table = matrix(positions) if positions else None
                operands = buffer(dst), matrix(tokens), table, scale, centre(tokens)
                sites = model.embed(*operands, op.takes_images)
                modules = [weight.module for weight in (tokens, positions) if weight]
                self._tables.update(modules)
            case ops.Angles(dst, rotary):
                model.angles(buffer(dst), rotary.frequencies, rotary.magnitude, rotary.axes)
            case ops.Norm() | ops.NormHeads():
                modules, sites = [op.weight.module], self._add_norm(op)
            case ops.Linear(src, dst, parts):
                modules = [part.module for part in parts]
                packed = [self._projection(part) for part in parts]
                epilogue = _native.Epilogue(op.accumulate, op.scale, op.clip, op.soft_cap)
                sites = model.linear(buffer(src), buffer(dst), packed, epilogue)
            case ops.Rope(qkv, angles, num_heads, head_size):
                model.rope(buffer(qkv), buffer(angles), num_heads, head_size, op.num_sections)
            case ops.Attend(qkv, dst, layer):
                shape = buffer(qkv), buffer(dst), layer, op.num_heads, op.num_kv_heads, op.head_size
                scores = op.scale, op.window, op.soft_cap, op.slopes, vector(op.sinks)
                model.attend(*shape, *scores, op.is_bidirectional)
            case ops.AttendAll(qkv, dst):
                heads = op.num_heads, op.num_kv_heads, op.head_size
                model.attend_all(buffer(qkv), buffer(dst), *heads, op.scale)
            case ops.Clamp(src, dst):
                [low], [high] = vector(op.low), vector(op.high)
                model.clamp(buffer(src), buffer(dst), low, high)
            case ops.Standardize():
                model.standardize(buffer(op.buffer), op.factor, vector(op.mean), vector(op.scale))
            case ops.Merge(src, dst, count):
                model.merge(buffer(src), buffer(dst), count)
            case ops.Gather(pieces, dst):
                model.gather([columns(each) for each in pieces], buffer(dst))
            case ops.Activate(src, dst, function):
                model.activate(buffer(src), buffer(dst), _native.Activation[function])
            case ops.Gate():
                ends = columns(op.src), columns(op.gate), buffer(op.dst)
                model.gate(*ends, _native.Activation[op.function], op.accumulate)
            case ops.Scale():
                [factor] = vector(op.weight)
                model.scale(columns(op.buffer.columns()), factor, 0.0, 1)
            case ops.ScaleByPosition():
                model.scale(columns(op.columns), 1.0, op.beta, op.period)
            case ops.Convolve():
                taps = vector(op.weight), vector(op.bias)
                model.convolve(
                    columns(op.src), buffer(op.dst), *taps, _native.Activation[op.function]
                )
            case ops.DeltaRule():
                model.delta_rule(self._recurrence(op), columns(op.b))
            case ops.SelectiveScan():
                model.selective_scan(self._recurrence(op), vector(op.skip), *op.dt_limit)
            case ops.Experts():
                modules = [part.module for expert in op.experts for part in expert]
                sites = self._add_experts(op)
            case ops.Select(buffers):
                model.select([buffer(each) for each in buffers])
            case _:
                assert_never(op)
        self._sites.update(zip(modules, sites, strict=True))

    def _add_norm(self, op: ops.Norm | ops.NormHeads) -> list[_native.Site]:
        if isinstance(op, ops.Norm):
            src, dst, accumulate = self.buffer(op.src), self.buffer(op.dst), op.accumulate
            groups = 0, op.num_groups, op.src.width // op.num_groups
        else:
            src, dst, accumulate = self.buffer(op.qkv), self.buffer(op.qkv), False
            groups = op.column, op.num_heads, op.weight.shape[0]
        weight, bias = self._vector(op.weight), self._vector(op.bias)
        return self.model.norm(src, dst, *groups, weight, bias, op.eps, op.centred, accumulate)

    def _add_experts(self, op: ops.Experts) -> list[_native.Site]:
        rule, function = op.routing, op.function
        routing = _native.Routing(
            rule.top_k,
            rule.sigmoid,
            self._vector(rule.choice_bias),
            rule.num_groups,
            rule.top_groups,
            rule.normalize,
            rule.eps,
            rule.scale,
            self._vector(rule.expert_scales),
        )
        return self.model.experts(
            self.buffer(op.src),
            self.buffer(op.router),
            self.buffer(op.dst),
            [self._projection(part) for expert in op.experts for part in expert],
            routing,
            _native.Activation[function if isinstance(function, str) else "identity"],
            None if isinstance(function, str) else _native.ClampedSwiglu(*function),
            op.accumulate,
        )

    def _recurrence(self, op: ops.DeltaRule | ops.SelectiveScan) -> _native.Recurrence:
        if isinstance(op, ops.DeltaRule):
            src, steps = op.qkv, op.a
            shape = op.num_key_heads, op.num_value_heads, op.key_size, op.value_size
        else:
            src, steps = op.xbc, op.dt
            shape = op.num_groups, op.num_heads, op.state_size, op.head_size
        rates, biases = np.exp(self._vector(op.a_log)).tolist(), self._vector(op.dt_bias)
        ends = self.buffer(src), self.buffer(op.dst)
        return _native.Recurrence(*ends, self._columns(steps), rates, biases, *shape)

    def buffer(self, buffer: Buffer) -> _native.Buffer:
        if buffer not in self._buffers:
            self._buffers[buffer] = self.model.buffer(buffer.width, buffer.narrow)
        return self._buffers[buffer]

    def _columns(self, columns: Columns) -> _native.Columns:
        return _native.Columns(self.buffer(columns.buffer), columns.start, columns.width)

    def _projection(self, part: Projection) -> _native.Projection:
        matrix, centre = self._matrices.get(part.weight), self._matrices.centres.get(part.weight)
        return _native.Projection(matrix, self._vector(part.bias), centre)

    def _vector(self, weight: Weight | None) -> list[float]:
        """The values with the first axis last, which is how a convolution reads its taps."""
        return self._read(weight).astype(np.float32).T.ravel().tolist() if weight else []
