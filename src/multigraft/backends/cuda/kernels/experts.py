"""Routing and grouped GEMMs for a mixture of experts. The host never learns the routes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from multigraft.backends.cuda.kernels import card
from multigraft.model.ops import Routing


class Routes(NamedTuple):
    """A pair is one pick of one row, numbered row * top_k + pick."""

    shares: Tensor  # (rows, top_k)
    picks: Tensor  # (rows, experts): which of the row's picks the expert is, or -1
    counts: Tensor  # (experts,)
    pairs: Tensor  # (experts, rows): each expert's first `count`, in any order


def route(
    routing: Routing, logits: Tensor, choice_bias: Tensor | None, scales: Tensor | None
) -> Routes:
    rows, experts = logits.shape
    routes = Routes(
        logits.new_empty((rows, routing.top_k), dtype=torch.float32),
        logits.new_empty((rows, experts), dtype=torch.int32),
        logits.new_zeros(experts, dtype=torch.int32),
        logits.new_empty((experts, rows), dtype=torch.int32),
    )
    block = triton.next_power_of_2(experts)
    tile = max(512 // block, 1)
    _route[(triton.cdiv(rows, tile),)](
        logits, choice_bias, scales, *routes, rows, experts, routing.top_k, routing.sigmoid,
        routing.num_groups, routing.top_groups, routing.normalize, routing.eps, routing.scale,
        tile, block,
    )  # fmt: skip
    return routes


@triton.jit
def _ranks(x, keys, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Number the best `COUNT` keys of each row, the lower among equals first. Others get -1."""
    rank = tl.full(x.shape, -1, tl.int32)
    for index in range(COUNT):
        best = tl.max(tl.where(rank < 0, x, -float("inf")), 1)[:, None]
        first = tl.min(tl.where((rank < 0) & (x == best), keys, BLOCK), 1)[:, None]
        rank = tl.where(keys == first, index, rank)
    return rank


@triton.jit(do_not_specialize=["num_rows"])
def _route(
    logits, choice_bias, scales, shares, picks, counts, pairs, num_rows, EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    NORMALIZE: tl.constexpr, EPS: tl.constexpr, SCALE: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    live = (row < num_rows) & (expert < EXPERTS)
    x = tl.load(logits + row * EXPERTS + expert, live, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    # Where only their order matters, logits stand in for scores, which may round to equals.
    if choice_bias is not None:
        x = scores + tl.load(choice_bias + expert, expert < EXPERTS, 0.0)
    elif TOP_GROUPS < GROUPS:
        x = scores
    x = tl.where(live & (x == x), x, -float("inf"))  # a row of NaN must still pick real experts
    if TOP_GROUPS < GROUPS:
        group, merits = expert // (EXPERTS // GROUPS), x
        if EXPERTS > GROUPS:
            for index in range(GROUPS):
                own = tl.where(group == index, x, -float("inf"))
                best_two = tl.sum(tl.where(_ranks(own, expert, 2, BLOCK) >= 0, own, 0.0), 1)
                merits = tl.where(group == index, best_two[:, None], merits)
        x = tl.where(_ranks(merits, group, TOP_GROUPS, BLOCK) >= 0, x, -float("inf"))
    pick = _ranks(x, expert, TOP_K, BLOCK)
    # As a product, this carries the NaN of an expert that was not picked too.
    total = tl.sum(scores * (pick >= 0), 1)[:, None]
    weights = scores * SCALE / (total + EPS if NORMALIZE else 1 + 0 * total)
    if scales is not None:
        weights *= tl.load(scales + expert, expert < EXPERTS, 0.0)
    tl.store(picks + row * EXPERTS + expert, pick, live)
    live &= pick >= 0
    tl.store(shares + row * TOP_K + pick, weights, live)
    place = tl.atomic_add(counts + expert + 0 * row, 1, live, sem="relaxed")
    tl.store(pairs + expert * num_rows + place, row * TOP_K + pick, live)


def grouped_gemm(x: Tensor, weights: Tensor, biases: Tensor | None, routes: Routes) -> Tensor:
    """Return a row for each pair. `x` has a row for each pair, or for each row of the step."""
    experts, outputs, inputs = weights.shape
    num_rows, top_k = routes.shares.shape
    y = x.new_empty((num_rows * top_k, outputs))
    rows, columns, depth = (16, 64, 256) if len(y) <= 16 * experts else (64, 128, 128)
    warps = 4
    if card.is_before_ampere(x.device):
        columns, depth, warps = 64, 64 if rows == 16 else 32, 8
    tiles = min(len(y), len(y) // rows + experts)
    _grouped_gemm[tiles, triton.cdiv(outputs, columns)](
        x, weights, biases, y, routes.counts, routes.pairs, num_rows, experts, outputs, inputs,
        len(y) // len(x), triton.next_power_of_2(experts), rows, columns,
        max(depth // x.itemsize, 16), num_warps=warps,
    )  # fmt: skip
    return y


@triton.jit
def expert_tile(counts, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """This program's expert, and which of that expert's tiles of rows it takes."""
    each = tl.arange(0, BLOCK)
    num_tiles = (tl.load(counts + each, each < EXPERTS, 0) + ROWS - 1) // ROWS
    earlier = tl.cumsum(num_tiles, 0) <= tl.program_id(0)
    return tl.sum(earlier.to(tl.int32)), tl.program_id(0) - tl.sum(tl.where(earlier, num_tiles, 0))


@triton.jit(do_not_specialize=["num_rows"])
def _grouped_gemm(
    x, weights, biases, y, counts, pairs, num_rows, EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, PAIRS_A_ROW: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    expert, tile = expert_tile(counts, EXPERTS, BLOCK, ROWS)
    if expert >= EXPERTS:
        return
    place = tile * ROWS + tl.arange(0, ROWS)
    live = (place < tl.load(counts + expert))[:, None]
    pair = tl.load(pairs + expert * num_rows + place[:, None], live, 0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x += pair // PAIRS_A_ROW * INPUTS
    weights += (expert.to(tl.int64) * OUTPUTS + column) * INPUTS
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        inputs = tl.load(x + k[None, :], live & (k < INPUTS)[None, :], 0.0)
        matrix = tl.load(weights + k[:, None], (column < OUTPUTS) & (k < INPUTS)[:, None], 0.0)
        total = tl.dot(inputs, matrix, total, input_precision="ieee")
    if biases is not None:
        total += tl.load(biases + expert * OUTPUTS + column, column < OUTPUTS, 0.0)
    tl.store(y + pair * OUTPUTS + column, total, live & (column < OUTPUTS))
