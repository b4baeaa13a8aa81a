"""The modules and parameters of a model that an adapter can name."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from multigraft.model.operands import Buffer, Stack, Weight
from multigraft.model.ops import Embed, Experts, Linear, Norm, NormHeads, Op, Select, TowerOp

STACKS = ("gate_up_proj", "up_proj", "down_proj")  # in the order in which PEFT wraps them

Kind = Literal[
    "linear",
    "router",
    "expert",  # one projection of one expert
    "stack",  # a tensor in which transformers holds all of a layer's experts
    "slice",  # one expert's share of a stack, which a trainer holds as a linear layer
    "part",  # some outputs of a linear layer, which a trainer holds as a layer of their own
    "table",
    "norm",
    "parameter",  # any other tensor: an adapter may hold a copy of it, but cannot change it
]


class Place(NamedTuple):
    """Where a part lies among the outputs of a linear layer."""

    module: str
    rows: range | NDArray[np.int32]
    num_outputs: int  # of the whole layer


class TargetModule(NamedTuple):
    name: str
    kind: Kind
    weight: Weight  # for a stack, as large as one expert's share
    bias: Weight | None = None
    shares_input: bool = False  # whether another module or op reads the same input
    by_token: bool = False  # a table with a row for each token
    experts: tuple[tuple[str, ...], ...] = ()  # of a stack or a slice: each expert's modules
    interleaved: bool = False  # as in `Stack`
    place: Place | None = None  # of a part


def find_target_modules(program: Sequence[Op | TowerOp]) -> dict[str, TargetModule]:
    """Every stored weight belongs to a target, so no tensor of an adapter can be passed over."""
    routers = {op.router for op in program if isinstance(op, Experts)}
    shared, targets = _with_shared_input(program), []
    for index, op in enumerate(program):
        targets += (modules := list(_targets(op, routers, index in shared)))
        taken = {w.name for each in modules for w in (each.weight, each.bias) if w}
        others = (w for w in op.weights if w.is_stored and w.name not in taken)
        targets += (TargetModule(w.name, "parameter", w) for w in others)
    return {target.name: target for target in targets}


def _with_shared_input(program: Sequence[Op | TowerOp]) -> set[int]:
    """The places of the ops that read a value which another op reads too."""
    shared: set[int] = set()
    first_readers: dict[Buffer | None, int] = {}
    for index, op in enumerate(program):
        for buffer in () if isinstance(op, Select) else op.reads:
            if buffer.narrow and (first := first_readers.setdefault(buffer, index)) != index:
                shared |= {first, index}
        first_readers.pop(op.replaces, None)
    return shared


def _targets(op: Op | TowerOp, routers: set[Buffer], shares_input: bool) -> Iterator[TargetModule]:
    if isinstance(op, Embed):
        yield from (TargetModule(w.module, "table", w, by_token=w is op.tokens) for w in op.weights)
    elif isinstance(op, Norm | NormHeads):
        if op.weight.is_stored and op.weight.module != op.weight.name:
            yield TargetModule(op.weight.module, "norm", op.weight, op.bias)
    elif isinstance(op, Linear):
        kind: Kind = "router" if op.dst in routers else "linear"
        shares_input |= len(op.parts) > 1
        yield from (TargetModule(p.module, kind, p.weight, p.bias, shares_input) for p in op.parts)
    elif isinstance(op, Experts):
        yield from (TargetModule(p.module, "expert", p.weight) for x in op.experts for p in x)
        for stack in op.stacks:
            yield from _stack(op, stack)


def _stack(op: Experts, stack: Stack) -> Iterator[TargetModule]:
    first = op.experts[0][stack.parts[0]]
    outputs, inputs = len(stack.parts) * first.weight.shape[0], first.weight.shape[1]
    modules = tuple(tuple(expert[part].module for part in stack.parts) for expert in op.experts)
    weight = Weight(stack.name, (outputs, inputs), stack.transposed)
    yield TargetModule(stack.name, "stack", weight, experts=modules, interleaved=stack.interleaved)
    if first.bias:
        biases = Weight(stack.bias_name, (len(modules), outputs))
        yield TargetModule(biases.name, "parameter", biases)
