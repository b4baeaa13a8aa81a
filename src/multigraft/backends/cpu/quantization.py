"""Which weights are quantized, and how much memory they take."""

import math

from multigraft.model.operands import Weight
from multigraft.model.ops import Embed, Experts, Linear, Program
from multigraft.model.program import projections, weights

_BITS = {"int8": 8.5, "int4": 4.5}  # with a 16-bit scale for each 32 values


def formats(program: Program, quantization: str | None) -> dict[Weight, str]:
    if not quantization:
        return {}
    chosen = {part.weight: quantization for part in projections(program).values()}
    routers = {op.router for op in program if isinstance(op, Experts)}
    for op in program:
        # An error in the vocabulary's tables goes straight into a logit, so they keep 8 bits.
        if isinstance(op, Embed):
            chosen[op.tokens] = "int8"
        elif isinstance(op, Linear) and op is program[-1]:
            chosen |= {part.weight: "int8" for part in op.parts}
        elif isinstance(op, Linear) and op.dst in routers:
            # A router is small, and an error in it would pick another expert.
            del chosen[op.parts[0].weight]
    return chosen


def stored_bytes(program: Program, quantization: str | None, bytes_per_value: int) -> int:
    bits = {weight: _BITS[name] for weight, name in formats(program, quantization).items()}
    sizes = (math.prod(w.shape) * bits.get(w, 8 * bytes_per_value) for w in weights(program))
    return int(sum(sizes) / 8)
