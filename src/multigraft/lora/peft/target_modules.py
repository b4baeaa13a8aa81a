"""The modules of a model that an adapter can target."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from multigraft.model.operands import Weight
from multigraft.model.ops import Embed, Experts, Linear, Norm, NormHeads, Program

STACKS = ("gate_up_proj", "down_proj")  # in the order in which PEFT wraps them


class TargetModule(NamedTuple):
    """A module, or a stack: a tensor in which transformers holds all of a layer's experts."""

    name: str
    kind: Literal["linear", "router", "expert", "stack", "table", "norm"]
    weight: Weight  # for a stack, as large as one expert's part
    bias: Weight | None = None
    shares_input: bool = False  # whether another module reads the same input
    experts: tuple[tuple[str, ...], ...] = ()  # of a stack: each expert's modules, top to bottom


def find_target_modules(program: Program) -> dict[str, TargetModule]:
    return {target.name: target for target in _targets(program)}


def _targets(program: Program) -> Iterator[TargetModule]:
    routers = {op.router for op in program if isinstance(op, Experts)}
    for op in program:
        if isinstance(op, Embed):
            yield from (TargetModule(w.module, "table", w) for w in (op.tokens, op.positions) if w)
        elif isinstance(op, Norm | NormHeads):
            yield TargetModule(op.weight.module, "norm", op.weight, op.bias)
        elif isinstance(op, Linear) and op.dst in routers:
            yield from (TargetModule(p.module, "router", p.weight, p.bias, True) for p in op.parts)
        elif isinstance(op, Linear):
            is_shared = len(op.parts) > 1
            yield from (
                TargetModule(p.module, "linear", p.weight, p.bias, is_shared) for p in op.parts
            )
        elif isinstance(op, Experts):
            yield from (
                TargetModule(p.module, "expert", p.weight) for each in op.experts for p in each
            )
            yield from _stacks(op)


def _stacks(op: Experts) -> Iterator[TargetModule]:
    for parameter, columns in zip(STACKS, ((0, 1), (2,)), strict=True):
        parts = [op.experts[0][column] for column in columns]
        name = f"{parts[0].module.rsplit('.', 2)[0]}.{parameter}"
        outputs, inputs = parts[0].weight.shape
        modules = tuple(tuple(expert[c].module for c in columns) for expert in op.experts)
        yield TargetModule(
            name, "stack", Weight(name, (len(parts) * outputs, inputs)), experts=modules
        )
