"""The grouped LoRA shrink (x A') and expand (onto y), each adapter at its own rank.

A tile is some rows that have the same adapters. A program finds their LoRA A and B by address,
through the step's tables and each adapter's header, so one graph serves any mix. It strides over
the tiles up to the first empty one, so a table's padding adds no programs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from multigraft.backends.cuda.kernels import card

# A tile is: its first entry in the list of rows, rows, first member, end of its members.
TILE_FIELDS = tl.constexpr(4)
# A member is one adapter of one tile: address (two fields), strength, offset and width in the
# shrunk values, and a spare field that keeps addresses aligned.
MEMBER_FIELDS = tl.constexpr(6)
# An adapter starts with a header for each linear module: rank, scale, and the offsets of A, of B
# transposed, of the gain and of the bias. Offsets count units of ALIGNMENT bytes; 0 is none.
HEADER_FIELDS = tl.constexpr(6)
ALIGNMENT = tl.constexpr(16)
RANK_BLOCK = tl.constexpr(16)
_AMPLE_PROGRAMS = 2048  # a few times what the largest GPU runs at once
_LEAST_TILE_LANES = 8  # so that one busy expert's tiles are still shared out
_MOST_COLUMN_LANES = 64  # of one module. Each learns for itself that an adapter leaves it alone.


class LoraShape(NamedTuple):
    rows: int
    splits: int  # of the shrink's sum, at most
    depth: int  # inputs that the shrink takes at a time
    columns: int  # of the expand
    shrink_warps: int = 4
    expand_warps: int = 4
    stages: int = 3
    expand_registers: int | None = None


SHAPES = LoraShape(16, 8, 256, 256), LoraShape(64, 4, 128, 128, expand_warps=8)
_BEFORE_AMPERE = {
    16: LoraShape(16, 8, 32, 64, 8, 8, expand_registers=128),
    64: LoraShape(64, 4, 16, 64, 8, 8),
}


class LoraTiles(NamedTuple):
    table: Tensor
    shape: LoraShape
    entries: Tensor
    members: Tensor
    num_shrunk: int  # the sum of the members' rows times widths


class LoraModules(NamedTuple):
    """The modules of one GEMM. Each expert has them all, one expert after another."""

    first: int  # index of the first module's header
    widths: tuple[int, ...]


class ExpertRoutes(NamedTuple):
    """With experts, a GEMM has `top_k` rows for each row of the step."""

    picks: Tensor  # (rows, experts): which of the row's picks the expert is, or -1
    top_k: int


def shrink(
    x: Tensor,
    shrunk: Tensor,
    modules: LoraModules,
    tiles: LoraTiles,
    routes: ExpertRoutes | None,
    num_cores: int,
) -> None:
    shape, count = _shape(tiles), len(tiles.table) // TILE_FIELDS.value
    picks, top_k, experts = _routing(routes)
    splits, sites = len(shrunk), experts * len(modules.widths)
    depth = max(shape.depth * 2 // x.itemsize, 16)
    # Left to choose, ptxas takes few registers and spills.
    registers = 128 if x.itemsize == 2 and card.capability(x.device)[0] != 8 else 255
    # When programs are too few to fill the device, more of them share out a high rank.
    lanes = min(triton.cdiv(2 * num_cores, splits * sites * count), 4)
    _shrink[_grid(splits * lanes, sites, count)](
        x, shrunk, tiles.table, tiles.entries, tiles.members, picks, modules.first, count,
        tiles.num_shrunk, x.shape[1], len(modules.widths), experts, top_k,
        picks is not None and len(x) > len(picks), shape.rows, splits, depth,
        num_warps=shape.shrink_warps, num_stages=shape.stages,
        maxnreg=registers,
    )  # fmt: skip


def new_shrunk(
    x: Tensor, modules: LoraModules, tiles: LoraTiles, routes: ExpertRoutes | None
) -> Tensor:
    shape = _shape(tiles)
    splits = min(shape.splits, triton.cdiv(x.shape[1], shape.depth))
    size = tiles.num_shrunk * (routes.top_k if routes else 1)
    return x.new_empty((splits, len(modules.widths), size), dtype=torch.float32)


def expand(
    shrunk: Tensor,
    y: Tensor,
    dtype: torch.dtype,
    modules: LoraModules,
    tiles: LoraTiles,
    routes: ExpertRoutes | None,
) -> None:
    """y = gain * (y + strength * scale * shrunk B') + strength * bias, for each member in turn."""
    shape, count = _shape(tiles), len(tiles.table) // TILE_FIELDS.value
    picks, top_k, experts = _routing(routes)
    lanes = tuple(min(triton.cdiv(n, shape.columns), _MOST_COLUMN_LANES) for n in modules.widths)
    _expand[_grid(sum(lanes), experts, count)](
        shrunk, y, tiles.table, tiles.entries, tiles.members, picks, modules.first, count,
        tiles.num_shrunk, y.stride(0), tl.constexpr(modules.widths), tl.constexpr(lanes),
        len(lanes), experts, top_k, getattr(tl, str(dtype).removeprefix("torch.")), shape.rows,
        len(shrunk), triton.next_power_of_2(len(shrunk)), shape.columns,
        num_warps=shape.expand_warps, num_stages=1, maxnreg=shape.expand_registers,
    )  # fmt: skip


def _shape(tiles: LoraTiles) -> LoraShape:
    is_old = card.is_before_ampere(tiles.table.device)
    return _BEFORE_AMPERE[tiles.shape.rows] if is_old else tiles.shape


def _grid(lanes: int, sites: int, num_tiles: int) -> tuple[int, int, int]:
    return lanes, sites, min(num_tiles, max(_AMPLE_PROGRAMS // (lanes * sites), _LEAST_TILE_LANES))


def _routing(routes: ExpertRoutes | None) -> tuple[Tensor | None, int, int]:
    return (routes.picks, routes.top_k, routes.picks.shape[1]) if routes else (None, 1, 1)


@triton.jit
def _rows(tile, entries, picks, expert, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """The tile's rows, which of their picks the expert is, and the end of the tile's members."""
    local = tl.arange(0, ROWS)
    live, end = local < tl.load(tile + 1), tl.load(tile + 3)
    row = tl.load(entries + tl.load(tile) + local, live, 0).to(tl.int64)
    if picks is None:
        pick = tl.where(live, 0, -1)
    else:
        pick = tl.load(picks + row * EXPERTS + expert, live, -1)
        end = tl.where(tl.max(pick) < 0, 0, end)
    return row[:, None], pick[:, None], end


@triton.jit
def _shrunk_offsets(member, place, TOP_K: tl.constexpr):
    offset, width = tl.load(member + 3), tl.load(member + 4)
    return tl.multiple_of(offset, RANK_BLOCK) * TOP_K + place * tl.multiple_of(width, RANK_BLOCK)


@triton.jit
def _array(address, offset, DTYPE: tl.constexpr):
    pointer = (address + offset.to(tl.int64) * ALIGNMENT).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(pointer, 16)


@triton.jit(do_not_specialize=["first_site", "num_tiles"])
def _shrink(
    x, shrunk, tiles, entries, members, picks, first_site, num_tiles, num_shrunk,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    ROW_A_PICK: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    SHARE: tl.constexpr = ((INPUTS + SPLITS - 1) // SPLITS + DEPTH - 1) // DEPTH * DEPTH
    split, lane = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    site, number = tl.program_id(1), tl.program_id(2)
    shrunk += (split * PARTS + site % PARTS).to(tl.int64) * num_shrunk * TOP_K
    while tl.load(tiles + number * TILE_FIELDS + 1, number < num_tiles, 0) > 0:
        tile = tiles + number * TILE_FIELDS
        row, pick, end = _rows(tile, entries, picks, site // PARTS, EXPERTS, ROWS)
        own = x + (row * TOP_K + pick if ROW_A_PICK else row) * INPUTS
        place = tl.arange(0, ROWS)[:, None] * TOP_K + pick
        for index in range(tl.load(tile + 2), end):
            member = members + index * MEMBER_FIELDS
            address = tl.load(member.to(tl.pointer_type(tl.int64)))
            out = shrunk + _shrunk_offsets(member, place, TOP_K)
            header = address.to(tl.pointer_type(tl.int32)) + (first_site + site) * HEADER_FIELDS
            rank, a = tl.load(header), _array(address, tl.load(header + 2), x.dtype.element_ty)
            for first in range(lane * RANK_BLOCK, rank, tl.num_programs(0) // SPLITS * RANK_BLOCK):
                r = first + tl.arange(0, RANK_BLOCK)[None, :]
                total = tl.full((ROWS, RANK_BLOCK), 0, tl.float32)
                for start in range(0, SHARE, DEPTH):
                    k = split * SHARE + start + tl.arange(0, DEPTH)
                    inputs = tl.load(own + k[None, :], (pick >= 0) & (k < INPUTS)[None, :], 0.0)
                    lora_a = tl.load(
                        a + r * INPUTS + k[:, None], (r < rank) & (k < INPUTS)[:, None], 0.0
                    )
                    total = tl.dot(inputs, lora_a, total, input_precision="ieee")
                tl.store(out + r, total, pick >= 0)
        number += tl.num_programs(2)


@triton.jit(do_not_specialize=["first_site", "num_tiles"])
def _expand(
    shrunk, y, tiles, entries, members, picks, first_site, num_tiles, num_shrunk, stride,
    WIDTHS: tl.constexpr, LANES: tl.constexpr, PARTS: tl.constexpr, EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    part, lane, offset, width, lanes = 0, tl.program_id(0), 0, WIDTHS[0], LANES[0]
    for later in tl.static_range(1, PARTS):
        past = lane >= lanes
        lane -= tl.where(past, lanes, 0)
        offset += tl.where(past, width, 0)
        part, width = tl.where(past, later, part), tl.where(past, WIDTHS[later], width)
        lanes = tl.where(past, LANES[later], lanes)
    expert, number = tl.program_id(1), tl.program_id(2)
    site, split = first_site + expert * PARTS + part, tl.arange(0, SPLIT_BLOCK)[:, None, None]
    shrunk += (split * PARTS + part) * (num_shrunk.to(tl.int64) * TOP_K)
    while tl.load(tiles + number * TILE_FIELDS + 1, number < num_tiles, 0) > 0:
        tile = tiles + number * TILE_FIELDS
        row, pick, end = _rows(tile, entries, picks, expert, EXPERTS, ROWS)
        rows = y + (row * TOP_K + pick) * stride + offset
        place = tl.arange(0, ROWS)[:, None] * TOP_K + pick
        for index in range(tl.load(tile + 2), end):
            member = members + index * MEMBER_FIELDS
            address = tl.load(member.to(tl.pointer_type(tl.int64)))
            strength = tl.load(member + 2).to(tl.float32, bitcast=True)
            own = _shrunk_offsets(member, place, TOP_K)
            header = address.to(tl.pointer_type(tl.int32)) + site * HEADER_FIELDS
            rank, scale = tl.load(header), tl.load(header + 1).to(tl.float32, bitcast=True)
            b = _array(address, tl.load(header + 3), DTYPE)
            gain, bias = tl.load(header + 4), tl.load(header + 5)
            stop = tl.where((rank | gain | bias) != 0, width, 0)
            for start in range(lane * COLUMNS, stop, lanes * COLUMNS):
                column = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
                inside = (pick >= 0) & (column < width)
                before = tl.load(rows + column, inside, 0.0)
                total = tl.full((ROWS, COLUMNS), 0, tl.float32)
                for first in range(0, rank, RANK_BLOCK):
                    r = first + tl.arange(0, RANK_BLOCK)
                    # Separate loads would each pass through shared memory, behind a barrier.
                    splits = tl.load(
                        shrunk + (own + r[None, :])[None], (split < SPLITS) & (pick >= 0)[None], 0.0
                    )
                    lora_b = tl.load(
                        b + r[:, None] * width + column, (r < rank)[:, None] & (column < width), 0.0
                    )
                    low = tl.sum(splits, 0).to(DTYPE)
                    total = tl.dot(low, lora_b, total, input_precision="ieee")
                total = before.to(tl.float32) + total * (scale * strength)
                if gain != 0:
                    total *= tl.load(_array(address, gain, tl.float32) + column, column < width)
                if bias != 0:
                    added = tl.load(_array(address, bias, tl.float32) + column, column < width)
                    total += strength * added
                tl.store(rows + column, total, inside)
            tl.debug_barrier()  # the next member reads what this one wrote
        number += tl.num_programs(2)
