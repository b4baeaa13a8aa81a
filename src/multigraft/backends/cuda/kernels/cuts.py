"""Where top_k and top_p cut a row of logits. Nothing is sorted: a cut is found by bisection.

Bisection takes 10 to 20 passes. So a row of many tiles is first narrowed to the few logits around
its cut, and those are copied to a short list.
"""

import triton
import triton.language as tl

_WAYS = tl.constexpr(8)  # cuts that one pass tries
_MOST_ROUNDS = tl.constexpr(3)  # of narrowing, which cannot part logits that are equal
_SHORT = tl.constexpr(16)  # a list is short if the row is this many times as long
_DEPTH = tl.constexpr(4)  # logits of a tile that share a column of the list
_NEGLIGIBLE = tl.constexpr(32.0)  # all the logits this far below the top weigh less than a rounding


@triton.jit
def weigh(x, live, cut, top, width, WEIGHED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The weight or number of logits from `cut` up, the least of them, and the largest other."""
    total = tl.full((ROWS, BLOCK), 0, tl.float32)
    above = tl.full((ROWS, BLOCK), float("inf"), tl.float32)
    below = tl.full((ROWS, BLOCK), -float("inf"), tl.float32)
    for start in range(0, width, BLOCK):
        token = start + tl.arange(0, BLOCK)[None, :]
        value = tl.load(x + token, live[:, None] & (token < width), -float("inf"))
        kept = value >= cut[:, None]
        total += tl.where(kept, tl.exp(value - top[:, None]) if WEIGHED else 1.0, 0.0)
        above = tl.where(kept, tl.minimum(above, value), above)
        below = tl.where(kept, below, tl.maximum(below, value))
    return tl.sum(total, 1), tl.min(above, 1), tl.max(below, 1)


@triton.jit
def highest_cut(
    x, spare, live, low, top, goal, width,
    WEIGHED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The highest cut from `low` up that keeps `goal`, and how much it keeps.

    `goal` is a number of logits or, if `WEIGHED`, a share of their weight. Rows of one tile have no
    `spare`. A longer row comes alone, and `spare` has room for it in whole tiles.
    """
    wanted = live & (goal < 1 if WEIGHED else goal > 0)
    high, settled = top, tl.full((ROWS,), 0, tl.float32)
    if spare is not None:
        if WEIGHED:
            low = tl.maximum(low, top - _NEGLIGIBLE)
        low, high, goal = _narrow(x, low, top, goal, width, WEIGHED, BLOCK)
        settled, width = _shortlist(x, spare, low, high, top, width, WEIGHED, BLOCK)
        x = spare
    elif WEIGHED:
        goal *= weigh(x, live, low, top, width, WEIGHED, ROWS, BLOCK)[0]
    wanted &= low < high
    while tl.max(wanted.to(tl.int32)) > 0:  # Each pass moves a bound onto a logit.
        middle = low / 2 + high / 2
        middle = tl.where((middle > low) & (middle < high), middle, high)
        total, above, below = weigh(x, wanted, middle, top, width, WEIGHED, ROWS, BLOCK)
        enough = settled + total >= goal
        low = tl.where(wanted & enough, tl.minimum(above, high), low)
        high = tl.where(enough, high, below)
        wanted &= low < high
    if WEIGHED:
        goal = settled + weigh(x, live, low, top, width, WEIGHED, ROWS, BLOCK)[0]
    return low, goal


@triton.jit
def _offsets(BLOCK: tl.constexpr):
    """(_DEPTH, columns). A column lies within one thread, so that its sums need no barrier."""
    COLUMNS: tl.constexpr = BLOCK // _DEPTH
    return tl.arange(0, _DEPTH)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _narrow(x, low, top, goal, width, WEIGHED: tl.constexpr, BLOCK: tl.constexpr):
    """Bounds on the cut that have few logits between them, and the goal as an amount."""
    high, rounds = top, 0
    while rounds < _MOST_ROUNDS:
        way = tl.arange(0, _WAYS) / _WAYS
        cuts = tl.minimum(tl.maximum(low * (1 - way) + high * way, low), high)
        sums = tl.full((_WAYS, BLOCK // _DEPTH), 0, tl.float32)
        for start in range(0, width, BLOCK):
            token = start + _offsets(BLOCK)[None]
            value = tl.load(x[:, :, None] + token, token < width, -float("inf"))
            weight = tl.exp(value - top) if WEIGHED else 1.0
            sums += tl.sum(tl.where(value >= cuts[:, None, None], weight, 0.0), 1)
        totals = tl.sum(sums, 1)
        if WEIGHED:
            goal *= tl.where(rounds == 0, tl.max(totals), 1.0)
        enough = totals >= goal
        low = tl.maximum(low, tl.max(tl.where(enough, cuts, -float("inf"))))
        high = tl.minimum(high, tl.min(tl.where(enough, float("inf"), cuts)))
        between = tl.min(tl.where(enough, totals, width)) - tl.max(tl.where(enough, 0.0, totals))
        most = between / (tl.exp(low - top) if WEIGHED else tl.full((1,), 1, tl.float32))
        rounds += tl.where(tl.max(most) * _SHORT > width, 1, _MOST_ROUNDS)
    return low, high, goal


@triton.jit
def _shortlist(x, spare, low, high, top, width, WEIGHED: tl.constexpr, BLOCK: tl.constexpr):
    """Copy the logits within the bounds to `spare`, each to the next row of its own column.

    Returns the weight or number of those above the bounds, and the length of the list.
    """
    COLUMNS: tl.constexpr = BLOCK // _DEPTH
    spare += tl.arange(0, COLUMNS)[None, :]
    count = tl.full((1, COLUMNS), 0, tl.int32)
    settled = tl.full((1, COLUMNS), 0, tl.float32)
    for start in range(0, width, BLOCK):
        # Loaded one at a time, the logits have the layout of the scattered store.
        token = tl.max_contiguous(start + _offsets(BLOCK), (1, 1))
        value = tl.load(x + token, token < width, -float("inf"))
        above = tl.where(value > high, tl.exp(value - top) if WEIGHED else 1.0, 0.0)
        settled += tl.sum(above, 0)[None, :]
        within = ((value >= low) & (value <= high)).to(tl.int32)
        tl.store(spare + (count + tl.cumsum(within, 0) - 1) * COLUMNS, value, within > 0)
        count += tl.sum(within, 0)[None, :]
    num_rows = tl.max(count)
    for index in range(num_rows):
        tl.store(spare + index * COLUMNS, -float("inf"), index >= count)
    tl.debug_barrier()
    return tl.sum(settled, 1), num_rows * COLUMNS
