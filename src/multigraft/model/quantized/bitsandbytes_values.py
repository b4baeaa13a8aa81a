"""bitsandbytes' formats, and its arithmetic for making them.

The 4-bit kinds cut a flattened tensor into blocks, each scaled by its largest magnitude (absmax).
Double quantization stores those, less their mean, in 8 bits and in blocks of their own. Where the
library's CPU and CUDA kernels round differently, this follows CUDA, on which adapters are trained.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.model.quantized.values import Format, Quantized

Floats = NDArray[np.float32]

_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_FP4 = [sign * level / 12 for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
TABLES = {"nf4": np.array(_NF4, np.float32), "fp4": np.array(_FP4, np.float32)}
# The CUDA kernel has these near the midpoints, and ratios of 16-bit values often fall in between.
_FP4_BOUNDS = 0.00260417, 0.0859375, 0.20833333, 0.29166667, 0.4166667, 0.583333, 0.8333333
_FP4_BY_SIZE = np.argsort(TABLES["fp4"][:8]).astype(np.uint8)
_FP4_SIGN = np.uint8(8)
_CACHED_VALUES = 2**16  # Each pass over this many finds them in the processor's cache.


def four_bit_format(quant_type: str, block: int, inputs: int) -> Format:
    """Blocks run on from row to row, so a group is what no block's or row's end divides."""
    return Format(4, math.gcd(block, inputs), "float32", table=tuple(TABLES[quant_type].tolist()))


def four_bit_rows(
    form: Format, codes: NDArray[np.uint8], by_block: Floats, block: int, skipped: int
) -> Quantized:
    """Rows of `codes`, which begin `skipped` values into the first of the blocks."""
    scales = by_block.repeat(block // form.group)[skipped // form.group :]
    return Quantized(form, codes, scales[: codes.size // form.group].reshape(len(codes), -1))


def int8_format(inputs: int) -> Format:
    return Format(8, inputs, "float32")


def int8_rows(levels: NDArray[np.int8], largest: NDArray[Any]) -> Quantized:
    scales = largest.astype(np.float32)[:, None] * np.float32(1 / 127)
    return Quantized(int8_format(levels.shape[1]), levels.view(np.uint8) ^ np.uint8(128), scales)


def absmax(values: NDArray[Any], block: int) -> Floats:
    # Without its sign, a float's bits sort as it does, and NumPy is much faster with integers.
    bits = values.view(f"u{values.itemsize}") & (2 ** (8 * values.itemsize - 1) - 1)
    largest = np.maximum.reduceat(bits, np.arange(0, bits.size, block))
    return largest.view(values.dtype).astype(np.float32)


def four_bit_codes(
    values: NDArray[Any], largest: Floats, block: int, quant_type: str
) -> NDArray[np.uint8]:
    codes, factors = np.zeros(values.size, np.uint8), _reciprocal(largest)
    is_fp4 = quant_type == "fp4"
    bounds = np.array(_FP4_BOUNDS, np.float32) if is_fp4 else _midpoints(TABLES["nf4"])
    for start in range(0, values.size, _CACHED_VALUES):
        scaled = values[start : start + _CACHED_VALUES].astype(np.float32)
        scaled *= factors[start // block :][: _CACHED_VALUES // block].repeat(block)[: scaled.size]
        compared, part = np.abs(scaled) if is_fp4 else scaled, codes[start : start + scaled.size]
        for bound in bounds:
            part += (compared > bound).view(np.uint8)
        if is_fp4:
            part[:] = _FP4_BY_SIZE.take(part) | (scaled < 0) * _FP4_SIGN
    return codes


def double_quantized(largest: Floats, mean: np.float32, nested_absmax: Floats) -> Floats:
    """What double quantization gives back for `largest`. `nested_absmax` is given for each."""
    levels, scaled = dynamic_levels(), (largest - mean) * _reciprocal(nested_absmax)
    bounds = _midpoints(levels)
    codes = bounds.searchsorted(scaled)
    codes += codes & (bounds.take(codes, mode="clip") == scaled)  # A tie goes to the even code.
    return levels[codes] * nested_absmax + mean


@cache
def dynamic_levels() -> Floats:
    """The levels of double quantization: each decade down from 1 has half as many as the last."""
    low, decades = np.float32(0.1), []
    for decade in range(7):
        count = 2**decade
        step, index = float((1 - low) / count), np.arange(count + 1)
        # torch.linspace steps from the nearer end, which decides the last bit.
        edges = np.where(index < (count + 1) // 2, low + step * index, 1 - step * (count - index))
        decades.append(_midpoints(edges.astype(np.float32)) * np.float32(10.0 ** (decade - 6)))
    positive = np.concatenate(decades)
    return np.concatenate([-positive[::-1], [0], positive, [1]]).astype(np.float32)


def _midpoints(levels: Floats) -> Floats:
    return (levels[:-1] + levels[1:]) * np.float32(0.5)


def _reciprocal(largest: Floats) -> Floats:
    return np.reciprocal(np.maximum(largest, np.float32(1e-38)))
