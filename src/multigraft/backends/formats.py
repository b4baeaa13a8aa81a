"""Which weights a back end holds quantized, and in which formats."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from multigraft.model.operands import Projection, Weight
from multigraft.model.ops import DeltaRule, Embed, Experts, Gate, Linear, Op, Program
from multigraft.model.program import projections
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.quantized.values import Format

QuantizedWeights = Mapping[Weight, EncodedTensor]
MADE_AT_LOAD = {"int8": Format(8, 32, "bfloat16"), "int4": Format(4, 32, "bfloat16")}
NONE_QUANTIZED: QuantizedWeights = MappingProxyType({})


def choose_formats(
    program: Program,
    quantization: str | None,
    quantized: QuantizedWeights,
    is_supported: Callable[[Format, int], bool],
) -> dict[Weight, Format]:
    """A checkpoint's own formats come first. One that no kernel has counts as floats."""
    chosen = _rounded_at_load(program, quantization)
    found = {w: MADE_AT_LOAD[name] for w, name in chosen.items() if w not in quantized}
    tables = (w for op in program if isinstance(op, Embed) for w in op.weights)
    for weight in (*tables, *(part.weight for part in projections(program).values())):
        own = quantized[weight].format if weight in quantized else None
        if own and is_supported(own, weight.shape[1]):
            found[weight] = own
    return found


def _rounded_at_load(program: Program, quantization: str | None) -> dict[Weight, str]:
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
