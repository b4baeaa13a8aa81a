"""The `Backend` protocol: the ops of other families, and adapters that are more than LoRA."""

from dataclasses import replace

import numpy as np
import pytest

from multigraft.backends.interface import ModuleDelta, Rows, SampleSpec, Sampling
from multigraft.model.ops import Norm, NormHeads
from multigraft.model.program import projections
from tests.backends.programs import GEMMA, GPT2, LLAMA, MIXTURE, MPT, VOCAB_SIZE, random_adapter
from tests.backends.rig import Rig, Sequence, assert_close

PROGRAMS = {"gemma": GEMMA, "mpt": MPT, "mixture": MIXTURE}
HIDDEN_SIZE = LLAMA[0].dst.width


@pytest.fixture
def tolerance(target):
    return 5e-5 if target.dtype == "float32" else 0.08 if target.rounds_activations else 0.02


def noise(seed, *shape, size=1.0):
    return np.float32(size * np.random.default_rng(seed).standard_normal(shape))


def some_rows(indices, inputs, size):
    return Rows(np.int32(indices), noise(len(indices), len(indices), inputs, size=size))


def dora(program):
    return {
        name: change._replace(gain=1 + noise(i, len(change.b), size=0.3))
        for i, (name, change) in enumerate(random_adapter(program, 5).items())
    }


def biases(program):
    sizes = {name: part.weight.shape[0] for name, part in projections(program).items()}
    sizes |= {op.weight.module: op.weight.shape[0] for op in norms_of(program)}
    return {
        name: ModuleDelta(bias=noise(i, n, size=0.3)) for i, (name, n) in enumerate(sizes.items())
    }


def ia3(program):
    inputs = projections(program)["0.down"].weight.shape[1]
    return {
        "0.down": ModuleDelta(input_gain=1 + noise(1, inputs, size=0.5)),
        "1.out": ModuleDelta(gain=1 + noise(2, HIDDEN_SIZE, size=0.5)),
    }


def trained_norms(program):
    return {
        op.weight.module: ModuleDelta(gain=1 + noise(i, *op.weight.shape, size=0.3))
        for i, op in enumerate(norms_of(program))
    }


def trained_rows(program):
    return {
        "tokens": ModuleDelta(rows=some_rows(range(0, VOCAB_SIZE, 2), HIDDEN_SIZE, 1)),
        "head": ModuleDelta(rows=some_rows([3, 4, 100], HIDDEN_SIZE, 1)),
        "0.out": ModuleDelta(
            rows=some_rows([70], projections(program)["0.out"].weight.shape[1], 1)
        ),
    }


def embedding_lora(program):
    tables = filter(None, (program[0].tokens, program[0].positions))
    return {
        table.module: ModuleDelta(noise(1, 3, table.shape[0]), noise(2, HIDDEN_SIZE, 3), 0.4)
        for table in tables
    }


def embedding_dora(program):
    gain = 1 + noise(3, HIDDEN_SIZE, size=0.3)
    return {name: change._replace(gain=gain) for name, change in embedding_lora(program).items()}


def norms_of(program):
    return [op for op in program if isinstance(op, Norm | NormHeads)]


ADDITIVE = [biases, trained_rows, embedding_lora]
KINDS = [*ADDITIVE, dora, ia3, trained_norms, embedding_dora]


@pytest.mark.parametrize("family", PROGRAMS)
def test_families(target, tolerance, family):
    program = PROGRAMS[family]
    if family == "mixture":
        target, tolerance = target._replace(dtype="float32", rounds_activations=False), 5e-5
    rig = Rig(target, program)
    adapters = random_adapter(program, 3, seed=1), random_adapter(program, 9, seed=2)
    a, b, c = rig.sequence(100), rig.sequence(60, adapters[0]), rig.sequence(4, *adapters)
    rig.check(a[:7], b[:57], c[:2], tolerance=tolerance)
    rig.check(c[2:3], a[7:99], b[57:58], tolerance=tolerance)
    rig.check(a[99:], b[58:59], c[3:], tolerance=tolerance)


