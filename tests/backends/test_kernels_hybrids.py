"""The CPU's kernels for gates, state and experts, on odd shapes and on real ones."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cpu.backend import CpuBackend
from multigraft.model import ops
from multigraft.model.operands import Buffer, Columns, Weight
from tests.backends.interpreter import ACTIVATIONS
from tests.backends.programs import expose, random_adapter, random_weight
from tests.backends.rig import Rig, assert_close
from tests.backends.test_kernels import attention, embed, linear, norm, tolerance

CUTS = 0, 1, 2, 9, 10, 23


def shown(*program, buffer):
    """A program whose logits are the values of a wide buffer."""
    narrow = Buffer("shown", buffer.width, narrow=True)
    return *program, ops.Select((buffer,)), ops.Gather((buffer.columns(),), narrow), expose(narrow)


def check_whole_and_in_chunks(rig, tolerance, *adapters, cuts=CUTS):
    sequence = rig.sequence(cuts[-1], *adapters)
    [whole] = rig.logits(sequence)
    assert_close(whole, rig.expected(sequence), tolerance)
    for start, stop in pairwise(cuts):
        np.testing.assert_array_equal(rig.logits(sequence[start:stop])[0], whole[start:stop])


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_gates_of_any_width_into_any_buffer(cpu, function):
    first, narrow, wide = embed(150), Buffer("narrow", 57, narrow=True), Buffer("wide", 57)
    src, gate, _, few, one = first.dst.split(57, 57, 32, 3, 1)
    program = (
        ops.Gate(src, few, narrow, function),
        ops.Gate(narrow.columns(), gate, wide, function),
        ops.Gate(gate, one, wide, function, accumulate=True),
    )
    rig = Rig(cpu, shown(first, *program, buffer=wide))
    rig.check(rig.sequence(9), tolerance=tolerance(cpu, 3))


def test_gather_scales_and_grouped_norms(cpu):
    first, wide, normed = embed(70), Buffer("wide", 105), Buffer("normed", 105)
    parts = Columns(first.dst, 35, 35), Columns(first.dst, 1, 3), Columns(first.dst, 2, 67)
    whole = replace(norm(wide, biased=True), dst=normed, num_groups=5)
    program = (
        ops.Gather(parts, wide),
        ops.ScaleByPosition(wide.columns(9, 40), 0.7, 4),
        whole,
        ops.Scale(normed, Weight("scale", (1,))),
        ops.Norm(wide, normed, Weight("one.weight", (35,)), None, 1e-5, True, True, 3),
    )
    check_whole_and_in_chunks(Rig(cpu, shown(first, *program, buffer=normed)), tolerance(cpu))


@pytest.mark.parametrize(("shape", "window"), [((6, 2, 18), 0), ((4, 2, 16), 5), ((2, 1, 512), 0)])
def test_attend_with_sinks(cpu, shape, window):
    first, op, *rest = attention(*shape)
    op = replace(op, window=window, sinks=Weight("sinks", shape[:1]))
    sinks = np.float32([1, 3, -200, 60, 0, -1][: shape[0]])
    check_whole_and_in_chunks(Rig(cpu, (first, op, *rest), {"sinks": sinks}), tolerance(cpu, 3))


@pytest.mark.parametrize(("width", "taps"), [(5, 1), (16, 2), (33, 12), (1043, 4)])
def test_convolve(cpu, width, taps):
    first, dst = embed(width + 3), Buffer("y", width)
    bias = Weight("bias", (width,)) if taps != 2 else None
    op = ops.Convolve(first.dst.columns(3), dst, Weight("taps", (width, 1, taps)), bias, "silu")
    check_whole_and_in_chunks(Rig(cpu, shown(first, op, buffer=dst)), tolerance(cpu))


@pytest.mark.parametrize("kind", [ops.DeltaRule, ops.SelectiveScan])
@pytest.mark.parametrize(
    "shape",
    [(1, 3, 1, 1), (2, 4, 7, 16), (1, 2, 17, 37), (1, 2, 128, 80), (1, 1, 128, 128)],
    ids=str,
)
def test_recurrence(cpu, kind, shape):
    groups, heads, depth, size = shape
    first, dst = embed(2 * groups * depth + heads * size), Buffer("y", heads * size)
    second = ops.Embed(Buffer("steps", 2 * heads), Weight("tokens.steps", (97, 2 * heads)))
    vectors = [Weight(name, (heads,)) for name in ("a_log", "dt_bias", "skip")]
    a, b = second.dst.split(heads, heads)
    operands = (b, a, *vectors[:2]) if kind is ops.DeltaRule else (a, *vectors)
    steps = random_weight(second.tokens) - 2
    steps[::11], steps[1::11] = 100, -100  # past the range of exp, both ways
    program = shown(first, second, kind(first.dst, *operands, dst, *shape), buffer=dst)
    check_whole_and_in_chunks(
        Rig(cpu, program, {"tokens.steps": steps}), tolerance(cpu, exact=5e-5)
    )


def mixture(count, inner, num_ups, routing, function, biased, accumulate):
    """The router's logits come from a table, so no rounding changes a choice."""
    first, src = embed(70), Buffer("src", 70, narrow=True)
    router = ops.Embed(Buffer("router", count), Weight("tokens.router", (97, count)))
    experts = tuple(
        linear(src, [inner] * num_ups, f"{i}.up", biased).parts
        + linear(Buffer("inner", inner), [70], f"{i}.down", biased).parts
        for i in range(count)
    )
    op = ops.Experts(src, router.dst, first.dst, experts, routing, function, accumulate)
    return shown(first, router, ops.Gather((first.dst.columns(),), src), op, buffer=first.dst)


