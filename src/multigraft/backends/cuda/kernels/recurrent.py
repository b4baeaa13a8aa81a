"""Kernels with recurrent state: the causal convolution, and the scan of DeltaNet and Mamba-2.

No step reads a state slot that it writes, so programs may run in any order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from multigraft.backends.cuda.kernels.rows import activation

# A sequence is: its first row, its first segment, and the end of its segments. Padding has none.
SEQUENCE_FIELDS = tl.constexpr(3)
# A segment is: the end of its rows, and the slot for the state after them, or -1.
SEGMENT_FIELDS = tl.constexpr(2)
_TILE_VALUES = 4096
_WARP_VALUES = 1024  # of state. A scan that one warp holds needs no barrier for each token.


class StateTables(NamedTuple):
    """A sequence's rows are cut into segments, after each of which its state may be written."""

    offsets: Tensor  # of each row from its sequence's first row; -1 for padding
    reads: Tensor  # the slot that each row's sequence starts from; -1 for zeros
    sequences: Tensor  # those that go token by token
    segments: Tensor
    prompts: Tensor  # the sequences that go chunk by chunk
    chunks: Tensor  # the slot for the state after each, or -1
    chunk_rows: Tensor  # each chunk's rows, filled up with -1


class Recurrence(NamedTuple):
    """For each token in turn: S *= decay, S += outer(k, rate * v), and the result is q S + skip v.

    The delta rule takes k S from v first. All the tensors are float32.
    """

    q: Tensor  # (rows, groups, key size), as is the next
    k: Tensor
    v: Tensor  # (rows, heads, value size)
    gates: Tensor  # (rows, 2, heads): the log of the decay, then the rate
    skip: Tensor | None
    is_delta: bool


def convolve(
    function: str,
    src: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    state: Tensor,
    tables: StateTables,
) -> Tensor:
    """`taps` is (taps, columns), and a slot of `state` is (taps - 1, columns)."""
    (count, width), stride = taps.shape, src.stride(0)
    dst = src.new_empty(src.shape, dtype=torch.float32)
    block = min(triton.next_power_of_2(width), 256)
    rows, blocks = _TILE_VALUES // block, triton.cdiv(width, block)
    _convolve[triton.cdiv(len(src), rows), blocks](
        src, state, tables.offsets, tables.reads, taps, bias, dst, len(src), stride, width, count,
        function, rows, block,
    )  # fmt: skip
    num_segments = len(tables.segments) // SEGMENT_FIELDS.value
    _keep_rows[triton.cdiv(num_segments, rows), blocks](
        src, state, tables.offsets, tables.reads, tables.segments, num_segments, stride, width,
        count, rows, block,
    )  # fmt: skip
    return dst


