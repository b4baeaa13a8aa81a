"""One rank's part of a program, its weights and its adapters.

A rank takes some heads or columns of each block. The linear layers that start the block are
column-parallel (cut by outputs). The one that ends it is row-parallel (cut by inputs), and gives a
partial sum. A block is cut only if all its ops can be on every rank; else each rank runs it whole.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.backends.cuda.tp.block_cut import (
    INPUTS,
    BlockCut,
    Indices,
    IndivisibleError,
    changed_buffer,
)
from multigraft.backends.cuda.tp.quantized_cut import SomeInputs
from multigraft.backends.cuda.weights import Read
from multigraft.backends.formats import QuantizedWeights
from multigraft.backends.interface import ModuleDelta, Rows
from multigraft.model import ops
from multigraft.model.operands import Buffer, Weight
from multigraft.model.program import live_buffers
from multigraft.model.quantized.tensor import SomeRows

Block = list[int]  # the indices of its ops, rising


class Shard:
    def __init__(self, program: ops.Program, read: Read, rank: int, count: int) -> None:
        self._read, self._rank = read, rank
        self._weights: dict[Weight, tuple[Weight, int, Indices]] = {}
        self._modules: dict[str, tuple[int, Indices]] = {}
        self.partial_ops: set[int] = set()
        own, whole = list(program), set(range(len(program)))
        for blocks in _by_cache(program):
            try:
                cuts = [_cut([program[i] for i in block], rank, count) for block in blocks]
            except IndivisibleError:
                continue
            for block, cut in zip(blocks, cuts, strict=True):
                for index, op in zip(block, cut.ops, strict=True):
                    own[index] = op
                self._weights |= cut.weights
                self._modules |= cut.modules
                self.partial_ops.add(block[-1])
                whole.difference_update(block)
        self.has_whole_heads = any(program[i].kv_values or program[i].state_values for i in whole)
        self.program: ops.Program = tuple(
            ops.Select(live_buffers(own[index + 1 :])) if isinstance(op, ops.Select) else op
            for index, op in enumerate(own)
        )

    def read(self, weight: Weight) -> NDArray[Any]:
        if weight not in self._weights:
            return self._read(weight)
        whole, axis, own = self._weights[weight]
        return self._read(whole).take(own, axis)

    def cut_quantized(self, quantized: QuantizedWeights) -> QuantizedWeights:
        tensors = dict(quantized)
        for weight, (whole, axis, own) in self._weights.items():
            if tensor := quantized.get(whole):
                # A rank's inputs are neighbours, and its outputs may be of several fused parts.
                head = tensor.file, tensor.name, weight.shape, tensor.format
                is_by_inputs = axis == INPUTS
                tensors[weight] = (
                    SomeInputs(*head, tensor, int(own[0]))
                    if is_by_inputs
                    else SomeRows(*head, tensor, own)
                )
        return tensors

    def adapter(self, modules: Mapping[str, ModuleDelta]) -> dict[str, ModuleDelta]:
        return {name: self._cut_delta(name, delta) for name, delta in modules.items()}

    def _cut_delta(self, name: str, delta: ModuleDelta) -> ModuleDelta:
        if name not in self._modules:
            return delta
        (axis, own), rows = self._modules[name], delta.rows

        def cut(array: NDArray[Any] | None) -> NDArray[Any] | None:
            return None if array is None else array.take(own, axis if array.ndim > 1 else 0)

        if axis == INPUTS:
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


def _cut(block: list[ops.Op], rank: int, count: int) -> BlockCut:
    """Other ranks' cuts are tried too, so that all agree. Experts divide for all or for none."""
    if isinstance(block[-1], ops.Experts):
        return BlockCut(block, rank, count)
    return [BlockCut(block, each, count) for each in range(count)][rank]


def _by_cache(program: ops.Program) -> list[list[Block]]:
    """Group the blocks that share KV, since those must have the same KV heads."""
    groups: dict[tuple[str, int], list[Block]] = defaultdict(list)
    others = {index: op for index, op in enumerate(program) if isinstance(op, ops.Attend)}
    for block in _blocks(program):
        layers = [others.pop(index).layer for index in block if index in others]
        groups[("layer", layers[0]) if layers else ("op", block[-1])].append(block)
    for op in others.values():
        groups.pop(("layer", op.layer), None)
    return list(groups.values())


def _blocks(program: ops.Program) -> Iterator[Block]:
    """Each `Experts`, and the ops between linear layers whose results no other op reads."""
    writers: dict[Buffer, int] = {}
    sources: dict[int, set[int]] = {}
    readers: dict[int, set[int]] = defaultdict(set)
    for index, op in enumerate(program):
        if isinstance(op, ops.Select):
            continue
        reads = [op.src] if isinstance(op, ops.Linear) else op.reads
        sources[index] = {writers[buffer] for buffer in reads}
        for buffer in op.reads:
            readers[writers[buffer]].add(index)
        writers[changed_buffer(op)] = index

    taken: set[int] = set()
    for last, op in enumerate(program[:-1]):
        if isinstance(op, ops.Experts):
            yield [last]
        elif isinstance(op, ops.Linear):
            inner, pending = set[int](), {*sources[last]}
            while pending:
                if isinstance(each := program[index := pending.pop()], ops.Angles):
                    continue
                inner.add(index)
                if not isinstance(each, ops.Linear):
                    pending |= sources[index] - inner
            block = inner | {last}
            if all(readers[index] <= block for index in inner) and taken.isdisjoint(block):
                taken |= block
                yield sorted(block)