BIAS, SCALES = Weight("bias", (12,)), Weight("scales.weight", (12,))
MIXTURES = {
    "many": (70, 5, 2, ops.Routing(8), "silu", False, True),
    "all": (2, 130, 2, ops.Routing(2, normalize=False), ops.ClampedSwiglu(1.7, 0.8), True, False),
    "softmax": (
        12,
        64,
        2,
        ops.Routing(3, False, BIAS, 4, 2, True, 0.3, 1.5, SCALES),
        "gelu",
        False,
        True,
    ),
    "sigmoid": (12, 65, 1, ops.Routing(4, True, BIAS, 12, 5, False), "relu2", True, False),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_experts(cpu, name):
    program = mixture(*MIXTURES[name])
    logits = random_weight(program[1].tokens)
    logits[::5] = logits[::5].round()  # ties
    rig = Rig(cpu, program, {"tokens.router": logits})
    adapter = random_adapter(program, {"up0": 3, "1.down0": 5})
    check_whole_and_in_chunks(rig, tolerance(cpu, 6), adapter, cuts=(0, 1, 8, 210))


@pytest.mark.parametrize(("count", "top_k", "rows"), [(8, 2, 256), (12, 1, 768), (70, 2, 1024)])
def test_a_sparser_mixture_gets_longer_steps(count, top_k, rows):
    program = mixture(count, 5, 2, ops.Routing(top_k), "silu", False, True)
    backend = CpuBackend(program, random_weight, EngineConfig(num_threads=1), 64)
    assert backend.max_rows == rows


def test_nan_from_wider_experts_does_not_reach_a_later_step(cpu):
    """A GEMM reads bfloat16 in pairs, so past the end of an odd width."""
    *front, narrower, select, gather, last = mixture(2, 5, 2, ops.Routing(2), "silu", False, True)
    experts = tuple(
        linear(narrower.src, [9], f"{i}.wide_up").parts
        + linear(Buffer("inner", 9), [70], f"{i}.wide_down").parts
        for i in range(2)
    )
    table = random_weight(front[0].tokens)
    table[0] = np.nan
    program = *front, narrower, replace(narrower, experts=experts), select, gather, last
    rig = Rig(cpu, program, {"tokens": table})
    assert not rig.backend.run([rig.scoring(rig.sequence([0] * 3))])[0].finite
    rig.check(rig.sequence(3), tolerance=tolerance(cpu, 6))