@triton.jit
def _earlier(
    src, state, row, offset, slot, column, back,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """The input `back` tokens before each row, from this step or from the state."""
    inside = column < WIDTH
    new = tl.load(src + (row - back) * STRIDE + column, inside & (offset >= back), 0.0)
    place = (slot.to(tl.int64) + 1) * (TAPS - 1) + offset - back
    old = tl.load(state + place * WIDTH + column, inside & (offset < back) & (slot >= 0), 0.0)
    return new.to(tl.float32) + old


@triton.jit(do_not_specialize=["num_rows"])
def _convolve(
    src, state, offsets, reads, taps, bias, dst, num_rows, STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, FUNCTION: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live, inside = row < num_rows, column < WIDTH
    offset, slot = tl.load(offsets + row, live, -1), tl.load(reads + row, live, -1)
    total = tl.full((ROWS, BLOCK), 0, tl.float32)
    for tap in tl.static_range(TAPS):
        x = _earlier(src, state, row, offset, slot, column, TAPS - 1 - tap, STRIDE, WIDTH, TAPS)
        total += x * tl.load(taps + tap * WIDTH + column, inside, 0.0)
    if bias is not None:
        total += tl.load(bias + column, inside, 0.0)
    tl.store(dst + row * WIDTH + column, activation(total, FUNCTION), live & inside)


@triton.jit(do_not_specialize=["num_segments"])
def _keep_rows(
    src, state, offsets, reads, segments, num_segments, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    segments += index * SEGMENT_FIELDS
    target = tl.load(segments + 1, index < num_segments, -1).to(tl.int64)
    live = target >= 0
    row = tl.load(segments, live, 1).to(tl.int64) - 1
    offset, slot = tl.load(offsets + row, live, -1), tl.load(reads + row, live, -1)
    for kept in tl.static_range(TAPS - 1):
        x = _earlier(src, state, row, offset, slot, column, TAPS - 2 - kept, STRIDE, WIDTH, TAPS)
        tl.store(state + (target * (TAPS - 1) + kept) * WIDTH + column, x, live & (column < WIDTH))


def gates(
    dt: Tensor, dt_bias: Tensor, limit: tuple[float, float], a: Tensor, b: Tensor | None
) -> Tensor:
    """The step is softplus(dt + dt_bias), within `limit`. The log of the decay is a * step.

    The rate is sigmoid(b), or without `b` the step.
    """
    num_rows, heads = dt.shape
    dst = dt.new_empty((num_rows, 2, heads), dtype=torch.float32)
    _gates[(triton.cdiv(dt.numel(), _WARP_VALUES),)](
        dt, dt_bias, a, b, dst, num_rows, *map(float, limit), dt.stride(0),
        0 if b is None else b.stride(0), heads, _WARP_VALUES,
    )  # fmt: skip
    return dst


@triton.jit(do_not_specialize=["num_rows"])
def _gates(
    dt, dt_bias, a, b, dst, num_rows, low, high, DT_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, head = (index // HEADS).to(tl.int64), index % HEADS
    live = row < num_rows
    x = tl.load(dt + row * DT_STRIDE + head, live, 0.0).to(tl.float32) + tl.load(dt_bias + head)
    # This is log1p, which Triton lacks. The last term puts back what the sum with 1 rounds off.
    small = tl.exp(-tl.abs(x))
    total = 1 + small
    step = tl.maximum(x, 0.0) + (tl.log(total) + (small - (total - 1)) / total)
    step = tl.where(step < low, low, tl.where(step > high, high, step))
    dst += row * (2 * HEADS) + head
    tl.store(dst, tl.load(a + head) * step, live)
    if b is not None:
        step = tl.sigmoid(tl.load(b + row * B_STRIDE + head, live, 0.0).to(tl.float32))
    tl.store(dst + HEADS, step, live)


def scan(inputs: Recurrence, dst: Tensor, state: Tensor, tables: StateTables) -> None:
    """A program keeps some columns of S in registers while it walks along one sequence."""
    q, k, v, gates, skip, is_delta = inputs
    (_, heads, size), (_, groups, key_size) = v.shape, k.shape
    keys, whole = triton.next_power_of_2(key_size), triton.next_power_of_2(size)
    columns = min(whole, max(_WARP_VALUES // keys, 1))
    own = min(triton.next_power_of_2(heads), max(_TILE_VALUES // (keys * whole), 1))
    num_sequences = len(tables.sequences) // SEQUENCE_FIELDS.value
    # Columns vary fastest, so that programs that run together use whole cache lines of the state.
    _scan[triton.cdiv(size, columns), triton.cdiv(heads, own), num_sequences](
        q, k, v, gates, skip, dst, state, tables.reads, tables.sequences, tables.segments,
        q.stride(0), k.stride(0), v.stride(0), heads, groups, key_size, size, is_delta, own, keys,
        columns, num_warps=triton.cdiv(own * keys * columns, _WARP_VALUES),
    )  # fmt: skip


@triton.jit
def _scan(
    q, k, v, gates, skip, dst, state, reads, sequences, segments, Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    KEY_SIZE: tl.constexpr, SIZE: tl.constexpr, DELTA: tl.constexpr, OWN: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    SLOT: tl.constexpr = HEADS * KEY_SIZE * SIZE
    sequence = sequences + tl.program_id(2) * SEQUENCE_FIELDS
    start, first, last = tl.load(sequence), tl.load(sequence + 1), tl.load(sequence + 2)
    if first == last:
        return

    head = tl.program_id(1) * OWN + tl.arange(0, OWN)[:, None, None]
    key = tl.arange(0, KEYS)[None, :, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    is_head = head < HEADS
    is_key, is_value = is_head & (key < KEY_SIZE), is_head & (column < SIZE)
    keys, values = head // (HEADS // GROUPS) * KEY_SIZE + key, head * SIZE + column
    q, k, v, dst, gates = q + keys, k + keys, v + values, dst + values, gates + head
    state += (head * KEY_SIZE + key) * SIZE + column

    slot = tl.load(reads + start).to(tl.int64)
    s = tl.load(state + slot * SLOT, is_key & is_value & (slot >= 0), 0.0)
    row = start.to(tl.int64)
    for index in range(first, last):
        end = tl.load(segments + index * SEGMENT_FIELDS)
        for _ in range(start, end):
            own_k = tl.load(k + row * K_STRIDE, is_key, 0.0)
            x = tl.load(v + row * V_STRIDE, is_value, 0.0)
            s *= tl.exp(tl.load(gates + row * (2 * HEADS), is_head, 0.0))
            update = x
            if DELTA:
                update -= tl.sum(own_k * s, 1, keep_dims=True)
            s += own_k * (update * tl.load(gates + row * (2 * HEADS) + HEADS, is_head, 0.0))
            y = tl.sum(tl.load(q + row * Q_STRIDE, is_key, 0.0) * s, 1, keep_dims=True)
            if skip is not None:
                y += x * tl.load(skip + head, is_head, 0.0)
            tl.store(dst + row * (HEADS * SIZE), y, is_value)
            row += 1
        start = end
        target = tl.load(segments + index * SEGMENT_FIELDS + 1).to(tl.int64)
        tl.store(state + target * SLOT, s, is_key & is_value & (target >= 0))
