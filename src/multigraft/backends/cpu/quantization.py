"""Which weights are quantized, and how much memory they take."""

import math

from multigraft.model.operands import Projection, Weight
from multigraft.model.ops import DeltaRule, Embed, Experts, Gate, Linear, Op, Program
from multigraft.model.program import projections, weights

_BITS = {"int8": 8.5, "int4": 4.5}  # with a 16-bit scale for each 32 values


def formats(program: Program, quantization: str | None) -> dict[Weight, str]:
    if not quantization:
        return {}
    chosen = {part.weight: quantization for part in projections(program).values()}
    routers = {op.router for op in program if isinstance(op, Experts)}
    latest: tuple[Projection, ...] = ()
    for op in program:
        # An error in the vocabulary's tables goes straight into a logit, so they keep 8 bits.
        if isinstance(op, Embed):
            chosen[op.tokens] = "int8"
        elif isinstance(op, Linear) and op is program[-1]:
            chosen |= {part.weight: "int8" for part in op.parts}
        elif isinstance(op, Linear) and op.dst in routers:
            # A router is small, and an error in it would pick another expert.
            del chosen[op.parts[0].weight]
        elif isinstance(op, Linear):
            latest = op.parts
        # A projection that gives whole heads their gates or decays is as small and as sensitive.
        for part in latest:
            if part.weight.shape[0] <= _num_head_values(op):
                chosen.pop(part.weight, None)
    return chosen


def _num_head_values(op: Op) -> int:
    """How many values the op takes from the `Linear` before it that each act on a whole head."""
    if isinstance(op, DeltaRule):
        return op.a.width + op.b.width
    return op.gate.width if isinstance(op, Gate) and op.gate.width < op.src.width else 0


def stored_bytes(program: Program, quantization: str | None, bytes_per_value: int) -> int:
    bits = {weight: _BITS[name] for weight, name in formats(program, quantization).items()}
    sizes = (math.prod(w.shape) * bits.get(w, 8 * bytes_per_value) for w in weights(program))
    return int(sum(sizes) / 8)
