"""A checkpoint's own quantized formats on the CPU, against their dequantized values."""

from functools import partial

import numpy as np
import pytest

from multigraft.backends.cpu.quantization import formats, kernel_format, stored_bytes
from multigraft.model import operands
from multigraft.model.operands import Buffer
from multigraft.model.ops import Activate, Select
from multigraft.model.program import projections
from multigraft.model.quantized.values import Format
from tests.backends.cpus import QUANTIZED_CPUS, cpu_target
from tests.backends.programs import LLAMA, MIXTURE, random_adapter
from tests.backends.quantized_values import (
    FORMATS,
    InMemory,
    each_format,
    every_format,
    random_values,
)
from tests.backends.rig import Rig, assert_close
from tests.backends.test_kernels import NUM_TOKENS, embed, linear, through_norm
from tests.backends.test_quantization import on_grid


@pytest.fixture(params=QUANTIZED_CPUS)
def cpu(request, monkeypatch):
    return cpu_target(request.param, monkeypatch)


class ExactRig(Rig):
    """It expects the dequantized values as they are, not rounded to bf16."""

    def __init__(self, cpu, program, values, given=None, **options):
        tensors = {w: InMemory(None, w.name, w.shape, v.format, v) for w, v in values.items()}
        assert formats(program, None, tensors).keys() == tensors.keys()
        floats = {weight.name: each.dequantize() for weight, each in values.items()}
        self._exact = {id(each) for each in floats.values()}
        target = cpu._replace(build=partial(cpu.build, quantized=tensors))
        super().__init__(target, program, floats | (given or {}), **options)

    def _stored(self, values):
        return values.astype(np.float64) if id(values) in self._exact else super()._stored(values)


def gemm_rig(cpu, num_inputs, widths, make, activations):
    first = embed(2 * num_inputs)
    inputs = Activate(first.dst, Buffer("inputs", num_inputs, narrow=True), "relu")
    last = linear(inputs.dst, widths)
    values = {part.weight: make(part.weight.shape, i) for i, part in enumerate(last.parts)}
    given = {"tokens": np.hstack([np.ones_like(activations), activations])}
    return ExactRig(cpu, (first, Select((first.dst,)), inputs, last), values, given)


@each_format
@pytest.mark.parametrize(("num_inputs", "widths"), [(7, [5]), (865, [65, 17])], ids=str)
def test_gemm(cpu, own, num_inputs, widths):
    activations = on_grid((NUM_TOKENS, num_inputs), "int8", 9)
    rig = gemm_rig(cpu, num_inputs, widths, partial(random_values, own), activations)
    sequence = rig.sequence(37)
    [logits] = rig.logits(sequence)
    # With bf16 arithmetic, the offsets' GEMM is in bf16.
    is_rounded = own.offsets and cpu.rounds_activations
    assert_close(logits, rig.expected(sequence), 2**-6 if is_rounded else 1e-5)
    for num_rows in (1, 2, 3, 4, 5, 9, 16):
        np.testing.assert_array_equal(rig.logits(sequence[:num_rows])[0], logits[:num_rows])


def test_each_part_has_its_own_format_and_order_of_inputs(cpu):
    def make(shape, index):
        name = ["Q4_0", "Q6_K", "FP8 by 128", "Q8_0"][index]
        return random_values(FORMATS[name], shape, index, shuffled=index < 2)

    # Any group of these has an exact scale, in any order.
    activations = np.random.default_rng(0).choice(np.float32([-127, 127]) / 64, (NUM_TOKENS, 300))
    rig = gemm_rig(cpu, 300, [70, 9, 20, 64], make, activations)
    rig.check(rig.sequence(11), tolerance=1e-5)


def test_an_outlier_costs_only_its_own_group_precision(cpu):
    def make(shape, seed):
        values = random_values(FORMATS["Q8_0"], shape, seed)
        values.codes[:, :32] = 128
        return values

    activations = np.random.default_rng(0).normal(size=(NUM_TOKENS, 256)).astype(np.float32)
    activations[:, 5] = 1e4
    rig = gemm_rig(cpu, 256, [64], make, activations)
    rig.check(rig.sequence(4), tolerance=0.05)


@each_format
def test_embedding_in_parts(cpu, monkeypatch, own):
    monkeypatch.setattr(operands, "_PART_VALUES", 1)
    first = embed(300)
    values = {first.tokens: random_values(own, first.tokens.shape, 0, shuffled=True)}
    rig = ExactRig(cpu, through_norm(first, buffer=first.dst), values)
    rig.check(rig.sequence(list(range(NUM_TOKENS))), tolerance=2**-8)


@pytest.mark.parametrize("program", [LLAMA, MIXTURE], ids=["llama", "mixture"])
def test_a_model_of_mixed_formats_is_close_and_its_bits_do_not_depend_on_the_batch(cpu, program):
    adapter, tokens, values = random_adapter(program, 3), list(range(1, 60)), every_format(program)
    rig = ExactRig(cpu, program, values, num_threads=1)
    sequence = rig.sequence(tokens, adapter)
    [alone], expected = rig.logits(sequence), rig.expected(sequence)
    errors = np.linalg.norm(alone - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.08

    rig = ExactRig(cpu, program, values, num_threads=3)
    sequence = rig.sequence(tokens, adapter)
    for start, stop in [(0, 1), (1, 8), (8, 9), (9, 59)]:
        _, found = rig.logits(rig.sequence(start + 2), sequence[start:stop])
        np.testing.assert_array_equal(found, alone[start:stop])


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "FP8 by 128"])
def test_a_weight_that_is_not_finite_is_noticed(cpu, name):
    weight = projections(LLAMA)["0.down"].weight
    values = random_values(FORMATS[name], weight.shape, 0)
    if values.format.is_fp8:
        values.codes[3, 40] = 0xFF
    else:
        (values.scales if values.super_scales is None else values.super_minimums)[3, 0] = np.nan
    rig = ExactRig(cpu, LLAMA, {weight: values})
    assert not rig.backend.run([rig.scoring(rig.sequence(3))])[0].finite


@pytest.mark.parametrize(
    ("own", "file_bits"),
    [
        (FORMATS["Q4_K"], 4.5),
        (FORMATS["Q6_K"], 6.5625),
        (FORMATS["IQ4_XS"], 4.25),
        (FORMATS["table of 64"], 4.127),  # NF4 with double quantization
        (FORMATS["NVFP4"], 4.5),
        (FORMATS["AWQ"], 4.156),
        (FORMATS["FP8 by 128"], 8),
    ],
)
def test_a_matrix_is_little_larger_than_in_its_file(own, file_bits):
    assert 1 <= 8 * kernel_format(own, 2048).bytes(2048, 2048) / 2048**2 / file_bits < 1.12


def test_a_format_that_no_kernel_has_is_held_as_floats(cpu):
    weight = projections(LLAMA)["0.down"].weight
    values = random_values(Format(4, 8, "float16", "zero_points"), weight.shape, 0)
    tensors = {weight: InMemory(None, weight.name, weight.shape, values.format, values)}
    assert stored_bytes(LLAMA, None, 2, tensors) == stored_bytes(LLAMA, None, 2, {})
    target = cpu._replace(build=partial(cpu.build, quantized=tensors))
    given = {weight.name: values.dequantize()}
    logits = (
        rig.logits(rig.sequence(5)) for rig in (Rig(target, LLAMA, given), Rig(cpu, LLAMA, given))
    )
    np.testing.assert_array_equal(*logits)
