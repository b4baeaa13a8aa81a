"""The scan of DeltaNet and Mamba-2 for prompts, a chunk of tokens at a time.

PyTorch relates the tokens within each chunk, for all chunks at once. A kernel then carries the
state along each prompt. With S the state before a chunk, and d the decay from there to each token:

    U = solved (V - d K S), or for Mamba-2 rate V
    Y = d Q S + scores U + skip V
    S = d[-1] S + K' (U, decayed to the chunk's end)
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from multigraft.backends.cuda.kernels import card
from multigraft.backends.cuda.kernels.recurrent import SEQUENCE_FIELDS, Recurrence, StateTables

CHUNK = tl.constexpr(32)
_LEAST_DOT = tl.constexpr(16)


def scan(
    inputs: Recurrence, dst: Tensor, state: Tensor, tables: StateTables, dtype: torch.dtype
) -> None:
    """The kernel may use TF32 if the model's `dtype` has no more precision than that."""
    (_, heads, size), (_, groups, key_size) = inputs.v.shape, inputs.k.shape
    rows = tables.chunk_rows.view(-1, CHUNK.value)
    q, k = (_in_chunks(x, rows) for x in (inputs.q, inputs.k))
    log_decay, rate = _in_chunks(inputs.gates.flatten(1)[:, :, None], rows).chunk(2, 1)
    # Each span has a sum of its own. A difference of running sums would cancel, or be inf - inf.
    decays = log_decay.expand(-1, -1, -1, CHUNK.value).tril(-1).cumsum(2).exp_().tril_()
    edges = torch.stack([log_decay[..., 0].cumsum(2).exp_(), decays[:, :, -1], rate[..., 0]], 2)

    def decayed(x: Tensor) -> Tensor:
        products = (x @ k.mT)[:, :, None] * torch.unflatten(decays, 1, (groups, -1))
        return products.flatten(1, 2).contiguous()

    solved = None
    if inputs.is_delta:
        # Substitution is stable for keys that repeat, and a series of powers is not. It reads
        # nothing back to the host, unlike `solve` and `inv`, so a graph can capture it.
        solved = torch.linalg.solve_triangular(
            decayed(k).mul_(rate), rate[..., 0].diag_embed(), upper=False, unitriangular=True
        ).contiguous()
    has_tf32 = dtype != torch.float32 and not card.is_before_ampere(dst.device)
    keys, columns = max(triton.next_power_of_2(key_size), _LEAST_DOT.value), _LEAST_DOT.value
    _carry[triton.cdiv(size, columns), heads, len(tables.prompts) // SEQUENCE_FIELDS.value](
        q, k, inputs.v, inputs.skip, edges, decayed(q), solved, dst, state, tables.reads,
        tables.prompts, tables.chunks, rows, inputs.v.stride(0), heads, groups, key_size, size,
        keys, columns, "tf32" if has_tf32 else "ieee",
        num_warps=4 if has_tf32 and keys <= 128 else 8, num_stages=1,
    )  # fmt: skip


def _in_chunks(x: Tensor, rows: Tensor) -> Tensor:
    """From (rows, heads, size) to (chunks, heads, CHUNK, size). Padding is zeros."""
    chunks = x[rows].masked_fill_(rows[:, :, None, None] < 0, 0)
    return chunks.transpose(1, 2).contiguous()


@triton.jit
def _times_state(x, s, PRECISION: tl.constexpr):
    """Without tensor cores, a thread holds whole rows of a dot's operands, so they are cut up."""
    if PRECISION == "ieee":
        PARTS: tl.constexpr = s.shape[0] // _LEAST_DOT
        x = tl.permute(tl.reshape(x, (CHUNK, PARTS, _LEAST_DOT)), (1, 0, 2))
        s = tl.reshape(s, (PARTS, _LEAST_DOT, s.shape[1]))
        y = tl.sum(tl.dot(x, s, input_precision=PRECISION), 0)
    else:
        y = tl.dot(x, s, input_precision=PRECISION)
    return y


@triton.jit
def _carry(
    q, k, v, skip, edges, scores, solved, dst, state, reads, prompts, chunks, chunk_rows,
    V_STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr, KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    SLOT: tl.constexpr = HEADS * KEY_SIZE * SIZE
    prompt = prompts + tl.program_id(2) * SEQUENCE_FIELDS
    start, first, last = tl.load(prompt), tl.load(prompt + 1), tl.load(prompt + 2)
    if first == last:
        return

    head, token, key = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEYS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_key, is_state = key[None, :] < KEY_SIZE, (key[:, None] < KEY_SIZE) & (column < SIZE)
    state += (head * KEY_SIZE + key[:, None]) * SIZE + column
    slot = tl.load(reads + start).to(tl.int64)
    s = tl.load(state + slot * SLOT, is_state & (slot >= 0), 0.0)
    for chunk in range(first, last):
        index = tl.cast(chunk, tl.int64)
        own, group = index * HEADS + head, index * GROUPS + head // (HEADS // GROUPS)
        keys = group * (CHUNK * KEY_SIZE) + (token[:, None] * KEY_SIZE + key[None, :])
        pairs = own * (CHUNK * CHUNK) + (token[:, None] * CHUNK + token[None, :])
        edge = edges + own * (3 * CHUNK)
        row = tl.load(chunk_rows + index * CHUNK + token[:, None]).to(tl.int64)
        live = (row >= 0) & (column < SIZE)
        x = tl.load(v + row * V_STRIDE + head * SIZE + column, live, 0.0)
        from_start = tl.load(edge + token[:, None])
        if solved is not None:
            own_k = tl.load(k + keys, is_key, 0.0)
            u = x - from_start * _times_state(own_k, s, PRECISION)
            u = tl.dot(tl.load(solved + pairs), u, input_precision=PRECISION)
        else:
            u = x * tl.load(edge + 2 * CHUNK + token[:, None])
        y = from_start * _times_state(tl.load(q + keys, is_key, 0.0), s, PRECISION)
        y = tl.dot(tl.load(scores + pairs), u, y, input_precision=PRECISION)
        if skip is not None:
            y += x * tl.load(skip + head)
        tl.store(dst + (row * HEADS + head) * SIZE + column, y, live)
        if solved is None:  # Loaded late, it can take the queries' place in shared memory.
            own_k = tl.load(k + keys, is_key, 0.0)
        u *= tl.load(edge + CHUNK + token[:, None])
        s = tl.dot(tl.trans(own_k), u, s * tl.load(edge + CHUNK - 1), input_precision=PRECISION)
        target = tl.load(chunks + index).to(tl.int64)
        tl.store(state + target * SLOT, s, is_state & (target >= 0))
