"""A prompt's attention through PyTorch's SDPA, on GPUs where Triton uses no tensor cores.

Only the memory-efficient back end runs on those. It wants dense keys and values, with a head for
each query head, and its own causal mask cannot start at an offset.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from multigraft.model.ops import Attend

LEAST_TOKENS = 64  # Fewer do not pay for gathering the context, or for a step without a graph.
_QUERIES = 512  # at a time, which bounds the mask and skips most of the keys that it would hide


class Prompt(NamedTuple):
    """One sequence's rows. These decide shapes, so no graph can replay them."""

    first_row: int
    num_tokens: int
    start: int  # the position of the first
    offset: int  # of its block table, among all the blocks
    reach: int  # the end of the image whose rows these are, or 0 if they are causal


def supports(op: Attend) -> bool:
    return not (op.soft_cap or op.slopes or op.sinks)


def attend(
    op: Attend, qkv: Tensor, dst: Tensor, cache: Tensor, blocks: Tensor, prompt: Prompt
) -> None:
    """As `attention.attend`, for an op that this module `supports`."""
    end, block_size = prompt.start + prompt.num_tokens, cache.shape[2]
    window, group = op.window or end, op.num_heads // op.num_kv_heads
    skipped = max(prompt.start + 1 - window, 0) // block_size
    last = (max(end, prompt.reach) - 1) // block_size
    table = blocks[prompt.offset + skipped : prompt.offset + last + 1]
    context = cache.transpose(0, 1).index_select(1, table).flatten(1, 2)
    # A group's heads stand as the batch. If it were the heads that had a stride of 0, the back end
    # would take a last tile of one query for a decode, and read the wrong row of the mask.
    context = context.expand(group, -1, -1, -1)
    heads, base = (op.num_kv_heads, group, op.head_size), skipped * block_size
    for first in range(prompt.start, end, _QUERIES):
        # Slots outside these bounds may hold a stale NaN, which a mask would not hide.
        stop = min(first + _QUERIES, end)
        low, high = max(first + 1 - window, 0), max(stop, prompt.reach)
        keys, values = context[:, :, low - base : high - base].chunk(2, 1)
        row = prompt.first_row + first - prompt.start
        rows = slice(row, row + stop - first)
        queries = qkv[rows, : dst.shape[1]].to(cache.dtype).unflatten(1, heads).transpose(0, 2)
        seen = torch.ones((stop - first, high - low), dtype=torch.bool, device=qkv.device)
        seen.triu_(first - low + 1 - window)
        if not prompt.reach:
            seen.tril_(first - low)
        out = functional.scaled_dot_product_attention(queries, keys, values, seen, scale=op.scale)
        dst[rows].unflatten(1, heads).copy_(out.transpose(0, 2))
