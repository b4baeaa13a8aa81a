"""Pack a model's matrices for the kernels, a part at a time."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from multigraft.backends.cpu import _native
from multigraft.backends.cpu.quantization import kernel_format, kernel_group
from multigraft.model.operands import Weight
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.quantized.values import Format, Quantized

_MIN_CENTRED_ROWS = 1024
_MIN_MEAN_SHARE = 0.02  # of the rows' squared length; random rows give one over their number
_FP8_NAN = 0x7F


class Matrices:
    """Each weight is packed once, so a tied head is the embedding."""

    def __init__(
        self,
        model: _native.Model,
        read: Callable[[Weight], NDArray[Any]],
        formats: Mapping[Weight, Format],
        quantized: Mapping[Weight, EncodedTensor],
    ) -> None:
        self._model, self._read, self._formats, self._quantized = model, read, formats, quantized
        self._packed: dict[Weight, _native.Matrix] = {}
        self.centres: dict[Weight, _native.Matrix] = {}

    def get(self, weight: Weight) -> _native.Matrix:
        if weight in self._packed:
            return self._packed[weight]
        if weight in self._formats and weight in self._quantized:
            return self._pack_codes(weight)
        return self._pack_floats(weight, map(self._read, weight.parts()))

    def centre(self, head: Weight) -> None:
        """Subtract the LM head's mean row if it is large, which would use up bf16's precision."""
        outputs, inputs = head.shape
        if outputs < _MIN_CENTRED_ROWS or head in self._quantized:
            return
        total, squares = np.zeros((1, inputs)), []
        for values in map(self._read, head.parts()):
            if values.dtype == ml_dtypes.bfloat16:
                return
            total += values.sum(0, np.float32)
            squares.append(np.square(values[::64], dtype="f").mean(1))
        mean = (total / outputs).astype(ml_dtypes.bfloat16)
        exact = mean.astype(np.float32)
        if np.square(exact).mean() > _MIN_MEAN_SHARE * np.hstack(squares).mean():
            self.centres[head] = self._model.matrix(1, inputs)
            self._model.pack(self.centres[head], 0, exported(mean))
            self._pack_floats(head, (self._read(part) - exact for part in head.parts()))

    def _pack_floats(self, weight: Weight, parts: Iterable[NDArray[Any]]) -> _native.Matrix:
        matrix, first = self._allocate(weight), 0
        for values in parts:
            self._model.pack(matrix, first, exported(values))
            first += len(values)
        return matrix

    def _pack_codes(self, weight: Weight) -> _native.Matrix:
        tensor = self._quantized[weight]
        for rows in tensor.parts():
            values = tensor.read_quantized(rows)
            matrix = self._packed.get(weight) or self._allocate(weight, values.order)
            self._model.pack_quantized(matrix, rows.start, _fields(values))
        return self._packed[weight]

    def _allocate(self, weight: Weight, order: NDArray[np.int32] | None = None) -> _native.Matrix:
        (outputs, inputs), own = weight.shape, self._formats.get(weight)
        order = None if order is None else np.ascontiguousarray(order, np.int32)
        kind = kernel_format(own, inputs) if own else None
        self._packed[weight] = self._model.matrix(outputs, inputs, kind, order)
        return self._packed[weight]


def _fields(values: Quantized) -> list[NDArray[np.uint8]]:
    """The bytes of the native format's fields. Its groups may be smaller than the file's."""
    own, (rows, inputs) = values.format, values.codes.shape
    groups = np.arange(0, inputs, kernel_group(own, inputs)) // min(own.group, inputs)
    floats = np.dtype(ml_dtypes.bfloat16 if own.scale_dtype == "bfloat16" else own.scale_dtype)
    by_group = np.dtype(np.int8) if own.has_superblocks else floats

    def field(array: NDArray[Any] | None, dtype: np.dtype[Any], spread: bool) -> NDArray[np.uint8]:
        if array is None:
            return np.empty((rows, 0), np.uint8)
        if spread and len(groups) != array.shape[1]:
            array = array[:, groups]
        return np.ascontiguousarray(array, dtype).view(np.uint8)

    scales = values.scales
    if own.is_fp8:  # The kernel would take a NaN's code for 480.
        is_poisoned = (values.codes & _FP8_NAN).max(1, keepdims=True) == _FP8_NAN
        scales = np.where(is_poisoned, floats.type(np.nan), scales)
    return [
        field(values.super_scales, floats, False),
        field(values.super_minimums, floats, False),
        field(scales, by_group, True),
        field(values.offsets, np.dtype("u1") if own.offsets == "zero_points" else by_group, True),
        np.ascontiguousarray(values.codes),
    ]


def exported(array: NDArray[Any]) -> NDArray[Any]:
    array = np.ascontiguousarray(array)
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
