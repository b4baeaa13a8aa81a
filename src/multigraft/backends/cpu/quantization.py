"""Which weights are held quantized, in which of the kernels' formats, and in how many bytes."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType

import numpy as np

from multigraft.backends.cpu import _native
from multigraft.model.operands import Projection, Weight
from multigraft.model.ops import DeltaRule, Embed, Experts, Gate, Linear, Op, Program
from multigraft.model.program import projections, weights
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.quantized.values import SUPERBLOCK, Format

MADE_AT_LOAD = {"int8": Format(8, 32, "bfloat16"), "int4": Format(4, 32, "bfloat16")}
NONE_QUANTIZED: Mapping[Weight, EncodedTensor] = MappingProxyType({})
_FP8_UNIT = 256.0  # The kernel reads E4M3 as a float16 that is this many times smaller.


def formats(
    program: Program, quantization: str | None, quantized: Mapping[Weight, EncodedTensor]
) -> dict[Weight, Format]:
    """A checkpoint's own formats come first. One that no kernel has counts as floats."""
    chosen = _rounded_at_load(program, quantization)
    found = {w: MADE_AT_LOAD[name] for w, name in chosen.items() if w not in quantized}
    tables = (w for op in program if isinstance(op, Embed) for w in op.weights)
    for weight in (*tables, *(part.weight for part in projections(program).values())):
        own = quantized[weight].format if weight in quantized else None
        if own and kernel_format(own, weight.shape[1]).is_supported():
            found[weight] = own
    return found


def kernel_group(own: Format, inputs: int) -> int:
    is_whole_row = own.group >= inputs and SUPERBLOCK % own.group
    return SUPERBLOCK if is_whole_row else math.gcd(own.group, SUPERBLOCK)


@lru_cache(64)
def kernel_format(own: Format, inputs: int) -> _native.Format:
    group, table = kernel_group(own, inputs), own.table
    if own.bits == 4 and group == 16 and not own.offsets:
        table = table or tuple(range(-8, 8))  # Only the kernel for tables takes such short groups.
    levels, unit = _in_bytes(table) if table else ([0] * 16, _FP8_UNIT if own.is_fp8 else 1.0)
    kinds = _native.Dtype[own.scale_dtype], _native.Offsets[own.offsets or "none"]
    flags = own.has_superblocks, own.is_fp8, bool(table)
    return _native.Format(own.bits, group, *kinds, *flags, levels, unit)


def _in_bytes(table: Sequence[float]) -> tuple[list[int], float]:
    """The 8-bit levels and the unit that come closest. Only bitsandbytes' tables need rounding."""
    values = np.array(table)
    if not 0 < (largest := np.abs(values).max()) < np.inf:
        return [0] * 16, float(largest)
    units = largest / np.arange(127, 64, -0.125)[:, None]
    levels = np.rint(values / units)
    best = np.square(levels * units - values).sum(1).argmin()
    return levels[best].astype(int).tolist(), units[best].item()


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


def stored_bytes(
    program: Program,
    quantization: str | None,
    bytes_per_value: int,
    quantized: Mapping[Weight, EncodedTensor],
) -> int:
    found = formats(program, quantization, quantized) if bytes_per_value == 2 else {}
    return sum(
        kernel_format(found[weight], weight.shape[1]).bytes(*weight.shape)
        if weight in found
        else bytes_per_value * math.prod(weight.shape)
        for weight in weights(program)
    )
