"""GEMMs whose weights stay quantized. Each tile is dequantized in registers, to the inputs' dtype.

A row of codes is cut into planes of 64 columns. With fewer than 8 bits, neighbouring planes share
64 bytes, the first in the lowest bits, so that unpacking moves no value between threads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from multigraft.backends.cuda.kernels import card
from multigraft.backends.cuda.kernels.experts import Routes, expert_tile
from multigraft.model.quantized import values

PLANE = tl.constexpr(64)
_SUPERBLOCK = tl.constexpr(values.SUPERBLOCK)
_OUTPUTS = 64  # of a tile
_PROGRAMS_A_CORE = 3  # whose registers fit at once
_REGISTERS = 255  # Left to choose, ptxas may spill to stay at 128.
_LEAST_BLOCKS = 4  # in a split, to fill the pipeline


class Packed(NamedTuple):
    """A matrix, or the experts' matrices one after another. A block is two planes.

    Scales, offsets and factors are (words, rows, the groups whose values fill a 32-bit word).
    """

    codes: Tensor  # (rows, bytes): all 8 bits, or the low 4
    high_bits: Tensor | None  # (rows, bytes): the fifth and sixth
    scales: Tensor  # bfloat16 is held as int16, which any card can load
    offsets: Tensor | None  # minimums like the scales, or uint8 zero points
    super_scales: Tensor | None
    super_minimums: Tensor | None
    factors: Tensor | None  # what multiplies a table's levels in each row
    table: Tensor | None  # 16 levels of uint16, counted from the middle, as four int64
    height: int
    num_blocks: int
    bits: int
    group: int  # a divisor or a multiple of a block
    is_float: bool  # E4M3 or E2M1


def most_rows(device: torch.device) -> int:
    """With more rows than these, dequantizing once for cuBLAS moves fewer bytes."""
    return 8 if card.is_before_ampere(device) else 256


def gemm(x: Tensor, matrix: Packed, bias: Tensor | None, y: Tensor, num_cores: int) -> None:
    """The inputs are split among programs until those fill the card. The sums' order is fixed."""
    rows = 1 if card.is_before_ampere(x.device) else 16 if len(x) <= 16 else 64
    tiles = triton.cdiv(matrix.height, _OUTPUTS)
    wanted = min(_PROGRAMS_A_CORE * num_cores // tiles, matrix.num_blocks // _LEAST_BLOCKS)
    span = triton.cdiv(matrix.num_blocks, max(wanted // (2 if rows == 64 else 1), 1))
    splits = triton.cdiv(matrix.num_blocks, span)
    sums = y if splits == 1 else y.new_empty((splits * len(y), y.shape[1]), dtype=torch.float32)
    _quantized_gemm[triton.cdiv(len(x), rows), tiles, splits](
        x, bias if splits == 1 else None, sums, None, None, None, len(x), x.shape[1], matrix.height,
        sums.stride(0), span, *matrix, 1, 1, 1, rows, _OUTPUTS, maxnreg=_REGISTERS,
    )  # fmt: skip
    if splits > 1:
        _add_splits[len(y), triton.cdiv(matrix.height, 512)](
            sums, bias, y, len(y), matrix.height, y.stride(0), splits, 512
        )


def grouped_gemm(
    x: Tensor, matrix: Packed, orders: Tensor | None, biases: Tensor | None, routes: Routes
) -> Tensor:
    """As `experts.grouped_gemm`. `orders` has each expert's input for each column of codes."""
    experts, (num_rows, top_k) = len(routes.counts), routes.shares.shape
    y = x.new_empty((num_rows * top_k, outputs := matrix.height // experts))
    rows, warps = 16 if len(y) <= 16 * experts else 64, 4
    if card.is_before_ampere(x.device):
        rows, warps = (1, 4) if len(y) <= 2 * experts else (16, 8)
    _quantized_gemm[min(len(y), len(y) // rows + experts), triton.cdiv(outputs, _OUTPUTS)](
        x, biases, y, routes.counts, routes.pairs, orders, num_rows, x.shape[1], outputs, outputs,
        matrix.num_blocks, *matrix, experts, triton.next_power_of_2(experts), len(y) // len(x),
        rows, _OUTPUTS, num_warps=warps, maxnreg=_REGISTERS,
    )  # fmt: skip
    return y


def dequantize(matrix: Packed, rows: Tensor | int, out: Tensor) -> Tensor:
    """`rows` are listed, or start at a multiple of 64. Columns stay in the order of the codes."""
    ids, first = (None, rows // _OUTPUTS) if isinstance(rows, int) else (rows, 0)
    _dequantize[triton.cdiv(len(out), _OUTPUTS), matrix.num_blocks](
        out, ids, first, len(out), out.shape[1], *matrix, _OUTPUTS
    )
    return out


@triton.jit
def _by_group(array, row, live, height, block, HALF: tl.constexpr, GROUP: tl.constexpr):
    """Each column's scale or offset in a plane. Only loads of whole words are pipelined."""
    kind: tl.constexpr = array.dtype.element_ty
    COUNT: tl.constexpr = 32 // kind.primitive_bitwidth
    words, start = array.to(tl.pointer_type(tl.int32)) + row, block * (2 * PLANE)
    for column in tl.static_range(HALF * PLANE, (HALF + 1) * PLANE, GROUP):
        # The compiler merges the loads of one word, since their addresses are the same expression.
        index = start // (GROUP * COUNT) + column // (GROUP * COUNT)
        x = tl.load(words + index * height, live, 0)
        x >>= (start + column) // GROUP % COUNT * (32 // COUNT)
        if kind == tl.float16:
            x = x.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        elif COUNT == 4:
            x = x.to(kind).to(tl.float32)
        else:
            x = (x << 32 - 32 // COUNT).to(tl.float32, bitcast=True)
        if column == HALF * PLANE:
            values = x
        else:
            values = tl.where(tl.arange(0, PLANE)[None, :] < column - HALF * PLANE, values, x)
    return values


@triton.jit
def _weights(
    row, live, block, HALF: tl.constexpr, codes, high_bits, scales, offsets, super_scales,
    super_minimums, factors, table, height, num_blocks, BITS: tl.constexpr, GROUP: tl.constexpr,
    IS_FLOAT: tl.constexpr,
):  # fmt: skip
    """One plane of some rows, in float32."""
    row, live, lane = row[:, None], live[:, None], tl.arange(0, PLANE)[None, :]
    plane, wide = 2 * block + HALF, row.to(tl.int64)
    if BITS == 8:
        code = tl.load(codes + (wide * 2 * num_blocks + plane) * PLANE + lane, live, 0)
        code = code.to(tl.int32)
    else:
        code = tl.load(codes + (wide * num_blocks + block) * PLANE + lane, live, 0)
        code = code.to(tl.int32) >> 4 * HALF & 15
    if high_bits is not None:
        SHARED: tl.constexpr = 4 // (BITS - 4)  # blocks in a byte
        start = (wide * ((num_blocks + SHARED - 1) // SHARED) + block // SHARED) * PLANE
        high = tl.load(high_bits + start + lane, live, 0).to(tl.int32)
        code |= (high >> plane % (2 * SHARED) * (BITS - 4) & (1 << BITS - 4) - 1) << 4

    scale = _by_group(scales, row, live, height, block, HALF, GROUP)
    if super_scales is not None:
        scale *= _by_group(super_scales, row, live, height, block, HALF, _SUPERBLOCK)
    if factors is not None:
        scale *= tl.load(factors + row, live, 0.0)

    if IS_FLOAT:
        # With its bits at their places in a float16, a code is its value over a power of two.
        half = (code & (1 << BITS - 1) - 1) << (7 if BITS == 8 else 9) | code >> BITS - 1 << 15
        levels = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        weights = levels * (scale * (256.0 if BITS == 8 else 16384.0))
    else:
        if table is not None:
            early = tl.where(code < 4, tl.load(table), tl.load(table + 1))
            late = tl.where(code < 12, tl.load(table + 2), tl.load(table + 3))
            four = tl.where(code < 8, early, late)
            code = (four >> ((code & 3) * 16).to(tl.int64)).to(tl.int32) & 0xFFFF
        # This is 2 ** 23 plus the code, and takes less time than a conversion.
        levels = (code | 0x4B000000).to(tl.float32, bitcast=True)
        if offsets is None:
            weights = (levels - ((1 << 23) + (1 << (BITS - 1 if table is None else 15)))) * scale
        else:
            offset = _by_group(offsets, row, live, height, block, HALF, GROUP)
            if super_minimums is not None:
                offset *= _by_group(super_minimums, row, live, height, block, HALF, _SUPERBLOCK)
            if offsets.dtype.element_ty == tl.uint8:
                weights = (levels - ((1 << 23) + offset)) * scale
            else:
                weights = (levels - (1 << 23)) * scale + offset
    return weights


@triton.jit(do_not_specialize=["num_rows", "span", "num_blocks"])
def _quantized_gemm(
    x, biases, y, counts, pairs, orders, num_rows, inputs, outputs, y_stride, span, codes,
    high_bits, scales, offsets, super_scales, super_minimums, factors, table, height, num_blocks,
    BITS: tl.constexpr, GROUP: tl.constexpr, IS_FLOAT: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr, PAIRS_A_ROW: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """The weights are the left operand, which tensor cores take from registers."""
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    if counts is None:
        pair = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
        live, row = pair < num_rows, output
    else:
        expert, tile = expert_tile(counts, EXPERTS, BLOCK, ROWS)
        if expert >= EXPERTS:
            return
        place = tile * ROWS + tl.arange(0, ROWS)[None, :]
        live, row = place < tl.load(counts + expert), expert * outputs + output
        pair = tl.load(pairs + expert * num_rows + place, live, 0)
        if orders is not None:
            orders += expert * num_blocks * (2 * PLANE)
    x += (pair // PAIRS_A_ROW).to(tl.int64) * inputs
    total = tl.full((OUTPUTS, PLANE if ROWS == 1 else ROWS), 0, tl.float32)
    first = tl.program_id(2) * span
    for block in range(first, tl.minimum(first + span, num_blocks)):
        for half in tl.static_range(2):
            weights = _weights(
                row, output < outputs, block, half, codes, high_bits, scales, offsets, super_scales,
                super_minimums, factors, table, height, num_blocks, BITS, GROUP, IS_FLOAT,
            )  # fmt: skip
            k = (2 * block + half) * PLANE + tl.arange(0, PLANE)
            if orders is not None:
                k = tl.load(orders + k)
            if ROWS == 1:
                own = tl.load(x + k[None, :], live & (k < inputs)[None, :], 0.0)
                total += weights * own.to(tl.float32)
            else:
                own = tl.load(x + k[:, None], live & (k < inputs)[:, None], 0.0)
                total = tl.dot(weights.to(own.dtype), own, total)
    if ROWS == 1:
        total = tl.sum(total, 1)[:, None]
    if biases is not None:
        total += tl.load(biases + row, output < outputs, 0.0).to(tl.float32)[:, None]
    y += (tl.program_id(2) * num_rows + pair).to(tl.int64) * y_stride
    tl.store(y + output[:, None], total, live & (output < outputs)[:, None])


@triton.jit(do_not_specialize=["num_rows", "splits"])
def _add_splits(sums, bias, y, num_rows, outputs, y_stride, splits, BLOCK: tl.constexpr):
    row, output = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0, tl.float32)
    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0.0).to(tl.float32)
    for split in range(splits):
        total += tl.load(sums + (split * num_rows + row) * outputs + output, output < outputs, 0.0)
    tl.store(y + row * y_stride + output, total, output < outputs)


@triton.jit(do_not_specialize=["first_tile", "num_rows", "num_blocks"])
def _dequantize(
    out, ids, first_tile, num_rows, width, codes, high_bits, scales, offsets, super_scales,
    super_minimums, factors, table, height, num_blocks, BITS: tl.constexpr, GROUP: tl.constexpr,
    IS_FLOAT: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    place, block = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    live = place < num_rows
    row = first_tile * ROWS + place if ids is None else tl.load(ids + place, live, 0)
    out += place.to(tl.int64)[:, None] * width
    for half in tl.static_range(2):
        weights = _weights(
            row, live, block, half, codes, high_bits, scales, offsets, super_scales, super_minimums,
            factors, table, height, num_blocks, BITS, GROUP, IS_FLOAT,
        )  # fmt: skip
        k = (2 * block + half) * PLANE + tl.arange(0, PLANE)[None, :]
        tl.store(out + k, weights, live[:, None] & (k < width))
