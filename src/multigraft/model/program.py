"""Turn a spec into the straight list of ops that computes it, and answer questions about that."""

import math
from collections.abc import Sequence

from multigraft.errors import ModelError
from multigraft.model.builder import Builder, Output
from multigraft.model.operands import Buffer, Projection, Weight
from multigraft.model.ops import (
    Angles,
    Attend,
    Embed,
    Experts,
    Linear,
    Op,
    Program,
    Select,
    TowerOp,
)
from multigraft.model.spec import Spec

_MAX_AXIS = 2**22  # of any weight


def build_program(spec: Spec) -> Program:
    names, b = spec.names, Builder(spec.hidden_size, spec.norms, spec.transposed)

    def table(module: str, length: int) -> Weight:
        return Weight(f"{module}.weight", (length, spec.hidden_size))

    out = Output(b.residual, accumulate=True, scale=spec.residual_scale)
    body = [op for block in spec.before_layers for op in block.ops(b, out)]
    for b.layer, layer in enumerate(spec.layers):
        body += (op for block in layer for op in block.ops(b, out))
    tokens = table(names.embed, spec.vocab_size)
    positions = table(names.positions, spec.max_positions) if names.positions else None
    is_shared = spec.tied_head and not spec.has_head_copy
    head = Projection(names.head, tokens if is_shared else table(names.head, spec.vocab_size))
    logits = Buffer("logits", spec.vocab_size)
    ops = [
        Embed(b.residual, tokens, positions, spec.embedding_scale, spec.vision is not None),
        *(Angles(buffer, rotary) for rotary, buffer in b.rotaries.items()),
        *body,
        b.norm(names.final_norm, b.residual, b.normed),
        Linear(b.normed, logits, (head,), scale=spec.logit_scale, soft_cap=spec.logit_cap),
    ]
    # Once the cache is complete, rows that need no logits have nothing more to give.
    stores = [index for index, op in enumerate(ops) if op.kv_values or op.state_values]
    return with_select(ops, 1 + max(stores, default=len(ops) - 3))


def check_sizes(program: Sequence[Op | TowerOp], source: object) -> None:
    """`source` names what gave the sizes."""
    if unfit := [w for w in weights(program) if not 0 < min(w.shape) <= max(w.shape) <= _MAX_AXIS]:
        first = min(unfit, key=lambda weight: weight.name)
        raise ModelError(
            f"{source} gives {first.name} the shape {first.shape}; "
            f"expected sizes from 1 to {_MAX_AXIS}"
        )


def with_select(ops: Sequence[Op], index: int) -> Program:
    """Put a `Select` before `ops[index]`."""
    return *ops[:index], Select(live_buffers(ops[index:])), *ops[index:]


def live_buffers(ops: Sequence[Op | TowerOp]) -> tuple[Buffer, ...]:
    """The buffers whose values, as they are before these ops, one of them reads."""
    live: dict[Buffer | None, None] = {}
    for op in reversed(ops):
        live.pop(op.replaces, None)
        live |= dict.fromkeys(op.reads)
    return tuple(filter(None, live))


def projections(program: Sequence[Op | TowerOp]) -> dict[str, Projection]:
    """The linear modules, by name."""
    return {part.module: part for op in program for part in op.projections}


def weights(program: Sequence[Op | TowerOp]) -> set[Weight]:
    return {weight for op in program for weight in op.weights}


def break_even_context(program: Program) -> float:
    """The context at which a prompt token's attention takes as much arithmetic as all else."""
    fixed, attention = token_products(program)
    return fixed / attention


def token_products(program: Program) -> tuple[int, int]:
    """A prompt token's multiplications: those at any position, and those for each token seen."""
    fixed = attention = 0
    for op in program:
        if isinstance(op, Select):
            break
        fixed += 2 * op.state_values
        if isinstance(op, Linear):
            fixed += op.src.width * op.dst.width
        elif isinstance(op, Experts):
            fixed += op.routing.top_k * sum(math.prod(p.weight.shape) for p in op.experts[0])
        elif isinstance(op, Attend):
            attention += 2 * op.dst.width
    return max(fixed, 1), max(attention, 1)
