"""Puts a model's weights on the device, and numbers the modules that adapters can change."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multigraft.backends.cuda.adapters import ModuleSlot
from multigraft.backends.cuda.device import Device, host_tensor
from multigraft.backends.cuda.kernels import lora
from multigraft.backends.cuda.layers.matrix import Matrix, Table
from multigraft.backends.cuda.overflow import copy_checked
from multigraft.backends.cuda.quantized.matrix import QuantizedMatrix
from multigraft.backends.cuda.quantized.packing import Piece, pack
from multigraft.backends.cuda.quantized.rounding import rounded
from multigraft.backends.formats import QuantizedWeights
from multigraft.errors import ModelError
from multigraft.model.operands import Projection, Weight, rows_per_part
from multigraft.model.quantized.tensor import partial_reads
from multigraft.model.quantized.values import Format, Quantized

Read = Callable[[Weight], NDArray[Any]]


class _Part(NamedTuple):
    """One projection of each expert."""

    weights: Sequence[Weight]
    pieces: Sequence[Sequence[Piece]]  # none for floats

    def layout(self) -> object:
        """Neighbouring parts with equal layouts take one GEMM."""
        firsts = (own[0] for own in self.pieces)
        return [(p.format, None if p.order is None else p.order.tobytes()) for p in firsts]


class Weights:
    def __init__(
        self,
        device: Device,
        read: Read,
        formats: Mapping[Weight, Format],
        quantized: QuantizedWeights,
    ) -> None:
        """A weight that has a format, and is not in `quantized`, is rounded to that format."""
        self.device, self.read, self._formats, self._quantized = device, read, formats, quantized
        self.slots: dict[str, ModuleSlot] = {}
        # A tied head is held once.
        self._matrices: dict[tuple[tuple[Weight, ...], ...], Matrix] = {}

    def table(self, weight: Weight) -> Table:
        return self.matrix([[weight]]).segments[0]

    def matrix(self, experts: Sequence[Sequence[Weight]]) -> Matrix:
        """Stack the parts of a fused projection, of each expert or of a dense layer."""
        key = tuple(map(tuple, experts))
        if key not in self._matrices:
            parts = [self._part(each) for each in zip(*experts, strict=True)]
            segments = [self._stack([*run]) for _, run in groupby(parts, _Part.layout)]
            self._matrices[key] = Matrix(self.device, segments, len(experts))
        return self._matrices[key]

    def _part(self, weights: Sequence[Weight]) -> _Part:
        """Experts share a kernel, so a part in which their formats differ is held as floats."""
        if all(weight in self._formats for weight in weights):
            with partial_reads():
                pieces = [[*map(pack, self._read_quantized(weight))] for weight in weights]
            if len({own[0].format for own in pieces}) == 1:
                return _Part(weights, pieces)
        return _Part(weights, [])

    def _read_quantized(self, weight: Weight) -> Iterator[Quantized]:
        if tensor := self._quantized.get(weight):
            return map(tensor.read_quantized, tensor.parts())
        parts = host_tensor(self.read(weight)).split(rows_per_part(weight.shape))
        return (rounded(rows.to(self.device.torch_device), self._formats[weight]) for rows in parts)

    def _stack(self, parts: Sequence[_Part]) -> Table:
        inputs = parts[0].weights[0].shape[1]
        if parts[0].pieces:
            experts = zip(*(part.pieces for part in parts), strict=True)
            return QuantizedMatrix(self.device, [[*chain(*own)] for own in experts], inputs)
        weights = [*chain(*zip(*(part.weights for part in parts), strict=True))]
        heights = [weight.shape[0] for weight in weights]
        matrix = self.device.empty(sum(heights), inputs)
        for weight, rows in zip(weights, matrix.split(heights), strict=True):
            copy_checked(rows, host_tensor(self.read(weight)), weight.name, ModelError)
        return matrix

    def vector(self, weight: Weight) -> Tensor:
        return self.device.tensor(self.read(weight), torch.float32)

    def biases(self, parts: Sequence[Projection], dtype: torch.dtype | None) -> Tensor | None:
        """The parts' biases side by side, if any has one."""
        if not any(part.bias for part in parts):
            return None
        values = [
            self.read(p.bias).astype(np.float32) if p.bias else np.zeros(p.weight.shape[0])
            for p in parts
        ]
        return self.device.tensor(np.hstack(values), dtype)

    def add_modules(self, experts: Sequence[Sequence[Projection]]) -> lora.LoraModules:
        first = len(self.slots)
        for part in (part for parts in experts for part in parts):
            bias = self.read(part.bias).astype(np.float32) if part.bias else None
            self.slots[part.module] = ModuleSlot(len(self.slots), part.weight.shape, bias)
        return lora.LoraModules(first, tuple(part.weight.shape[0] for part in experts[0]))
