"""Each CPU kernel on odd shapes, through programs whose logits expose its output."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from ml_dtypes import bfloat16

from multigraft.model.operands import Buffer, Projection, Weight
from multigraft.model.ops import Activate, Angles, Attend, Embed, Gather, Linear, Norm, Rope, Select
from tests.backends.interpreter import ACTIVATIONS
from tests.backends.programs import MAX_POSITIONS, expose, random_adapter, random_weight, rotary
from tests.backends.rig import Rig, assert_close

NUM_TOKENS = 97
ROW_COUNTS = [*range(1, 21), 199]
WIDTHS = [3, 15, 16, 17, 63, 130, 1031]
ROUNDING = 2**-8  # the most that rounding to bfloat16 changes a value, as a share of it


def tolerance(cpu, roundings=1.0, exact=1e-5):
    return exact + roundings * ROUNDING * cpu.rounds_activations


def embed(width, positions=False):
    tables = Weight("tokens", (NUM_TOKENS, width)), Weight("positions", (MAX_POSITIONS, width))
    return Embed(Buffer("x", width), *tables[: 1 + positions])


def norm(src, centred=False, biased=False, eps=1e-5):
    name = f"normed_{src.name}"
    weight, bias = (Weight(f"{name}.{kind}", (src.width,)) for kind in ("weight", "bias"))
    dst = Buffer(name, src.width, narrow=True)
    return Norm(src, dst, weight, bias if biased else None, eps, centred)


def linear(src, widths, name="y", biased=True, into=None):
    parts = tuple(
        Projection(
            f"{name}{i}",
            Weight(f"{name}{i}.weight", (width, src.width)),
            Weight(f"{name}{i}.bias", (width,)) if biased else None,
        )
        for i, width in enumerate(widths)
    )
    return Linear(src, into or Buffer(name, sum(widths)), parts, accumulate=into is not None)


def product(num_inputs, widths, biased=True):
    """A program of one GEMM. Its inputs are products of two stored values, never zero."""
    first = embed(2 * num_inputs)
    inputs = Activate(first.dst, Buffer("inputs", num_inputs, narrow=True), "relu")
    program = first, Select((first.dst,)), inputs, linear(inputs.dst, widths, biased=biased)
    # Gates that are powers of two keep the inputs exact in bfloat16, so that all runs are tight.
    table = random_weight(first.tokens)
    table[:, :num_inputs] = np.where(table[:, :num_inputs] > 0, 0.5, 1)
    return program, {"tokens": table}


def through_norm(*ops, buffer):
    """A norm is the way from a wide buffer to the logits."""
    last = norm(buffer)
    return *ops, Select((buffer,)), last, expose(last.dst)


@pytest.mark.parametrize("width", WIDTHS[:-1])
@pytest.mark.parametrize("positions", [False, True])
def test_embed(cpu, width, positions):
    first = embed(width, positions)
    rig = Rig(cpu, through_norm(first, buffer=first.dst))
    sequence = rig.sequence(list(range(NUM_TOKENS)))
    rig.check(sequence[:60], rig.sequence(3), tolerance=tolerance(cpu))
    rig.check(sequence[60:], tolerance=tolerance(cpu))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("centred", "biased"), [(False, False), (False, True), (True, True)])
def test_norm(cpu, width, centred, biased):
    first = embed(width)
    op = norm(first.dst, centred, biased, eps=1e-3)
    table = random_weight(first.tokens)
    table[1] *= 0.01  # eps outweighs this row
    table[2] *= 1e4
    table[3] += 20  # a variance taken as E[x^2] - E[x]^2 loses this row's digits
    table[4] = 0
    rig = Rig(cpu, (first, Select((first.dst,)), op, expose(op.dst)), {"tokens": table})
    rig.check(rig.sequence(list(range(9))), tolerance=tolerance(cpu, exact=2e-5))


@pytest.mark.parametrize("function", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("width", [1, 15, 33, 130])
def test_activate(cpu, function, gated, width):
    first = embed(width * (1 + gated))
    op = Activate(first.dst, Buffer("y", width, narrow=True), function)
    table = 3 * random_weight(first.tokens)
    table[:12, :width].T[:] = [0, 1e-6, -1e-6, 12, -12, 50, -50, 89, -89, 200, 1e6, -1e6]
    rig = Rig(cpu, (first, Select((first.dst,)), op, expose(op.dst)), {"tokens": table})
    sequence = rig.sequence(list(range(NUM_TOKENS)))
    [found] = rig.logits(sequence)
    np.testing.assert_allclose(found, rig.expected(sequence), rtol=tolerance(cpu), atol=1e-5)


@pytest.mark.parametrize(
    ("num_inputs", "widths"),
    [
        (1, [5]),
        (2, [64]),
        (7, [1, 2, 3]),
        (31, [63]),
        (33, [65, 17]),
        (64, [128]),
        (129, [15, 64, 50]),
        (1027, [70]),
        (2600, [33, 97]),
    ],
    ids=str,
)
def test_gemm(cpu, num_inputs, widths):
    rig = Rig(cpu, *product(num_inputs, widths, biased=len(widths) > 1))
    sequence = rig.sequence(max(ROW_COUNTS))
    expected = rig.expected(sequence)
    for num_rows in ROW_COUNTS:
        assert_close(rig.logits(sequence[:num_rows])[0], expected[:num_rows], 1e-5)


@pytest.mark.parametrize("num_inputs", [2, 13, 75, 1601])
@pytest.mark.parametrize("share", [0, 0.003, 0.3], ids=["none", "few", "too-many"])
def test_weights_far_from_their_panels_range_keep_every_bit(cpu, num_inputs, share):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((130, num_inputs)).astype(np.float32)
    far = rng.random(table.shape) < share
    table[far] *= rng.choice([0, 1e-30, 1e-7, 1e6, 1e30], far.sum())
    table = table.astype(bfloat16).astype(np.float32)
    program, given = product(num_inputs, [130], biased=False)
    # Each token picks one input, so its logits are that input's weights.
    picks = rng.integers(0, num_inputs, NUM_TOKENS)
    given["tokens"][:, :num_inputs] = 1
    given["tokens"][:, num_inputs:] = np.eye(num_inputs)[picks]
    rig = Rig(cpu, program, given | {"y0.weight": table})
    for num_rows in (1, 6, 7, 13, 199):
        sequence = rig.sequence(num_rows)
        np.testing.assert_array_equal(rig.logits(sequence)[0], table.T[picks[sequence.tokens]])

    first = embed(num_inputs)
    copy = Gather((first.dst.columns(),), Buffer("y", num_inputs, narrow=True))
    program = first, Select((first.dst,)), copy, expose(copy.dst)
    rig = Rig(cpu, program, {"tokens": table[:NUM_TOKENS]})
    np.testing.assert_array_equal(rig.logits(rig.sequence([*range(70)]))[0], table[:70])


@pytest.mark.parametrize(
    ("widths", "width"),
    [([70], 70), ([3, 130], 133), ([70, 70], 70), ([256], 128), ([140], 70), ([6, 134], 70)],
    ids=str,
)
def test_gemm_that_an_activation_follows(cpu, widths, width):
    program, given = product(37, widths)
    op = Activate(program[-1].dst, Buffer("z", width, narrow=True), "silu")
    rig = Rig(cpu, (*program, op, expose(op.dst)), given)
    for num_rows in (1, 7, 199):
        rig.check(rig.sequence(num_rows), tolerance=tolerance(cpu))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_weights_stored_in_half_precision(cpu, dtype):
    program, given = product(37, [21, 70])
    weights = [weight for part in program[-1].parts for weight in (part.weight, part.bias)]
    given |= {weight.name: random_weight(weight) for weight in weights}
    rig = Rig(cpu, program, {name: values.astype(dtype) for name, values in given.items()})
    rig.check(rig.sequence(9), tolerance=1e-5)


@pytest.mark.parametrize(("num_inputs", "width"), [(5, 17), (70, 65), (1100, 130)])
def test_gemm_that_accumulates(cpu, num_inputs, width):
    *front, first = (op for op in product(num_inputs, [width])[0] if not isinstance(op, Select))
    second = linear(first.src, [width - 2, 2], "z", into=first.dst)
    program = through_norm(*front, first, second, buffer=first.dst)
    rig = Rig(cpu, program, product(num_inputs, [width])[1])
    for num_rows in (1, 7, 199):
        rig.check(rig.sequence(num_rows), tolerance=tolerance(cpu))


@pytest.mark.parametrize(
    ("num_inputs", "widths", "ranks"),
    [
        (1, [9], 1),
        (7, [33], 2),
        (33, [65], 15),
        (64, [64], 16),
        (45, [130], 17),
        (1027, [70], 65),
        (20, [50], 1030),
        (37, [21, 64, 43], {"y0": 3, "y1": 17, "y2": 1}),
        (37, [21, 64, 43], {"y1": 5}),
        (130, [1, 70, 15], {"y0": 33, "y2": 7}),
    ],
    ids=str,
)
def test_lora_gemm(cpu, num_inputs, widths, ranks):
    program, given = product(num_inputs, widths)
    rig = Rig(cpu, program, given)
    a, b = (random_adapter(program, ranks, seed) for seed in range(2))
    sequence = rig.sequence(max(ROW_COUNTS), (a, 1.3))
    expected = rig.expected(sequence)
    for num_rows in ROW_COUNTS:
        assert_close(rig.logits(sequence[:num_rows])[0], expected[:num_rows], tolerance(cpu, 2))
    blends = [[a], [], [b], [(b, -0.6), (a, 0.3)], [a], [b], []]
    mixed = (rig.sequence(1 + 2 * i, *blend) for i, blend in enumerate(blends))
    rig.check(*mixed, tolerance=tolerance(cpu, 2))


@pytest.mark.parametrize(
    ("head_size", "num_pairs"), [(2, 1), (6, 3), (32, 16), (34, 17), (80, 10), (256, 128)]
)
def test_rope(cpu, head_size, num_pairs):
    first = embed(4 * head_size)
    angles = Angles(Buffer("angles", 2 * num_pairs), rotary(num_pairs, magnitude=1.2))
    rope = Rope(first.dst, angles.dst, 3, head_size)
    rig = Rig(cpu, through_norm(first, angles, rope, buffer=first.dst))
    sequence = rig.sequence(MAX_POSITIONS)
    # As in transformers, an angle is a float32 product, so it is less exact at far positions.
    rig.check(sequence[:5], tolerance=tolerance(cpu))
    rig.check(sequence[MAX_POSITIONS - 4 :], rig.sequence(2), tolerance=tolerance(cpu, exact=1e-4))


def attention(num_heads, num_kv_heads, head_size, sharpness=1.5):
    first = embed((num_heads + 2 * num_kv_heads) * head_size)
    out = Buffer("out", num_heads * head_size, narrow=True)
    op = Attend(first.dst, out, 0, num_heads, num_kv_heads, head_size, sharpness * head_size**-0.5)
    return first, op, Select((out,)), expose(out)


@pytest.mark.parametrize("block_size", [16, 32])
@pytest.mark.parametrize(
    "shape",
    [
        (3, 3, 2),
        (7, 1, 6),
        (4, 2, 16),
        (9, 3, 18),
        (20, 1, 10),
        (2, 1, 64),
        (2, 2, 80),
        (1, 1, 130),
        (1, 1, 256),
    ],
    ids=str,
)
def test_attend(cpu, shape, block_size):
    rig = Rig(cpu, attention(*shape), block_size=block_size)
    sequence = rig.sequence(300)
    expected = rig.expected(sequence)
    cuts = [0, 1, 2, 5, 15, 16, 17, 31, 33, 63, 64, 65, 70, 257, 258, 277, 299, 300]
    for start, stop in pairwise(cuts):
        assert_close(rig.logits(sequence[start:stop])[0], expected[start:stop], tolerance(cpu, 3))


@pytest.mark.parametrize("sharpness", [0, 60])
def test_attend_with_flat_scores_and_with_scores_that_overflow_exp(cpu, sharpness):
    rig = Rig(cpu, attention(4, 2, 16, sharpness))
    sequence = rig.sequence(MAX_POSITIONS)
    rig.check(sequence[:-1], tolerance=tolerance(cpu, 3, exact=2e-4))
    rig.check(sequence[MAX_POSITIONS - 1 :], tolerance=tolerance(cpu, 3, exact=2e-4))


@pytest.mark.parametrize("head_size", [16, 64, 80, 128])  # sizes that run on AMX
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 21, "soft_cap": 3.0}, {"slopes": (0.5, 0.06, 0.01) * 2}],
    ids=["plain", "window", "slopes"],
)
def test_attend_in_any_chunks_over_stale_nan(cpu, head_size, options):
    first, op, *rest = attention(6, 2, head_size)
    table = random_weight(first.tokens)
    table[0] = np.nan
    rig = Rig(cpu, (first, replace(op, **options), *rest), {"tokens": table})
    sequence = rig.sequence(150)
    [whole] = rig.logits(sequence)
    assert_close(whole, rig.expected(sequence), tolerance(cpu, 3))
    assert not rig.backend.run([rig.scoring(replace(sequence, tokens=[0] * 160))])[0].finite
    for start, stop in pairwise([0, 1, 2, 5, 15, 16, 17, 33, 70, 71, 137, 150]):
        np.testing.assert_array_equal(rig.logits(sequence[start:stop])[0], whole[start:stop])


@pytest.mark.parametrize("window", [0, 21, 530])
def test_attend_across_blocks_of_the_softmax_in_any_chunks(cpu, window):
    first, op, *rest = attention(7, 1, 16, sharpness=6)
    rig = Rig(cpu, (first, replace(op, window=window), *rest))
    sequence = rig.sequence(MAX_POSITIONS)
    [whole] = rig.logits(sequence)
    assert_close(whole, rig.expected(sequence), tolerance(cpu, 3))
    for start, stop in pairwise([0, 505, 511, 512, 513, 530, 533, 547, MAX_POSITIONS]):
        np.testing.assert_array_equal(rig.logits(sequence[start:stop])[0], whole[start:stop])
