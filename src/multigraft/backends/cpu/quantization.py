"""The kernels' format for each weight that is held quantized, and its size in bytes."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from multigraft.backends.cpu import _native
from multigraft.backends.formats import choose_formats
from multigraft.model.operands import Weight
from multigraft.model.ops import Program
from multigraft.model.program import weights
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.quantized.values import SUPERBLOCK, Format

_FP8_UNIT = 256.0  # The kernel reads E4M3 as a float16 that is this many times smaller.


def formats(
    program: Program, quantization: str | None, quantized: Mapping[Weight, EncodedTensor]
) -> dict[Weight, Format]:
    def is_supported(own: Format, inputs: int) -> bool:
        return kernel_format(own, inputs).is_supported()

    return choose_formats(program, quantization, quantized, is_supported)


def kernel_group(own: Format, inputs: int) -> int:
    is_whole_row = own.group >= inputs and SUPERBLOCK % own.group
    return SUPERBLOCK if is_whole_row else math.gcd(own.group, SUPERBLOCK)


@lru_cache(64)
def kernel_format(own: Format, inputs: int) -> _native.Format:
    group, table = kernel_group(own, inputs), own.table
    if own.bits == 4 and group == 16 and not own.offsets:
        table = table or tuple(range(-8, 8))  # Only the kernel for tables takes such short groups.
    levels, unit = _in_bytes(table) if table else ([0] * 16, _FP8_UNIT if own.is_fp8 else 1.0)
    kinds = _native.Dtype[own.scale_dtype], _native.Offsets[own.offsets or "none"]
    flags = own.has_superblocks, own.is_fp8, bool(table)
    return _native.Format(own.bits, group, *kinds, *flags, levels, unit)


def _in_bytes(table: Sequence[float]) -> tuple[list[int], float]:
    """The 8-bit levels and the unit that come closest. Only bitsandbytes' tables need rounding."""
    values = np.array(table)
    if not 0 < (largest := np.abs(values).max()) < np.inf:
        return [0] * 16, float(largest)
    units = largest / np.arange(127, 64, -0.125)[:, None]
    levels = np.rint(values / units)
    best = np.square(levels * units - values).sum(1).argmin()
    return levels[best].astype(int).tolist(), units[best].item()


def stored_bytes(
    program: Program,
    quantization: str | None,
    bytes_per_value: int,
    quantized: Mapping[Weight, EncodedTensor],
) -> int:
    found = formats(program, quantization, quantized) if bytes_per_value == 2 else {}
    return sum(
        kernel_format(found[weight], weight.shape[1]).bytes(*weight.shape)
        if weight in found
        else bytes_per_value * math.prod(weight.shape)
        for weight in weights(program)
    )
