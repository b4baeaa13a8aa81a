"""The modules and parameters of a model that an adapter can name."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from multigraft.model.operands import Buffer, Stack, Weight
from multigraft.model.ops import Embed, Experts, Linear, Norm, NormHeads, Op, Program, Select

STACKS = ("gate_up_proj", "up_proj", "down_proj")  # in the order in which PEFT wraps them


class TargetModule(NamedTuple):
    """A module, or a stack: a tensor in which transformers holds all of a layer's experts."""

    name: str
    kind: Literal["linear", "router", "expert", "stack", "table", "norm"]
    weight: Weight  # for a stack, as large as one expert's part
    bias: Weight | None = None
    shares_input: bool = False  # whether another module or op reads the same input
    experts: tuple[tuple[str, ...], ...] = ()  # of a stack: each expert's modules, top to bottom


def find_target_modules(program: Program) -> dict[str, TargetModule]:
    routers = {op.router for op in program if isinstance(op, Experts)}
    shared = _with_shared_input(program)
    return {
        target.name: target
        for index, op in enumerate(program)
        for target in _targets(op, routers, index in shared)
    }


def _with_shared_input(program: Program) -> set[int]:
    """The places of the ops that read a value which another op reads too."""
    shared: set[int] = set()
    first_readers: dict[Buffer | None, int] = {}
    for index, op in enumerate(program):
        for buffer in () if isinstance(op, Select) else op.reads:
            if buffer.narrow and (first := first_readers.setdefault(buffer, index)) != index:
                shared |= {first, index}
        first_readers.pop(op.replaces, None)
    return shared


def _targets(op: Op, routers: set[Buffer], shares_input: bool) -> Iterator[TargetModule]:
    if isinstance(op, Embed):
        yield from (TargetModule(w.module, "table", w) for w in op.weights)
    elif isinstance(op, Norm | NormHeads):
        if op.weight.is_stored and op.weight.module != op.weight.name:
            yield TargetModule(op.weight.module, "norm", op.weight, op.bias)
    elif isinstance(op, Linear):
        kind: Literal["router", "linear"] = "router" if op.dst in routers else "linear"
        shares_input |= len(op.parts) > 1
        yield from (TargetModule(p.module, kind, p.weight, p.bias, shares_input) for p in op.parts)
    elif isinstance(op, Experts):
        yield from (TargetModule(p.module, "expert", p.weight) for x in op.experts for p in x)
        yield from (_stack(op, stack) for stack in op.stacks)


def _stack(op: Experts, stack: Stack) -> TargetModule:
    outputs, inputs = op.experts[0][stack.parts[0]].weight.shape
    modules = tuple(tuple(expert[part].module for part in stack.parts) for expert in op.experts)
    weight = Weight(stack.name, (len(stack.parts) * outputs, inputs))
    return TargetModule(stack.name, "stack", weight, experts=modules)
