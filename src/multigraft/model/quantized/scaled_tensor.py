"""A matrix stored as rows of codes beside a grid of scales, and a stack of such matrices."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from multigraft.model.files.stored import StoredTensor
from multigraft.model.quantized import packing
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.quantized.values import Format, Quantized

_POWERS = (2.0 ** np.arange(-127, 128)).astype(ml_dtypes.bfloat16)
_E8M0 = np.append(_POWERS, ml_dtypes.bfloat16("nan"))
_E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float16)
# The value of each byte, for the dtypes of scales that have one byte.
BYTE_SCALES = {"U8": _E8M0, "F8_E8M0": _E8M0, "F8_E4M3": _E4M3}


@dataclass(frozen=True, eq=False)
class ScaledTensor(EncodedTensor):
    format: Format
    bits: int
    codes: StoredTensor
    scales: StoredTensor  # (blocks of rows, groups)
    height: int  # the rows in a block
    zeros: StoredTensor | None  # like the scales, or packed along the rows
    order: NDArray[np.int32] | None
    chosen: range  # of the stored rows

    def read_quantized(self, rows: range) -> Quantized:
        own = self.chosen[rows.start : rows.stop]
        words = self.codes.part(own[0], own[-1] + 1 - own[0]).read()[:: own.step]
        codes = _unsigned(words, self.bits, self.shape[1])
        if self.order is not None:
            codes = codes.take(self.order, axis=1)
        blocks = np.arange(own.start, own.stop, own.step) // self.height
        first, stop = int(blocks[0]), int(blocks[-1]) + 1
        scales = self.scales.part(first, stop - first).read()[blocks - first]
        if self.scales.dtype in BYTE_SCALES:
            scales = BYTE_SCALES[self.scales.dtype][scales.view(np.uint8)]
        zeros = None
        if self.zeros:
            points = zero_points(self.zeros, self.bits, range(first, stop))
            zeros = packing.recentred(points[blocks - first], self.bits)
        codes = packing.recentred(codes, self.bits)
        return Quantized(self.format, codes, scales, zeros, order=self.order)


@dataclass(frozen=True, eq=False)
class StackedTensor(EncodedTensor):
    """The experts of a layer, of which each may have its own format."""

    matrices: tuple[ScaledTensor, ...]

    def read_floats(self, rows: range) -> NDArray[Any]:
        height, parts = self.shape[1], []
        for index in range(rows.start // height, packing.ceil_div(rows.stop, height)):
            start, stop = (row - index * height for row in (rows.start, rows.stop))
            parts.append(self.matrices[index].read_floats(range(max(start, 0), min(stop, height))))
        return np.concatenate(parts)

    def rows(self, index: int, first: int, count: int, step: int = 1) -> EncodedTensor:
        chosen = range(first, first + count * step, step)
        return replace(self.matrices[index], shape=(count, self.shape[2]), chosen=chosen)


def zero_points(zeros: StoredTensor, bits: int, blocks: range) -> NDArray[np.uint8]:
    """Unsigned, as the codes are, for some rows of the scales."""
    if zeros.dtype == "I8":
        return _unsigned(zeros.part(blocks.start, len(blocks)).read(), bits, zeros.shape[1])
    runs, skipped = divmod(blocks.start, 32)  # Each `bits` words hold 32 rows.
    words = zeros.part(runs * bits, packing.ceil_div((skipped + len(blocks)) * bits, 32)).read()
    return packing.unpack(words.T, bits, skipped + len(blocks)).T[skipped:]


def _unsigned(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    if words.dtype == np.int8:  # one signed value in each byte, however few its bits
        return (words.view(np.uint8) + np.uint8(2 ** (bits - 1))) & np.uint8(2**bits - 1)
    return packing.unpack(words, bits, count)
