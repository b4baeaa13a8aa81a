"""Lay out quantized rows for the kernels on the host, and stack them on the device."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multigraft.backends.cuda.device import Device, host_tensor
from multigraft.backends.cuda.kernels import quantized as kernels
from multigraft.backends.formats import QuantizedWeights, choose_formats
from multigraft.model.operands import Weight
from multigraft.model.ops import Program
from multigraft.model.program import weights
from multigraft.model.quantized.values import SUPERBLOCK, Format, Quantized

PLANE: int = kernels.PLANE.value
LEAST_GROUP = 16  # The scales of shorter groups would take about what the codes save.
WHOLE_ROW = 2**24
_BLOCK = 2 * PLANE
_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_FP8_NAN = 0x7F


class Piece(NamedTuple):
    """Some rows. Those of one format can be stacked."""

    format: Format
    by_row: tuple[NDArray[np.uint8] | None, ...]  # the fields of `Packed`, each with these rows
    by_group: tuple[NDArray[Any] | None, ...]
    order: NDArray[np.int32] | None
    height: int
    num_blocks: int


def formats(
    program: Program, quantization: str | None, quantized: QuantizedWeights
) -> dict[Weight, Format]:
    return choose_formats(
        program, quantization, quantized, lambda own, inputs: _group(own, inputs) >= LEAST_GROUP
    )


def stored_bytes(
    program: Program, quantization: str | None, bytes_per_value: int, quantized: QuantizedWeights
) -> int:
    found = formats(program, quantization, quantized) if bytes_per_value == 2 else {}

    def size(weight: Weight) -> int:
        if not (own := found.get(weight)):
            return bytes_per_value * math.prod(weight.shape)
        (outputs, inputs), scale = weight.shape, 4 if own.scale_dtype == "float32" else 2
        width, count = _ceil(inputs, _BLOCK) * _BLOCK, 2 if own.offsets == "minimums" else 1
        group = count * (1 if own.has_superblocks else scale) + (own.offsets == "zero_points")
        supers = own.has_superblocks * count * scale * _ceil(width, SUPERBLOCK)
        return outputs * (
            width * own.bits // 8 + group * _ceil(width, _group(own, inputs)) + supers
        )

    return sum(map(size, weights(program)))


def pack(values: Quantized) -> Piece:
    own, codes = values.format, values.codes
    (height, columns), group = codes.shape, _group(own, codes.shape[1])
    num_blocks = _ceil(columns, _BLOCK)
    groups = np.arange(0, columns, group) // min(own.group, columns)
    floats = np.dtype(ml_dtypes.bfloat16 if own.scale_dtype == "bfloat16" else own.scale_dtype)
    by_group = np.dtype(np.int8) if own.has_superblocks else floats

    def field(array: NDArray[Any] | None, dtype: np.dtype[Any], spread: bool) -> Any:
        if array is None:
            return None
        array = np.asarray(array[:, groups] if spread else array, dtype)
        return array.view(np.int16) if dtype == ml_dtypes.bfloat16 else array

    scales, factors, table = values.scales, None, own.table
    if own.is_fp8:  # The kernel would take a NaN's code for 480.
        is_poisoned = (codes & _FP8_NAN).max(1, keepdims=True) == _FP8_NAN
        scales = np.where(is_poisoned, floats.type(np.nan), scales)
    if table:
        # NVFP4 has a factor for each matrix, and as a factor of rows it lets them be stacked.
        is_e2m1 = np.allclose(table, np.multiply(_E2M1, table[2]), rtol=1e-7, atol=0)
        table, factor = (_E2M1, table[2]) if is_e2m1 else (table, _unit(table))
        factors = np.full((height, 1), factor, np.float32)
    return Piece(
        replace(own, group=group, table=table),
        (
            _planes(codes if own.bits in (4, 8) else codes & 15, 8 if own.bits == 8 else 4),
            _planes(codes >> 4, own.bits - 4) if own.bits in (5, 6) else None,
        ),
        (
            field(scales, by_group, True),
            field(
                values.offsets, np.dtype("u1") if own.offsets == "zero_points" else by_group, True
            ),
            field(values.super_scales, floats, False),
            field(values.super_minimums, floats, False),
            factors,
        ),
        values.order,
        height,
        num_blocks,
    )


def stack(pieces: Sequence[Piece], device: Device) -> kernels.Packed:
    own, heights = pieces[0].format, [piece.height for piece in pieces]
    num_blocks = max(piece.num_blocks for piece in pieces)

    def upload(arrays: Sequence[Any], width: int) -> Tensor | None:
        if arrays[0] is None:
            return None
        whole = device.empty(sum(heights), width, dtype=host_tensor(arrays[0][:0]).dtype).zero_()
        for array, rows in zip(arrays, whole.split(heights), strict=True):
            rows[:, : array.shape[1]].copy_(host_tensor(array))
        return whole

    def in_words(arrays: Sequence[Any], group: int) -> Tensor | None:
        if arrays[0] is None:
            return None
        count = 4 // arrays[0].itemsize
        width = count * _ceil(num_blocks * _BLOCK, group * count)
        words = np.zeros((sum(heights), width), arrays[0].dtype)
        for array, rows in zip(arrays, np.split(words, np.cumsum(heights)[:-1]), strict=True):
            rows[:, : array.shape[1]] = array
        transposed = np.ascontiguousarray(words.view(np.int32).T)
        return host_tensor(transposed[:, :, None].view(words.dtype)).to(device.torch_device)

    codes, high_bits = (
        upload(arrays, max(0 if a is None else a.shape[1] for a in arrays))
        for arrays in zip(*(piece.by_row for piece in pieces), strict=True)
    )
    groups = own.group, own.group, SUPERBLOCK, SUPERBLOCK, WHOLE_ROW
    scales, offsets, super_scales, super_minimums, factors = map(
        in_words, zip(*(piece.by_group for piece in pieces), strict=True), groups
    )
    assert codes is not None and scales is not None
    table = None
    if own.table and own.table != _E2M1:
        levels = np.nan_to_num(np.rint(np.divide(own.table, _unit(own.table)))) + 2**15
        table = device.tensor(levels.clip(0, 2**16 - 1).astype("<u2").view(np.int64), torch.int64)
    return kernels.Packed(
        codes, high_bits, scales, offsets, super_scales, super_minimums, factors, table,
        sum(heights), num_blocks, own.bits, own.group, own.is_fp8 or own.table == _E2M1,
    )  # fmt: skip


def _group(own: Format, inputs: int) -> int:
    """The kernels' groups may be shorter than the file's."""
    if own.group >= inputs:
        return WHOLE_ROW
    return math.gcd(own.group, _BLOCK) if own.group % _BLOCK else own.group


def _planes(codes: NDArray[np.integer[Any]], bits: int) -> NDArray[np.uint8]:
    count = 8 // bits
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % max(count * PLANE, _BLOCK))))
    planes = padded.reshape(len(codes), -1, count, PLANE)
    packed = planes[:, :, 0].astype(np.uint8)
    for index in range(1, count):
        packed |= planes[:, :, index] * np.uint8(1 << index * bits)
    return packed.reshape(len(codes), -1)


def _unit(table: Sequence[float]) -> float:
    """The power of two in whose multiples the levels fill 16 bits."""
    largest = float(np.abs(table).max())
    return math.ldexp(1, math.frexp(largest)[1] - 15) if math.isfinite(largest) else math.nan


def _ceil(size: int, step: int) -> int:
    return -(-size // step)
