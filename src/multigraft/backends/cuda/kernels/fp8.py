"""Round activations to FP8 E4M3, for `torch._scaled_mm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def quantize_rows(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return codes, padded with zeros to `width`, and scales.

    Each row has its own scale, so that one request's outlier costs no other its precision.
    """
    codes = x.new_empty((len(x), width), dtype=torch.uint8)
    scales = x.new_empty((len(x), 1), dtype=torch.float32)
    _quantize_rows[(len(x),)](x, codes, scales, x.shape[1], width, 2048)
    return codes.view(torch.float8_e4m3fn), scales


@triton.jit
def _quantize_rows(x, codes, scales, inputs, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    sizes = tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, inputs, BLOCK):
        k = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * inputs + k, k < inputs, 0.0).to(tl.float32)
        # Sizes are compared by their bits, so that a NaN is the largest and reaches the scale.
        sizes = tl.maximum(sizes, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    largest = tl.max(sizes).to(tl.float32, bitcast=True)
    scale = tl.where(largest < 1e-30, 1e-30, largest) / 448
    tl.store(scales + row, scale)
    for start in range(0, width, BLOCK):
        k = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * inputs + k, k < inputs, 0.0).to(tl.float32) * (1 / scale)
        # A sum rounds to even at E4M3's step, which its first term's exponent sets.
        size = tl.abs(values)
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 121)
        steps = (exponent + 20 << 23).to(tl.float32, bitcast=True) + size
        code = (exponent - 121) * 8 + (steps.to(tl.int32, bitcast=True) & 31)
        tl.store(codes + row * width + k, tl.where(values < 0, code | 128, code), k < width)
