"""Attention over the paged KV cache. One kernel serves prefill and decode.

A program takes one tile: some tokens of one sequence, all the query heads of one KV head, and
one split of the context. The last split to finish joins the others' results with its own.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from multigraft.backends.cuda.kernels import card
from multigraft.model.ops import Attend

# A tile is: first row, tokens (0 for padding), first position, offset of its sequence's blocks,
# split, splits, the place of its first split among the partial results, and its reach: the end of
# the image whose rows it has, or 0 if they are causal.
TILE_FIELDS = tl.constexpr(8)
_LOG2_E = math.log2(math.e)


class AttentionShape(NamedTuple):
    queries: int  # tokens times heads
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # where ptxas, left to choose, takes few and spills


def shapes(
    group: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[AttentionShape, AttentionShape]:
    """Tile shapes for decode and prefill. From Ampere on, both fit 99 KiB of shared memory."""
    least, padded = triton.next_power_of_2(group), triton.next_power_of_2(head_size)
    if card.is_before_ampere(device):
        # Without tensor cores, a query of padding costs as much as a real one.
        keys = 32 if padded <= 128 else 16
        prefill = AttentionShape(max(least, min(4096 // padded, 32)), keys, 8, 1, 255)
        narrow = AttentionShape(least, keys, 4, 1, 168)
        return narrow if least <= 4 else prefill._replace(queries=least), prefill
    least = max(least, 16)
    if dtype.itemsize == 2 and head_size <= 128:
        # Reading the block table takes stages too, so it takes five to get two buffers of KV.
        decode = AttentionShape(least, 64 if padded <= 64 else 32, 4, 5)
        # Before Hopper a product's operands are in registers too, and 64 wide keys would spill.
        keys = 32 if padded > 64 and card.capability(device) < (9, 0) else 64
        return decode, AttentionShape(max(least, 128), keys, 8, 3)
    head_bytes = dtype.itemsize * padded
    keys, stages = 32 if head_bytes <= 512 else 16, 2 if head_bytes <= 1024 else 1
    queries, warps = (64, 4) if head_size <= 64 else (128 // dtype.itemsize, 8)  # more would spill
    prefill = AttentionShape(max(least, min(queries, 2**15 // head_bytes)), keys, warps, stages)
    return prefill._replace(queries=least, stages=5 if dtype.itemsize == 2 else stages), prefill


class AttentionTiles(NamedTuple):
    table: Tensor
    shape: AttentionShape
    num_partials: int
    arrivals: Tensor  # a counter for each partial result and KV head; zero between launches


def attend(
    op: Attend,
    qkv: Tensor,
    dst: Tensor,
    cache: Tensor,
    blocks: Tensor,
    slopes: Tensor | None,
    sinks: Tensor | None,
    tiles: AttentionTiles,
) -> None:
    """`cache` is (blocks, key heads and then value heads, block size, head size)."""
    shape, padded = tiles.shape, max(triton.next_power_of_2(op.head_size), 16)
    size = max(tiles.num_partials, 1) * op.num_kv_heads * shape.queries
    partials = qkv.new_empty((size, padded + 4), dtype=torch.float32)
    _attend[op.num_kv_heads, len(tiles.table) // TILE_FIELDS.value](
        qkv, dst, cache, blocks, tiles.table, slopes, sinks, partials, tiles.arrivals, op.scale,
        op.qkv.width, op.soft_cap, op.window, op.is_bidirectional, op.num_heads, op.num_kv_heads,
        op.head_size, cache.shape[2], shape.queries, shape.keys, padded, _LOG2_E,
        num_warps=shape.warps, num_stages=shape.stages, maxnreg=shape.registers,
    )  # fmt: skip


@triton.jit
def _attend(
    qkv, dst, cache, blocks, tiles, slopes, sinks, partials, arrivals, scale, STRIDE: tl.constexpr,
    CAP: tl.constexpr, WINDOW: tl.constexpr, BIDIRECTIONAL: tl.constexpr, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, PADDED: tl.constexpr, LOG2_E: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    # Such keys and values do not fit a T4's shared memory together, so they are loaded in turn.
    IS_WIDE: tl.constexpr = PADDED * cache.dtype.element_ty.primitive_bitwidth > 8192
    kv_head, tile = tl.program_id(0), tiles + tl.program_id(1) * TILE_FIELDS
    first_row, num_tokens, start = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    blocks += tl.load(tile + 3)
    split, num_splits, place = tl.load(tile + 4), tl.load(tile + 5), tl.load(tile + 6)
    if num_tokens == 0:
        return

    query, column = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    token, head = query // GROUP, kv_head * GROUP + query % GROUP
    row, live = (first_row + token).to(tl.int64), token < num_tokens
    inside = live[:, None] & (column < SIZE)
    q = tl.load(qkv + (row * STRIDE + head * SIZE)[:, None] + column, inside, 0.0)
    q = q.to(cache.dtype.element_ty)
    if slopes is not None:
        slope = tl.load(slopes + head)[:, None] * LOG2_E

    low, high = tl.maximum(start + 1 - WINDOW, 0) if WINDOW else 0, start + num_tokens
    if BIDIRECTIONAL:
        reach = tl.load(tile + 7)
        high = tl.maximum(high, reach)
    share = ((high - low + num_splits - 1) // num_splits + KEYS - 1) // KEYS * KEYS
    low += split * share
    high = tl.minimum(high, low + share)

    top = tl.full((QUERIES,), -1e30, tl.float32)  # finite, for a split that a token cannot see
    total = tl.full((QUERIES,), 0, tl.float32)
    out = tl.full((QUERIES, PADDED), 0, tl.float32)
    if sinks is not None:  # The first split counts the sink.
        top = tl.where(split == 0, tl.maximum(tl.load(sinks + head) * LOG2_E, top), top)
        total += tl.where(split == 0, 1.0, 0.0)
    for first in range(low, high, KEYS):
        key = first + tl.arange(0, KEYS)
        block = tl.load(blocks + key // BLOCK_SIZE, key < high, 0).to(tl.int64)
        slot = (block * 2 * KV_HEADS + kv_head) * BLOCK_SIZE + key % BLOCK_SIZE
        keys = cache + slot[:, None] * SIZE + column
        written = (key < high)[:, None] & (column < SIZE)  # other slots may hold a stale NaN
        k = tl.load(keys, written, 0.0)
        if not IS_WIDE:
            v = tl.load(keys + KV_HEADS * BLOCK_SIZE * SIZE, written, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CAP > 0:
            scores = CAP * LOG2_E * (2 / (1 + tl.exp(scores * (-2 * scale / CAP))) - 1)
        else:
            scores *= scale * LOG2_E
        distance = (start + token)[:, None] - key[None, :]
        if slopes is not None:
            scores -= slope * distance
        seen = distance >= 0
        if BIDIRECTIONAL:
            seen |= (key < reach)[None, :]
        if WINDOW:
            seen &= distance < WINDOW
        scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        if IS_WIDE:
            v = tl.load(keys + KV_HEADS * BLOCK_SIZE * SIZE, written, 0.0)
        out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)

    dst += ((row * HEADS + head) * SIZE)[:, None] + column
    if num_splits == 1:
        tl.store(dst, out / total[:, None], inside)
    else:
        STEP: tl.constexpr = KV_HEADS * QUERIES * (PADDED + 4)
        own = partials + ((place * KV_HEADS + kv_head) * QUERIES + query) * (PADDED + 4)
        tl.store(own[:, None] + split * STEP + column, out, inside)
        tl.store(own + split * STEP + PADDED, top, live)
        tl.store(own + split * STEP + PADDED + 1, total, live)
        tl.debug_barrier()
        arrivals += place * KV_HEADS + kv_head
        if tl.atomic_add(arrivals, 1) == num_splits - 1:
            tl.store(arrivals, 0)
            tl.store(dst, _join(own, num_splits, live, STEP, QUERIES, PADDED, SIZE), inside)


@triton.jit
def _join(
    partials, num_splits, live,
    STEP: tl.constexpr, QUERIES: tl.constexpr, PADDED: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, PADDED)[None, :]
    inside = live[:, None] & (column < SIZE)
    top = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.full((QUERIES,), 0, tl.float32)
    out = tl.full((QUERIES, PADDED), 0, tl.float32)
    for split in range(num_splits):
        # Bypass the L1 cache, which does not see what other programs wrote.
        own = partials + split * STEP
        own_out = tl.load(own[:, None] + column, inside, 0.0, cache_modifier=".cg")
        own_top = tl.load(own + PADDED, live, 0.0, cache_modifier=".cg")
        own_total = tl.load(own + PADDED + 1, live, 1.0, cache_modifier=".cg")
        new_top = tl.maximum(top, own_top)
        fade, weight = tl.exp2(top - new_top), tl.exp2(own_top - new_top)
        out = out * fade[:, None] + own_out * weight[:, None]
        top, total = new_top, total * fade + own_total * weight
    return out / total[:, None]
