"""ggml's tensor types: the size of each one's blocks, and the values that a block holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from multigraft.model.files.stored import DTYPES
from multigraft.model.quantized.values import SUPERBLOCK, Format, Quantized

Bytes = NDArray[np.uint8]
_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
# FP4's levels are doubled, which makes them integers, and so its scales are halved.
_FP4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
ROUNDED = Format(8, 32, "float16")
# Larger scratch arrays are fresh pages, whose faults cost more than the unpacking.
_CODES_AT_ONCE = 2**17


class _Fields(NamedTuple):
    """The arrays of a `Quantized`, in its order, with a row for each block."""

    codes: Bytes
    scales: NDArray[Any]
    minimums: NDArray[Any] | None = None
    super_scales: NDArray[Any] | None = None
    super_minimums: NDArray[Any] | None = None


@dataclass(frozen=True)
class TensorType:
    number: int
    name: str
    block_values: int
    block_bytes: int
    format: Format | None = None  # None for floats
    split: Callable[[Bytes], _Fields] | None = None  # None for floats and rare types

    @property
    def is_rare(self) -> bool:
        """Whether the gguf package decodes it, and its format is only that rounded to 8 bits."""
        return bool(self.format and not self.split)

    def size(self, shape: tuple[int, ...]) -> int:
        """The bytes of a tensor."""
        return math.prod(shape) // self.block_values * self.block_bytes

    def floats(self, data: Bytes) -> NDArray[Any]:
        """The values of a matrix of bytes, whose rows are whole blocks."""
        if not self.format:
            return data.view(DTYPES[self.name])
        if self.split:
            return self.quantized(data).dequantize()
        import gguf

        with np.errstate(all="ignore"):
            return gguf.dequantize(data, gguf.GGMLQuantizationType(self.number))

    def quantized(self, data: Bytes) -> Quantized:
        if self.split:
            fields = self.split(data.reshape(-1, self.block_bytes))
        else:
            fields = _round(self.floats(data))
        arrays: list[Any] = [
            None if a is None else np.ascontiguousarray(a).reshape(len(data), -1) for a in fields
        ]
        return Quantized(self.format or ROUNDED, *arrays)


def rounded(values: NDArray[Any]) -> Quantized:
    codes, scales = (each.reshape(len(values), -1) for each in _round(values)[:2])
    return Quantized(ROUNDED, codes, scales)


def _round(values: NDArray[Any]) -> _Fields:
    groups = values.astype(np.float32, copy=False).reshape(-1, ROUNDED.group)
    with np.errstate(all="ignore"):  # A scale that is not finite ends the requests it reaches.
        scales = (np.abs(groups).max(axis=1, keepdims=True) / 127).astype(np.float16)
        levels = groups / np.where(scales, scales, 1).astype(np.float32)
        return _Fields((np.rint(levels).clip(-127, 127) + 128).astype(np.uint8), scales)


def _spread(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes hold several runs of values, of which the first is in the lowest bits."""
    flat = np.ascontiguousarray(packed).reshape(-1)
    # Copying a run as one item is several times faster than NumPy's loop over a short axis.
    runs = np.empty((flat.size // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        runs[:, index] = (flat >> index * bits & 2**bits - 1).view(runs.dtype)
    return runs.view(np.uint8).reshape(len(packed), -1)


def _codes(low: Bytes, run: int, read_high: Callable[[slice], Bytes] | None = None) -> Bytes:
    """Codes from their low four bits, and any higher ones."""
    codes = np.empty((len(low), 2 * low.shape[1]), np.uint8)
    count = _CODES_AT_ONCE // codes.shape[1]
    for some in (slice(first, first + count) for first in range(0, len(low), count)):
        codes[some] = _spread(low[some], 4, run)
        if read_high:
            codes[some] |= read_high(some) * 16  # NumPy's left shift of bytes is slower.
    return codes


def _half(blocks: Bytes, start: int) -> NDArray[np.float16]:
    return blocks[:, start : start + 2].view(np.float16)


def _plain(blocks: Bytes, bits: int, has_minimum: bool) -> _Fields:
    """A scale, perhaps a minimum, perhaps a fifth bit for each code, and the low four bits."""

    def fifth(some: slice) -> Bytes:
        return np.unpackbits(blocks[some, -20:-16], bitorder="little").reshape(-1, 32)

    codes = _codes(blocks[:, -16:], 16, fifth if bits == 5 else None)
    return _Fields(codes, _half(blocks, 0), _half(blocks, 2) if has_minimum else None)


def _q8_0(blocks: Bytes) -> _Fields:
    return _Fields(blocks[:, 2:] ^ np.uint8(128), _half(blocks, 0))


def _k(blocks: Bytes, bits: int) -> _Fields:
    """Two factors, eight scales and minimums of 6 bits, perhaps fifth bits, and the low bits."""

    def fifth(some: slice) -> Bytes:
        return _spread(blocks[some, 16:48], 1, 32)

    codes = _codes(blocks[:, -128:], 32, fifth if bits == 5 else None)
    # The last four scales and minimums keep their high bits above the first four's.
    first, low = np.ascontiguousarray(blocks[:, 4:12]), _spread(blocks[:, 12:16], 4, 4)
    early, late = (first & 63).view(np.uint32), (low | first >> 6 << 4).view(np.uint32)
    scales, minimums = (np.stack([early[:, i], late[:, i]], 1).view(np.int8) for i in (0, 1))
    return _Fields(codes, scales, minimums, _half(blocks, 0), -_half(blocks, 2))


def _q6_k(blocks: Bytes) -> _Fields:
    codes = _codes(blocks[:, :128], 64, lambda some: _spread(blocks[some, 128:192], 2, 32))
    return _Fields(codes, blocks[:, 192:208].view(np.int8), None, _half(blocks, 208))


def _iq4_xs(blocks: Bytes) -> _Fields:
    scales = _spread(blocks[:, 4:8], 4, 1) | _spread(blocks[:, 2:4], 2, 1) << 4
    return _Fields(_codes(blocks[:, 8:], 16), scales.view(np.int8) - 32, None, _half(blocks, 0))


def _mxfp4(blocks: Bytes) -> _Fields:
    powers = np.ldexp(0.5, np.arange(256) - 127).astype(ml_dtypes.bfloat16)
    return _Fields(_codes(blocks[:, 1:], 16), powers[blocks[:, 0]])


def _nvfp4(blocks: Bytes) -> _Fields:
    halves = np.arange(128, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float16) / 2
    halves[127] = 0  # as ggml reads E4M3's NaN
    return _Fields(_codes(blocks[:, 4:], 8), halves[blocks[:, :4] & 127])


def _plain_type(number: int, name: str, format: Format) -> TensorType:
    has_minimum = bool(format.offsets)
    split = partial(_plain, bits=format.bits, has_minimum=has_minimum)
    return TensorType(number, name, 32, 2 + 2 * has_minimum + 4 * format.bits, format, split)


_nested = partial(Format, scale_dtype="float16", has_superblocks=True)
_TYPES = (
    TensorType(0, "F32", 1, 4),
    TensorType(1, "F16", 1, 2),
    TensorType(30, "BF16", 1, 2),
    _plain_type(2, "Q4_0", Format(4, 32, "float16")),
    _plain_type(3, "Q4_1", Format(4, 32, "float16", "minimums")),
    _plain_type(6, "Q5_0", Format(5, 32, "float16")),
    _plain_type(7, "Q5_1", Format(5, 32, "float16", "minimums")),
    _plain_type(20, "IQ4_NL", Format(4, 32, "float16", table=_IQ4)),
    TensorType(8, "Q8_0", 32, 34, Format(8, 32, "float16"), _q8_0),
    TensorType(
        12, "Q4_K", SUPERBLOCK, 144, _nested(4, 32, offsets="minimums"), partial(_k, bits=4)
    ),
    TensorType(
        13, "Q5_K", SUPERBLOCK, 176, _nested(5, 32, offsets="minimums"), partial(_k, bits=5)
    ),
    TensorType(14, "Q6_K", SUPERBLOCK, 210, _nested(6, 16), _q6_k),
    TensorType(23, "IQ4_XS", SUPERBLOCK, 136, _nested(4, 32, table=_IQ4), _iq4_xs),
    TensorType(39, "MXFP4", 32, 17, Format(4, 32, "bfloat16", table=_FP4), _mxfp4),
    TensorType(40, "NVFP4", 64, 36, Format(4, 16, "float16", table=_FP4), _nvfp4),
)


def find_type(number: int) -> TensorType | str:
    """The type, or the name of one that cannot be read."""
    return next((each for each in _TYPES if each.number == number), None) or _find_rare(number)


@lru_cache(maxsize=64)
def _find_rare(number: int) -> TensorType | str:
    import gguf

    try:
        known = gguf.GGMLQuantizationType(number)
    except ValueError:
        return f"number {number}"
    values, size = gguf.GGML_QUANT_SIZES[known]
    try:
        gguf.dequantize(np.zeros((1, size), np.uint8), known)
    except NotImplementedError:
        return known.name
    return TensorType(number, known.name, values, size, ROUNDED)