def test_experts_at_the_precision_of_the_target(target, tolerance):
    """With every expert chosen, rounding cannot change the choice."""
    program = tuple(
        replace(op, top_k=5, normalize=False) if hasattr(op, "top_k") else op for op in MIXTURE
    )
    rig = Rig(target, program)
    rig.check(rig.sequence(9), rig.sequence(5, dora(program)), tolerance=tolerance)


def test_blocks_behind_every_window_are_not_read(exact_target):
    rig = Rig(exact_target, MIXTURE)
    spoiler = random_adapter(MIXTURE, {"0.k": 1, "0.v": 1})
    for change in spoiler.values():
        change.b[:] = np.nan
    dirty, sequence = rig.sequence(16, spoiler), rig.sequence(100)
    outputs = rig.backend.run([rig.seq_input(dirty), rig.seq_input(sequence[:80])])
    assert [output.finite for output in outputs] == [False, True]
    # The token at 80 sees the 33 positions from 48 on.
    freed = replace(sequence, blocks=[dirty.blocks[0] * 3 + sequence.blocks[0][3:]])
    rig.check(freed[80:81], tolerance=5e-5)
    rig.check(freed[81:], tolerance=5e-5)


def test_router_that_gives_nan_fails_alone(target):
    rig, bad = Rig(target, MIXTURE), random_adapter(MIXTURE, {"1.router": 2})
    bad["1.router"].b[3] = np.nan
    sample_spec = SampleSpec(Sampling(), VOCAB_SIZE)
    batch = [
        rig.seq_input(rig.sequence(5, bad), sample_specs=[sample_spec]),
        rig.seq_input(rig.sequence(5), sample_specs=[sample_spec]),
    ]
    assert [output.finite for output in rig.backend.run(batch)] == [False, True]


@pytest.mark.parametrize("program", [GPT2, GEMMA], ids=["gpt2", "gemma"])
def test_every_kind_of_change_in_one_step(target, tolerance, program):
    rig = Rig(target, program)
    sequences = [rig.sequence(8, kind(program)) for kind in KINDS]
    for sequence in sequences:
        with pytest.raises(AssertionError):
            base = rig.expected(replace(sequence, adapters=()))
            assert_close(base, rig.expected(sequence), 3 * tolerance)
    blend = [(kind(program), 0.5 - i) for i, kind in enumerate(ADDITIVE)]
    sequences += [rig.sequence(8), rig.sequence(8, random_adapter(program, 2), *blend)]
    rig.check(*(sequence[:7] for sequence in sequences), tolerance=tolerance)
    rig.check(*(sequence[7:] for sequence in sequences), tolerance=tolerance)


@pytest.mark.parametrize("size", [VOCAB_SIZE - 9, VOCAB_SIZE + 2, VOCAB_SIZE + 150])
def test_vocabulary_of_an_adapter(target, tolerance, size):
    rig, width = Rig(target, LLAMA), max(size, VOCAB_SIZE)
    added = [7, *range(VOCAB_SIZE, size)]
    head = ModuleDelta(noise(1, 2, HIDDEN_SIZE, size=0.1), noise(2, width, 2), 0.5)
    adapter = {
        "tokens": ModuleDelta(rows=some_rows(added, HIDDEN_SIZE, 1)),
        "head": head._replace(rows=some_rows(added, HIDDEN_SIZE, 0.1)),
    }
    own, other = rig.sequence([5, size - 1, 7, size - 2], adapter), rig.sequence(3)
    sample_spec = SampleSpec(Sampling(logit_bias=((size - 1, 50.0),)), size, num_logprobs=size)
    fields = {"targets": [size - 1] * 3, "num_target_logprobs": size, "target_vocab_size": size}
    mine, plain = rig.backend.run(
        [rig.seq_input(own, sample_specs=[sample_spec], **fields), rig.scoring(other)]
    )
    assert mine.tokens == [size - 1]
    assert_close(rig.logits_of(mine, size), rig.expected(own, size), tolerance)
    assert_close(rig.logits_of(plain), rig.expected(other), tolerance)
    with pytest.raises(ValueError):
        rig.backend.run([rig.seq_input(Sequence([width + 1], [[0]]))])
