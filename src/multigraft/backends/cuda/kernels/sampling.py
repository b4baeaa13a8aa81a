"""Sampling with every parameter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from multigraft.backends.cuda.kernels import card
from multigraft.backends.cuda.kernels.cuts import highest_cut, weigh

# A sample spec is: row of the logits, vocabulary size, offset of its mask (-1 for none), top_k, and
# as floats temperature, log(min_p), top_p and the uniform.
SPEC_FIELDS = tl.constexpr(8)
# An edit is: spec, vocabulary size, the offset and length of its biases, of its history and of its
# banned tokens, the prompt's length, and as floats the repetition, frequency and presence
# penalties. A bias is a token and a float.
EDIT_FIELDS = tl.constexpr(12)
NOT_FINITE = tl.constexpr(-2)  # in place of a token, beside NO_TOKEN's -1
_LARGEST = tl.constexpr(3.4028234663852886e38)
_TILE_VALUES = 8192


def edit(x: Tensor, edits: Tensor, biases: Tensor, histories: Tensor, bans: Tensor) -> None:
    """Apply biases, penalties and bans to the logits to be sampled, in place."""
    count = len(edits) // EDIT_FIELDS.value
    counts = x.new_empty((count, x.shape[1]), dtype=torch.int32)
    _edit[(count,)](x, counts, edits, biases, histories, bans, x.shape[1], 1024)


@triton.jit
def _edit(x, counts, edits, biases, histories, bans, width, BLOCK: tl.constexpr):
    own = edits + tl.program_id(0) * EDIT_FIELDS
    floats = own.to(tl.pointer_type(tl.float32))
    x += tl.load(own).to(tl.int64) * width
    counts += tl.program_id(0).to(tl.int64) * width
    size, lane = tl.load(own + 1), tl.arange(0, BLOCK)
    biases, num_biases = biases + tl.load(own + 2), tl.load(own + 3)
    for start in range(0, num_biases, BLOCK):
        token = tl.load(biases + 2 * (start + lane), start + lane < num_biases, size)
        bias = tl.load(biases + 2 * (start + lane) + 1, token < size, 0)
        logit = tl.load(x + token, token < size) + bias.to(tl.float32, bitcast=True)
        tl.store(x + token, logit, token < size)

    history, num_seen, num_prompt = histories + tl.load(own + 4), tl.load(own + 5), tl.load(own + 8)
    # Only the counts of tokens in the history are set: to 1, and 1 more for each in the output.
    for start in range(0, num_seen, BLOCK):
        token = tl.load(history + start + lane, start + lane < num_seen, size)
        tl.store(counts + token, 1, token < size)
    tl.debug_barrier()
    for start in range(num_prompt, num_seen, BLOCK):
        token = tl.load(history + start + lane, start + lane < num_seen, size)
        tl.atomic_add(counts + token, 1, token < size)
    tl.debug_barrier()
    for start in range(0, num_seen, BLOCK):
        token = tl.load(history + start + lane, start + lane < num_seen, size)
        times = tl.atomic_xchg(counts + token, 0 * token, token < size) - 1
        first = (token < size) & (times >= 0)
        logit, repetition = tl.load(x + token, first, 0.0), tl.load(floats + 9)
        logit = tl.where(logit > 0, logit / repetition, logit * repetition)
        logit -= tl.load(floats + 10) * times + tl.where(times > 0, tl.load(floats + 11), 0.0)
        tl.store(x + token, tl.minimum(tl.maximum(logit, -_LARGEST), _LARGEST), first)
    tl.debug_barrier()

    bans, num_banned = bans + tl.load(own + 6), tl.load(own + 7)
    for start in range(0, num_banned, BLOCK):
        token = tl.load(bans + start + lane, start + lane < num_banned, size)
        tl.store(x + token, -float("inf"), token < size)


def sample(logits: Tensor, x: Tensor, specs: Tensor, masks: Tensor) -> Tensor:
    """Sample a token for each spec. `x` holds the edited logits, and then the processed ones."""
    count, width = x.shape
    tokens = x.new_empty(count, dtype=torch.int32)
    # On a V100, a thread's 16 values spill from the 128 registers that 16 warps leave it.
    warps, registers = (8, 255) if card.is_before_ampere(x.device) else (16, 128)
    tile = _TILE_VALUES * warps // 16
    block = min(triton.next_power_of_2(width), tile)
    rows = min(tile // block, 32)
    spare = x.new_empty((count, triton.cdiv(width, block), block)) if width > block else None
    _sample[(triton.cdiv(count, rows),)](
        logits, x, spare, specs, masks, tokens, count, width, rows, block, num_warps=warps,
        maxnreg=registers,
    )  # fmt: skip
    return tokens


@triton.jit(do_not_specialize=["count"])
def _sample(
    logits, x, spare, specs, masks, tokens, count, width, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    spec = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live, own = spec < count, specs + spec * SPEC_FIELDS
    floats = own.to(tl.pointer_type(tl.float32))
    logits += tl.load(own, live, 0).to(tl.int64)[:, None] * width
    x += spec.to(tl.int64)[:, None] * width
    if spare is not None:
        spare += spec.to(tl.int64)[:, None] * ((width + BLOCK - 1) // BLOCK * BLOCK)
    size, mask = tl.load(own + 1, live, 0), tl.load(own + 2, live, -1)
    temperature = tl.load(floats + 4, live, 0.0)
    finite, top, token, least = _restrict(
        logits, x, masks, mask, size, temperature, live, width, ROWS, BLOCK
    )
    random = finite & (temperature > 0) & (top > -float("inf"))
    if tl.max(random.to(tl.int32)) > 0:
        tl.debug_barrier()
        top_k, top_p = tl.load(own + 3, random, 0), tl.load(floats + 6, random, 1.0)
        cut = tl.maximum(least, top + tl.load(floats + 5, random, 0.0))
        if tl.max(top_k) > 0:
            goal = top_k.to(tl.float32)
            cut, _ = highest_cut(x, spare, random, cut, top, goal, width, False, ROWS, BLOCK)
        if tl.min(top_p) < 1:
            cut, total = highest_cut(x, spare, random, cut, top, top_p, width, True, ROWS, BLOCK)
        else:
            total = weigh(x, random, cut, top, width, True, ROWS, BLOCK)[0]
        goal = tl.load(floats + 7, random, 0.0) * total
        token = tl.where(random, _pass_goal(x, random, cut, top, goal, width, ROWS, BLOCK), token)
    token = tl.where(finite, tl.where(top > -float("inf"), token, -1), NOT_FINITE)
    tl.store(tokens + spec, token, live)


@triton.jit
def _restrict(
    logits, x, masks, mask, size, temperature, live, width, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Apply mask and temperature. Returns: all finite, the max, its token, the least logit kept."""
    divisor = tl.where(temperature > 0, temperature, 1.0)[:, None]
    top = tl.full((ROWS, BLOCK), -float("inf"), tl.float32)
    best = tl.full((ROWS, BLOCK), 0, tl.int32)
    least = tl.full((ROWS, BLOCK), _LARGEST, tl.float32)
    masked = tl.max(mask) >= 0
    for start in range(0, width, BLOCK):
        token = start + tl.arange(0, BLOCK)[None, :]
        inside, kept = live[:, None] & (token < width), token < size[:, None]
        raw = tl.load(logits + token, inside, 0.0)
        # A fault is noted in `least`, since a tile of its own would spill.
        least = tl.where((tl.abs(raw) <= _LARGEST) | ~kept, least, -float("inf"))
        value = tl.load(x + token, inside, 0.0)
        if masked:
            bits = tl.load(masks + mask[:, None] + token // 32, kept & (mask >= 0)[:, None], -1)
            kept &= (bits >> (token % 32) & 1) != 0
        kept &= value > -float("inf")
        value = tl.minimum(tl.maximum(value / divisor, -_LARGEST), _LARGEST)
        least = tl.where(kept, tl.minimum(least, value), least)
        value = tl.where(kept, value, -float("inf"))
        tl.store(x + token, value, inside)
        best, top = tl.where(value > top, token, best), tl.maximum(top, value)
    largest = tl.max(top, 1)
    first = tl.min(tl.where(top == largest[:, None], best, width), 1)
    lowest = tl.min(least, 1)
    return lowest > -float("inf"), largest, first, lowest


@triton.jit
def _pass_goal(x, live, cut, top, goal, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Drop what is below the cut, and find the token at which the running weight passes `goal`."""
    total = tl.full((ROWS,), 0, tl.float32)
    before, chosen = total, tl.full((ROWS,), 0, tl.int32)  # the tile in which it does
    for start in range(0, width, BLOCK):
        token = start + tl.arange(0, BLOCK)[None, :]
        inside = live[:, None] & (token < width)
        value = tl.load(x + token, inside, -float("inf"))
        value = tl.where(value >= cut[:, None], value, -float("inf"))
        tl.store(x + token, value, inside)
        added = tl.sum(tl.exp(value - top[:, None]), 1)
        reached = (total <= goal) & (added > 0)
        before, chosen = tl.where(reached, total, before), tl.where(reached, start, chosen)
        total += added
    tl.debug_barrier()
    token = chosen[:, None] + tl.arange(0, BLOCK)[None, :]
    value = tl.load(x + token, live[:, None] & (token < width), -float("inf"))
    weight = tl.exp(value - top[:, None])
    last = tl.max(tl.where(weight > 0, token, 0), 1)  # if rounding leaves the goal unpassed
    passed = before[:, None] + tl.cumsum(weight.to(tl.float64), 1) > goal[:, None]
    return tl.minimum(last, tl.min(tl.where(passed & (weight > 0), token, width), 1))
