"""Narrow the ops of one block to the columns that one rank needs.

The walk goes backwards from the block's last linear layer. Each op is told which columns of its
result are needed, and asks for the columns of its operands that those come from.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from multigraft.model import ops
from multigraft.model.operands import Buffer, Columns, Projection, Weight

Indices = NDArray[np.intp]  # rising
OUTPUTS, INPUTS = 0, 1


class IndivisibleError(Exception):
    """The block has to run whole on each rank."""


class BlockCut:
    """`ops` is one rank's form of `block`, whose last op then gives a partial sum."""

    def __init__(self, block: Sequence[ops.Op], rank: int, count: int) -> None:
        self._rank, self._count = rank, count
        self._kept: dict[Buffer, Indices] = {}
        self.weights: dict[Weight, tuple[Weight, int, Indices]] = {}  # each cut one's source
        self.modules: dict[str, tuple[int, Indices]] = {}
        # The first walk finds each buffer's columns, and the second their places in it.
        for self._is_settled in (False, True):
            last = self._last(block[-1])
            self.ops = [*reversed([self._op(op) for op in reversed(block[:-1])]), last]

    def _last(self, op: ops.Op) -> ops.Op:
        if isinstance(op, ops.Linear):
            own = self._share(op.src.width)
            parts = tuple(self._projection(part, INPUTS, own) for part in op.parts)
            return replace(op, src=self._take(op.src.columns(), own).buffer, parts=parts)
        assert isinstance(op, ops.Experts)
        own, cut = self._share(op.experts[0][0].weight.shape[0]), self._projection
        experts = tuple(
            (*(cut(up, OUTPUTS, own) for up in ups), cut(down, INPUTS, own))
            for *ups, down in op.experts
        )
        return replace(op, experts=experts)

    def _op(self, op: ops.Op) -> ops.Op:
        changed = changed_buffer(op)
        if vars(op).get("accumulate"):
            raise IndivisibleError  # It adds to a sum that other blocks share.
        own = self._kept[changed]
        dst = replace(changed, width=len(own))
        match op:
            case ops.Linear():
                widths = [part.weight.shape[0] for part in op.parts]
                cuts = zip(op.parts, _by_part(own, widths), strict=True)
                parts = tuple(self._projection(part, OUTPUTS, each) for part, each in cuts)
                return replace(op, dst=dst, parts=parts)
            case ops.Gather():
                needs = zip(op.parts, _by_part(own, [part.width for part in op.parts]), strict=True)
                taken = tuple(self._take(part, each) for part, each in needs if len(each))
                return replace(op, dst=dst, parts=taken)
            case ops.Activate():
                halves = [(own, changed.width, 1)] * (op.src.width // changed.width)
                return replace(op, src=self._take_heads(op.src, *halves), dst=dst)
            case ops.Gate():
                gate = self._take(op.gate, _heads(own, op.src.width // op.gate.width))
                return replace(op, src=self._take(op.src, own), gate=gate, dst=dst)
            case ops.Norm():
                groups = _heads(own, changed.width // op.num_groups)
                if op.weight.shape[0] == changed.width:
                    self.modules[op.weight.module] = OUTPUTS, own
                    bias = op.bias and self._weight(op.bias, own)
                    op = replace(op, weight=self._weight(op.weight, own), bias=bias)
                src = self._take(op.src.columns(), own).buffer
                return replace(op, src=src, dst=dst, num_groups=len(groups))
            case ops.NormHeads():
                size = op.weight.shape[0]
                before, inside = _by_part(own, [op.column, op.num_heads * size])
                return replace(op, qkv=dst, column=len(before), num_heads=len(_heads(inside, size)))
            case ops.Rope():
                heads = _heads(own[own < op.num_heads * op.head_size], op.head_size)
                return replace(op, qkv=dst, num_heads=len(heads))
            case ops.ScaleByPosition():
                before, inside = _by_part(own, op.columns[1:])
                return replace(op, columns=dst.columns(len(before), len(inside)))
            case ops.Attend():
                return self._attend(op, _heads(own, op.head_size), dst)
            case ops.Convolve():
                weight, bias = self._weight(op.weight, own), op.bias and self._weight(op.bias, own)
                return replace(op, src=self._take(op.src, own), dst=dst, weight=weight, bias=bias)
            case ops.DeltaRule():
                return self._delta_rule(op, _heads(own, op.value_size), dst)
            case ops.SelectiveScan():
                return self._selective_scan(op, _heads(own, op.head_size), dst)
        raise IndivisibleError

    def _attend(self, op: ops.Attend, heads: Indices, dst: Buffer) -> ops.Attend:
        kv_heads = _groups(heads, op.num_heads // op.num_kv_heads)
        kv = [(kv_heads, op.num_kv_heads, op.head_size)] * (2 if op.kv_values else 0)
        return replace(
            op,
            qkv=self._take_heads(op.qkv, (heads, op.num_heads, op.head_size), *kv),
            dst=dst,
            num_heads=len(heads),
            num_kv_heads=len(kv_heads),
            slopes=op.slopes[heads[0] : heads[-1] + 1],
            sinks=op.sinks and self._weight(op.sinks, heads),
        )

    def _delta_rule(self, op: ops.DeltaRule, heads: Indices, dst: Buffer) -> ops.DeltaRule:
        key_heads = _groups(heads, op.num_value_heads // op.num_key_heads)
        keys = key_heads, op.num_key_heads, op.key_size
        return replace(
            op,
            qkv=self._take_heads(op.qkv, keys, keys, (heads, op.num_value_heads, op.value_size)),
            b=self._take(op.b, heads),
            a=self._take(op.a, heads),
            a_log=self._weight(op.a_log, heads),
            dt_bias=self._weight(op.dt_bias, heads),
            dst=dst,
            num_key_heads=len(key_heads),
            num_value_heads=len(heads),
        )

    def _selective_scan(
        self, op: ops.SelectiveScan, heads: Indices, dst: Buffer
    ) -> ops.SelectiveScan:
        groups = _groups(heads, op.num_heads // op.num_groups)
        keys = groups, op.num_groups, op.state_size
        return replace(
            op,
            xbc=self._take_heads(op.xbc, (heads, op.num_heads, op.head_size), keys, keys),
            dt=self._take(op.dt, heads),
            a_log=self._weight(op.a_log, heads),
            dt_bias=self._weight(op.dt_bias, heads),
            skip=self._weight(op.skip, heads),
            dst=dst,
            num_groups=len(groups),
            num_heads=len(heads),
        )

    def _take(self, part: Columns, own: Indices) -> Columns:
        """Ask for some of `part`'s columns, and return their place in the narrowed buffer."""
        kept = np.union1d(self._kept.get(part.buffer, own[:0]), part.start + own)
        start, end = kept.searchsorted([part.start, part.start + part.width]).tolist()
        if self._is_settled and (end - start, len(kept)) != (
            len(own),
            len(self._kept[part.buffer]),
        ):
            raise IndivisibleError  # Two ops need different columns of one part.
        self._kept[part.buffer] = kept
        return replace(part.buffer, width=len(kept)).columns(start, len(own))

    def _take_heads(self, buffer: Buffer, *parts: tuple[Indices, int, int]) -> Buffer:
        """For each part of the buffer: the heads to take, how many there are, and their size."""
        columns, start = [], 0
        for heads, count, size in parts:
            columns.append(start + (heads[:, None] * size + np.arange(size)).ravel())
            start += count * size
        return self._take(buffer.columns(), np.hstack(columns)).buffer

    def _projection(self, part: Projection, axis: int, own: Indices) -> Projection:
        if not len(own):
            raise IndivisibleError
        self.modules[part.module] = axis, own
        if axis == OUTPUTS:
            bias = part.bias and self._weight(part.bias, own)
        else:
            bias = None if self._rank else part.bias
        return replace(part, weight=self._weight(part.weight, own, axis), bias=bias)

    def _weight(self, whole: Weight, own: Indices, axis: int = OUTPUTS) -> Weight:
        shape = tuple(len(own) if i == axis else n for i, n in enumerate(whole.shape))
        self.weights[weight := replace(whole, shape=shape)] = whole, axis, own
        return weight

    def _share(self, size: int) -> Indices:
        if size < self._count:
            raise IndivisibleError
        return np.array_split(np.arange(size), self._count)[self._rank]


def changed_buffer(op: ops.Op) -> Buffer:
    """An op without a `dst` works in place, on its first operand."""
    return vars(op).get("dst") or op.reads[0]


def _by_part(own: Indices, widths: Sequence[int]) -> list[Indices]:
    """The columns that lie in each of some neighbouring parts, counted from that part's start."""
    ends = np.cumsum(widths)
    return [
        own[(own >= start) & (own < end)] - start
        for start, end in zip(ends - widths, ends, strict=True)
    ]


def _heads(columns: Indices, size: int) -> Indices:
    """The heads that these columns make up, with none cut through."""
    heads = np.unique(columns // size)
    if len(heads) * size != len(columns):
        raise IndivisibleError
    return heads


def _groups(heads: Indices, size: int) -> Indices:
    """The groups that these heads are in. Kernels need as many heads in each."""
    groups, counts = np.unique(heads // size, return_counts=True)
    if len(set(counts)) > 1:
        raise IndivisibleError
    return groups
