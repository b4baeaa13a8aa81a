"""Kernels that treat each row alone: norms, activations, and RoPE with the KV cache write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from multigraft.model.ops import Attend, ClampedSwiglu, Norm, NormHeads, Rope

_TILE_VALUES = 4096  # narrow rows share a program, up to this many values


def norm(
    op: Norm | NormHeads,
    src: Tensor,
    dst: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    addend: Tensor | None = None,
) -> None:
    """Normalize each group or head of `src`. `addend` is first added to `src` in place."""
    width = src.shape[1] // (op.num_groups if isinstance(op, Norm) else op.num_heads)
    block, heads = triton.next_power_of_2(width), src.shape[1] // width
    count, items = len(src) * heads, min(max(_TILE_VALUES // block, 1), 32)
    _norm[(triton.cdiv(count, items),)](
        src, addend, dst, weight, bias, count, src.stride(0), dst.stride(0), op.eps,
        width, heads, len(weight) > width, op.centred, items, block, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _norm(
    src, addend, dst, weight, bias, count, src_stride, dst_stride, eps,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, WIDE_WEIGHT: tl.constexpr, CENTRED: tl.constexpr,
    ITEMS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    item = (tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)[:, None]).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    row, within = item // HEADS, item % HEADS * WIDTH + column
    live = (item < count) & (column < WIDTH)
    own = within if WIDE_WEIGHT else column
    gain = tl.load(weight + own, column < WIDTH)
    x = tl.load(src + row * src_stride + within, live, 0.0).to(tl.float32)
    if addend is not None:
        x += tl.load(addend + item * WIDTH + column, live, 0.0).to(tl.float32)
        tl.store(src + row * src_stride + within, x, live)
    if CENTRED:
        x = tl.where(live, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + own, column < WIDTH)
    tl.store(dst + row * dst_stride + within, y, live)


def activate(function: str | ClampedSwiglu, src: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return gate(function, src[:, :width], src[:, width:] if src.shape[1] > width else None, dtype)


def gate(function: str | ClampedSwiglu, x: Tensor, up: Tensor | None, dtype: torch.dtype) -> Tensor:
    """f(x) * up. If `x` is narrower, each of its values covers a run of the columns of `up`."""
    width, stride = (x.shape[1], 0) if up is None else (up.shape[1], up.stride(0))
    name, alpha, limit = (function, 0.0, 0.0) if isinstance(function, str) else ("", *function)
    dst = x.new_empty((len(x), width), dtype=dtype)
    block = min(triton.next_power_of_2(width), 1024)
    rows = _TILE_VALUES // block if width <= block else 1
    _gate[triton.cdiv(len(x), rows), triton.cdiv(width, block)](
        x, up, dst, len(x), width, width // x.shape[1], x.stride(0), stride, name, alpha, limit,
        rows, block,
    )  # fmt: skip
    return dst


@triton.jit(do_not_specialize=["num_rows"])
def _gate(
    src, up, dst, num_rows, WIDTH: tl.constexpr, RUN: tl.constexpr, STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr, FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = (row < num_rows) & (column < WIDTH)
    x = tl.load(src + row * STRIDE + column // RUN, live, 0.0).to(tl.float32)
    if FUNCTION == "":  # `ClampedSwiglu`
        x = tl.where(x > LIMIT, LIMIT, x)
        y = x / (1 + tl.exp(-ALPHA * x))
    else:
        y = activation(x, FUNCTION)
    if up is not None:
        u = tl.load(up + row * UP_STRIDE + column, live, 0.0).to(tl.float32)
        if FUNCTION == "":
            u = 1 + tl.where(u > LIMIT, LIMIT, tl.where(u < -LIMIT, -LIMIT, u))
        y *= u
    tl.store(dst + row * WIDTH + column, y, live)


@triton.jit
def activation(x, FUNCTION: tl.constexpr):
    if FUNCTION == "silu":
        y = x / (1 + tl.exp(-x))
    elif FUNCTION == "gelu":
        y = x * (1 + tl.erf(x * 0.7071067811865476)) / 2
    elif FUNCTION == "gelu_tanh":
        y = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif FUNCTION == "relu":
        y = tl.where(x < 0, 0.0, x)  # a maximum would swallow NaN
    elif FUNCTION == "relu2":
        y = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION == "sigmoid":
        y = 1 / (1 + tl.exp(-x))
    else:
        tl.static_assert(FUNCTION == "identity")
        y = x
    return y


def rotate(op: Rope, qkv: Tensor, angles: Tensor) -> None:
    heads, size = op.num_heads * op.num_sections, op.head_size // op.num_sections
    _launch_rope(qkv, angles, None, None, heads, heads, heads, size, op.num_sections)


def rotate_and_store(
    op: Attend, qkv: Tensor, angles: Tensor | None, cache: Tensor, slots: Tensor
) -> None:
    """Rotate the queries in place, and cache the rotated keys and the values. Slot -1 is none."""
    turned = op.num_heads + op.num_kv_heads
    _launch_rope(
        qkv, angles, cache, slots, op.num_heads, turned, turned + op.num_kv_heads, op.head_size
    )


def _launch_rope(
    qkv: Tensor,
    angles: Tensor | None,
    cache: Tensor | None,
    slots: Tensor | None,
    queries: int,
    turned: int,
    heads: int,
    size: int,
    sections: int = 1,
) -> None:
    pairs = 0 if angles is None else angles.shape[1] // 2 // sections
    block_size = 0 if cache is None else cache.shape[2]
    pair_block, rest_block = (triton.next_power_of_2(n or 1) for n in (pairs, size - 2 * pairs))
    items = max(_TILE_VALUES // 2 // triton.next_power_of_2(size), 1)
    _rope[(triton.cdiv(len(qkv) * heads, items),)](
        qkv, angles, cache, slots, len(qkv), qkv.shape[1], queries, turned, heads, size,
        pairs, sections, block_size, items, pair_block, rest_block,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def _rope(
    qkv, angles, cache, slots, num_rows, STRIDE: tl.constexpr, QUERIES: tl.constexpr,
    TURNED: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    SECTIONS: tl.constexpr, BLOCK_SIZE: tl.constexpr, ITEMS: tl.constexpr, PAIR_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr,
):  # fmt: skip
    item = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)[:, None]
    row, head = (item // HEADS).to(tl.int64), item % HEADS
    live = row < num_rows
    src = qkv + row * STRIDE + head * SIZE
    if cache is not None:
        slot = tl.load(slots + row, live, -1).to(tl.int64)
        page = slot // BLOCK_SIZE * (HEADS - QUERIES) + head - QUERIES
        dst = cache + (page * BLOCK_SIZE + slot % BLOCK_SIZE) * SIZE
        cached = (slot >= 0) & (head >= QUERIES)
        if SIZE > 2 * PAIRS:
            rest = 2 * PAIRS + tl.arange(0, REST_BLOCK)[None, :]
            tl.store(dst + rest, tl.load(src + rest, live & (rest < SIZE)), cached & (rest < SIZE))
    if angles is not None:
        pair = tl.arange(0, PAIR_BLOCK)[None, :]
        live = live & (pair < PAIRS)
        x = tl.load(src + pair, live).to(tl.float32)
        y = tl.load(src + PAIRS + pair, live).to(tl.float32)
        own = angles + (row * 2 * SECTIONS + head % SECTIONS) * PAIRS + pair
        cos = tl.load(own, live & (head < TURNED), 1.0)
        sin = tl.load(own + SECTIONS * PAIRS, live & (head < TURNED), 0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
        tl.store(src + pair, x, live & (head < QUERIES))
        tl.store(src + PAIRS + pair, y, live & (head < QUERIES))
        if cache is not None:
            tl.store(dst + pair, x, live & cached)
            tl.store(dst + PAIRS + pair, y, live & cached)
