"""The roofline limit of each workload on this machine.

Prefill runs at the arithmetic peak. Decode steps are always full, and each takes the
longer of its arithmetic and its memory traffic. Only an engine that hides one kind of
work under the other can pass this figure.
"""

import json
import math
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness.load import Workload
from harness.make_adapters import RANKS, targets
from harness.shape import Shape
from multigraft.backends.cpu.quantization import stored_bytes
from multigraft.model.ops import (
    Attend,
    Convolve,
    DeltaRule,
    Embed,
    Experts,
    Linear,
    Op,
    Program,
    Select,
)
from multigraft.model.program import weights


class Machine(NamedTuple):
    """Bytes a second, and operations a second of the fastest instruction for each kind of GEMM."""

    bandwidth: float
    float_peak: float
    quantized_peak: float
    float32_peak: float  # for recurrent state

    @classmethod
    def best_of(cls, probes: list[dict[str, float]]) -> "Machine":
        """A shared machine's bandwidth flips between levels, and an engine may get the highest."""
        rates = {name: max(each[name] for each in probes) for name in probes[0]}
        bandwidth = rates.pop("bandwidth")
        float_peak = max(rate for name, rate in rates.items() if "int8" not in name)
        return cls(bandwidth, float_peak, max(rates.values()), rates["fp32"])


def probe() -> list[dict[str, float]]:
    """Run probe.c, which takes some seconds. Call this before and after what is timed."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("probe.c"), f"{folder}/probe"
        flags = ["-O2", "-march=native", "-fopenmp", "-lm"]
        subprocess.run(["cc", source, "-o", program, *flags], check=True)
        lines = subprocess.check_output([program], env=os.environ | {"OMP_PROC_BIND": "true"})
    return [json.loads(line) for line in lines.splitlines()]


def least_seconds(
    load: Workload, shape: Shape, machine: Machine, whole_layers: bool = False
) -> float:
    """A prompt's tokens but the last stop once the cache is complete, unless `whole_layers`."""
    program, rows = shape.program, load.clients
    rank = RANKS[load.adapter_prefix]
    adapter = {name: rank * sum(size) for name, size in shape.modules(targets(load)).items()}
    # Adapters and attention stay in floating point when the base model is quantized.
    base_peak = (
        machine.quantized_peak if shape.integer_format or shape.quantized else machine.float_peak
    )

    def row_seconds(ops: Program) -> float:
        """One row's arithmetic, but for its attention."""
        parts = (part for op in ops if isinstance(op, Linear) for part in op.parts)
        return (
            2 * sum(weights_reached(op, 1) for op in ops) / base_peak
            + 2 * sum(adapter.get(part.module, 0) for part in parts) / machine.float_peak
            + 2 * sum(map(recurrent_products, ops)) / machine.float32_peak
        )

    def attention_seconds(ops: Program, start: int, end: int) -> float:
        attends = (op for op in ops if isinstance(op, Attend))
        return sum(4 * op.dst.width * pairs(op, start, end) for op in attends) / machine.float_peak

    cut = -1 if whole_layers else [type(op) for op in program].index(Select)
    early, late = program[:cut], program[cut:]
    early_seconds, late_seconds = row_seconds(early), row_seconds(late)

    def prefill_seconds(start: int, end: int) -> float:
        return (end - start) * early_seconds + attention_seconds(early, start, end)

    lengths, shared = load.lengths(), load.shared_tokens
    prefill = prefill_seconds(0, shared) + sum(
        prefill_seconds(shared, n) + late_seconds + attention_seconds(late, n - 1, n)
        for n, _ in lengths
    )
    outputs = sum(output for _, output in lengths)
    attention = sum(attention_seconds(program, n, n + output) for n, output in lengths) / outputs
    arithmetic = rows * (early_seconds + late_seconds + attention)

    def cached_tokens(op: Attend) -> float:
        """A shared prefix is read once a step, and so is KV that several layers share."""
        seen = sum(pairs(op, n, n + output) for n, output in lengths) / outputs
        context = sum((n + output / 2) * output for n, output in lengths) / outputs
        return seen + (rows - 1) * min(seen, context - shared)

    def bytes_reached(ops: Program) -> float:
        size = sum(math.prod(weight.shape) for weight in weights(ops))
        stored = stored_bytes(ops, shape.integer_format, 2, shape.quantized)
        return sum(weights_reached(op, rows) for op in ops) / size * stored

    step_bytes = (
        bytes_reached(tuple(op for op in program[:-1] if not isinstance(op, Embed)))
        + bytes_reached(program[-1:])
        + 2 * min(rows, load.adapters) * sum(adapter.values())
        + 2 * sum(op.kv_values * cached_tokens(op) for op in program if op.kv_values)
        + 2 * 4 * rows * sum(op.state_values for op in program)  # read and written, in float32
    )
    steps = (outputs - load.requests) / rows
    return prefill + steps * max(arithmetic, step_bytes / machine.bandwidth)


def weights_reached(op: Op, rows: int) -> float:
    """The weights that some of these rows are multiplied by. A table is only looked up."""
    if isinstance(op, Experts):
        count, size = len(op.experts), sum(math.prod(each.weight.shape) for each in op.experts[0])
        return size * count * (1 - (1 - op.routing.top_k / count) ** rows)  # if routing is even
    return op.src.width * op.dst.width if isinstance(op, Linear) else 0


def recurrent_products(op: Op) -> int:
    """A row's multiply-adds. The decay is left out, since it can be kept as a factor."""
    if isinstance(op, Convolve):
        return math.prod(op.weight.shape)
    return op.state_values * (3 if isinstance(op, DeltaRule) else 2)


def pairs(op: Attend, start: int, end: int) -> float:
    """How many positions the tokens from `start` to `end` see, all together."""

    def up_to(length: int) -> float:
        seen = min(length, op.window or length)
        return seen * (length - seen / 2)

    return up_to(end) - up_to(start)
