"""Quantized weights on the CPU: exact where nothing needs rounding, and close elsewhere."""

import numpy as np
import pytest

from multigraft.backends.cpu import binding
from multigraft.backends.cpu.quantization import formats, stored_bytes
from multigraft.backends.formats import MADE_AT_LOAD
from multigraft.model.operands import Buffer
from multigraft.model.ops import Activate, Select
from multigraft.model.program import projections
from tests.backends.cpus import QUANTIZED_CPUS, cpu_target
from tests.backends.programs import (
    GPT2,
    HYBRIDS,
    LFM,
    LLAMA,
    MIXTURE,
    QWEN_NEXT,
    random_adapter,
    random_weight,
)
from tests.backends.rig import Rig, assert_close
from tests.backends.test_kernels import NUM_TOKENS, embed, linear, through_norm

LEVELS = {"int8": (-127, 127), "int4": (-8, 7)}
both = pytest.mark.parametrize("quantization", LEVELS)


@pytest.fixture(params=QUANTIZED_CPUS)
def cpu(request, monkeypatch):
    return cpu_target(request.param, monkeypatch)


def on_grid(shape, quantization, seed):
    """Values that quantize exactly: each group has its own scale, and its lowest level."""
    rng, (low, high) = np.random.default_rng(seed), LEVELS[quantization]
    levels = rng.integers(low, high, shape, endpoint=True)
    levels[:, ::32] = low
    scales = 2.0 ** rng.integers(-9, -4, shape)[:, ::32]
    return np.float32(levels * scales.repeat(32, 1)[:, : shape[1]])


@both
@pytest.mark.parametrize(
    ("num_inputs", "widths"), [(1, [5]), (32, [64]), (33, [65, 17]), (2150, [15, 130])], ids=str
)
def test_gemm(cpu, monkeypatch, quantization, num_inputs, widths):
    first = embed(2 * num_inputs)
    inputs = Activate(first.dst, Buffer("inputs", num_inputs, narrow=True), "relu")
    last = linear(inputs.dst, widths)
    matrices = [part.weight for part in last.parts]
    monkeypatch.setattr(
        binding, "formats", lambda *_: dict.fromkeys(matrices, MADE_AT_LOAD[quantization])
    )
    given = {w.name: on_grid(w.shape, quantization, i) for i, w in enumerate(matrices)}
    values = on_grid((NUM_TOKENS, num_inputs), "int8", 9)
    given["tokens"] = np.hstack([np.ones_like(values), values])
    rig = Rig(cpu, (first, Select((first.dst,)), inputs, last), given)
    sequence = rig.sequence(120)
    expected = rig.expected(sequence)
    for num_rows in (*range(1, 14), 120):
        assert_close(rig.logits(sequence[:num_rows])[0], expected[:num_rows], 1e-5)


@both
def test_embedding(cpu, monkeypatch, quantization):
    first = embed(70)
    monkeypatch.setattr(binding, "formats", lambda *_: {first.tokens: MADE_AT_LOAD[quantization]})
    given = {"tokens": on_grid(first.tokens.shape, quantization, 0)}
    rig = Rig(cpu, through_norm(first, buffer=first.dst), given)
    rig.check(rig.sequence(list(range(NUM_TOKENS))), tolerance=2**-8)


@pytest.mark.parametrize(
    ("quantization", "low", "high"), [("int8", 5e-3, 0.04), ("int4", 0.05, 0.3)]
)
@pytest.mark.parametrize("program", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_a_model_with_an_adapter_is_off_by_no_more_than_its_rounding(
    cpu, program, quantization, low, high
):
    rig = Rig(cpu, program, quantization=quantization)
    sequence = rig.sequence(60, random_adapter(program, 5))
    expected = rig.expected(sequence)
    error = np.linalg.norm(rig.logits(sequence)[0] - expected) / np.linalg.norm(expected)
    assert low < error < high


@both
@pytest.mark.parametrize(
    "program", [LLAMA, MIXTURE, *HYBRIDS.values()], ids=["llama", "mixture", *HYBRIDS]
)
def test_neighbours_chunks_and_threads_change_no_bit(cpu, program, quantization):
    adapter, tokens = random_adapter(program, 3), list(range(1, 60))
    rig = Rig(cpu, program, quantization=quantization, num_threads=1)
    [alone] = rig.logits(rig.sequence(tokens, adapter))
    rig = Rig(cpu, program, quantization=quantization, num_threads=3)
    sequence = rig.sequence(tokens, adapter)
    for start, stop in [(0, 1), (1, 8), (8, 9), (9, 59)]:
        _, found = rig.logits(rig.sequence(start + 2), sequence[start:stop])
        np.testing.assert_array_equal(found, alone[start:stop])


@both
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_survives_rounding(cpu, quantization, poison):
    weight = projections(LLAMA)["0.down"].weight
    values = random_weight(weight)
    values[3, 40] = poison
    rig = Rig(cpu, LLAMA, {weight.name: values}, quantization=quantization)
    assert not rig.backend.run([rig.scoring(rig.sequence(3))])[0].finite

    rig, bad = Rig(cpu, LLAMA, quantization=quantization), random_adapter(LLAMA, {"0.up": 2})
    bad["0.up"].b[5, 0] = poison
    batch = [rig.scoring(rig.sequence(3, bad)), rig.scoring(rig.sequence(3))]
    assert [output.finite for output in rig.backend.run(batch)] == [False, True]


@pytest.mark.parametrize("name", HYBRIDS)
def test_most_rows_of_a_hybrid_are_close_in_int8(cpu, name):
    """In the others, rounding has picked another expert."""
    rig = Rig(cpu, HYBRIDS[name], quantization="int8")
    sequence = rig.sequence(30, random_adapter(HYBRIDS[name], 5))
    expected = rig.expected(sequence)
    errors = np.linalg.norm(rig.logits(sequence)[0] - expected, axis=1)
    assert 5e-3 < np.median(errors / np.linalg.norm(expected, axis=1)) < 0.12


def test_gates_and_decays_of_whole_heads_are_left_alone():
    def left_alone(program):
        chosen = formats(program, "int4", {})
        return {name for name, part in projections(program).items() if part.weight not in chosen}

    assert left_alone(LFM) == {"1.head_gate"}
    assert left_alone(QWEN_NEXT) == {
        "0.mixer.in_proj_a",
        "0.mixer.in_proj_b",
        "1.router",
        "1.shared_gate",
        "2.mixer.in_proj_ba",
    }


def test_the_vocabulary_keeps_eight_bits_and_routers_are_left_alone():
    chosen = {weight.name: own.bits for weight, own in formats(MIXTURE, "int4", {}).items()}
    assert chosen["tokens.weight"] == chosen["head.weight"] == 8
    assert chosen["0.q.weight"] == chosen["1.4.down.weight"] == 4
    assert "0.router.weight" not in chosen
    assert stored_bytes(MIXTURE, "int4", 2, {}) < stored_bytes(MIXTURE, None, 2, {})
