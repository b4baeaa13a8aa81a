"""Random matrices in each quantized format."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest

from multigraft.model.program import projections
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.quantized.values import Format, Quantized

IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
FORMATS = {
    "Q4_0": Format(4, 32, "float16"),
    "Q4_1": Format(4, 32, "float16", "minimums"),
    "Q5_0": Format(5, 32, "float16"),
    "Q8_0": Format(8, 32, "float16"),
    "Q4_K": Format(4, 32, "float16", "minimums", has_superblocks=True),
    "Q5_K": Format(5, 32, "float16", "minimums", has_superblocks=True),
    "Q6_K": Format(6, 16, "float16", has_superblocks=True),
    "IQ4_XS": Format(4, 32, "float16", table=IQ4, has_superblocks=True),
    "table of 64": Format(4, 64, "float32", table=IQ4),
    "NVFP4": Format(4, 16, "bfloat16", table=E2M1),
    "AWQ": Format(4, 128, "float16", "zero_points"),
    "4 bits by 16": Format(4, 16, "bfloat16"),
    "4 bits by 96": Format(4, 96, "float32", "zero_points"),
    "8 bits by 16": Format(8, 16, "float32"),
    "8 bits by row": Format(8, 2**20, "bfloat16", "zero_points"),
    "FP8 by 128": Format(8, 128, "float32", is_fp8=True),
    "FP8 by row": Format(8, 2**20, "bfloat16", is_fp8=True),
}
each_format = pytest.mark.parametrize("own", FORMATS.values(), ids=FORMATS)


@dataclass(frozen=True, eq=False)
class InMemory(EncodedTensor):
    values: Quantized

    def read_quantized(self, rows):
        return self.values.take(slice(rows.start, rows.stop))


def random_values(own, shape, seed, shuffled=False):
    """Weights of about the size that keeps a row's length. Scales are exact in every dtype."""
    rng, (outputs, inputs) = np.random.default_rng(seed), shape
    by_group, by_superblock = (outputs, -(-inputs // own.group)), (outputs, -(-inputs // 256))
    largest = 448 if own.is_fp8 else max(own.table or [2 ** (own.bits - 1)])
    size = 2.0 ** round(np.log2(inputs**-0.5 / largest))
    dtype = ml_dtypes.bfloat16 if own.scale_dtype == "bfloat16" else own.scale_dtype

    def floats(shape, factor):
        return (rng.choice([-2, -1, 0.5, 1, 4], shape) * factor).astype(dtype)

    codes = rng.integers(0, 2**own.bits, shape, np.uint8)
    codes[(codes & 0x7F == 0x7F) & own.is_fp8] = 1
    values = Quantized(own, codes, floats(by_group, size))
    if own.has_superblocks:
        scales = rng.integers(-128, 128, by_group, np.int8)
        values = replace(values, scales=scales, super_scales=floats(by_superblock, size / 64))
    if own.offsets == "zero_points":
        values = replace(values, offsets=rng.integers(0, 2**own.bits, by_group, np.uint8))
    elif own.offsets and own.has_superblocks:
        minimums = floats(by_superblock, size * largest / 64)
        offsets = rng.integers(0, 64, by_group, np.int8)
        values = replace(values, offsets=offsets, super_minimums=minimums)
    elif own.offsets:
        values = replace(values, offsets=floats(by_group, size * largest))
    shuffled = shuffled and not own.is_fp8
    return replace(values, order=rng.permutation(inputs).astype(np.int32) if shuffled else None)


def every_format(program):
    kinds = list(FORMATS.values())
    return {
        part.weight: random_values(kinds[i % len(kinds)], part.weight.shape, i, i % 3 == 0)
        for i, (name, part) in enumerate(projections(program).items())
        if "router" not in name
    }
