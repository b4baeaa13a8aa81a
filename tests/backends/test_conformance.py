"""The `Backend` protocol: steps, the paged cache, adapters and failures."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from multigraft.backends.cuda.backend import CudaBackend
from multigraft.backends.interface import (
    DeviceLostError,
    ModuleDelta,
    SampleSpec,
    Sampling,
)
from multigraft.errors import EngineClosedError
from tests.backends.cuda.targets import HAS_GPU
from tests.backends.forking import run_in_fork
from tests.backends.programs import (
    GPT2,
    LLAMA,
    MAX_POSITIONS,
    VOCAB_SIZE,
    random_adapter,
    random_weight,
)
from tests.backends.rig import Rig, Sequence, assert_close

GREEDY = SampleSpec(Sampling(), VOCAB_SIZE)
POISON = 0

both_families = pytest.mark.parametrize("program", [LLAMA, GPT2], ids=["llama", "gpt2"])
both_block_sizes = pytest.mark.parametrize("block_size", [16, 32])


@pytest.fixture
def tolerance(target):
    if target.dtype == "float32":
        return 5e-5
    # Without rounded activations, what is left is a cached value that rounds the other way.
    return 0.08 if target.rounds_activations else 0.01


def poisoned(target, value=np.nan, **options):
    """A rig in which the token `POISON` has an embedding that is not finite."""
    table = random_weight(LLAMA[0].tokens)
    table[POISON, 5] = value
    return Rig(target, LLAMA, {LLAMA[0].tokens.name: table}, **options)


@both_families
@both_block_sizes
def test_prompts_chunks_and_decodes_share_steps(target, tolerance, program, block_size):
    rig = Rig(target, program, block_size=block_size)
    assert rig.backend.block_size == block_size
    a, b, c, d = (rig.sequence(length) for length in (100, 35, 4, 65))
    rig.check(a[:7], b[:31], c[:1], tolerance=tolerance)
    rig.check(c[1:2], a[7:64], b[31:32], tolerance=tolerance)
    rig.check(b[32:33], d[:64], c[2:3], a[64:99], tolerance=tolerance)
    rig.check(a[99:], b[33:], c[3:], d[64:], tolerance=tolerance)


@both_block_sizes
def test_sequences_share_the_blocks_of_a_prefix(target, tolerance, block_size):
    rig = Rig(target, LLAMA, block_size=block_size)
    first = rig.sequence(70)
    rig.check(first[:66], tolerance=tolerance)
    forks = []
    for shared, length in ((32, 33), (32, 50), (64, 90)):
        own = rig.sequence(length - shared)
        blocks = [first.blocks[0][: shared // block_size] + own.blocks[0]]
        forks.append(Sequence(first.tokens[:shared] + own.tokens, blocks, start=shared))
    rig.check(*forks, first[66:68], tolerance=tolerance)
    rig.check(first[68:], tolerance=tolerance)


def test_first_and_last_blocks_work_and_spare_blocks_are_untouched(target, tolerance):
    rig = Rig(target, LLAMA, kv_cache_memory_bytes=2**20)
    last = rig.backend.cache_size.num_blocks[0] - 1
    other = Sequence(rig.sequence(12).tokens, [[1]])
    rig.check(other[:11], tolerance=tolerance)
    rig.check(Sequence(rig.sequence(32).tokens, [[last, 0, 1]]), tolerance=tolerance)
    rig.check(other[11:], tolerance=tolerance)


def test_batch_of_the_most_rows(target, tolerance):
    rig = Rig(target, LLAMA, max_num_batched_tokens=75)
    assert rig.backend.max_rows == 75
    rig.check(rig.sequence(75), tolerance=tolerance)
    rig.check(*(rig.sequence(1) for _ in range(75)), tolerance=tolerance)


def test_sequence_of_the_greatest_length(target, tolerance):
    rig = Rig(target, GPT2)
    sequence = rig.sequence(MAX_POSITIONS)
    rig.backend.run([rig.seq_input(sequence[:-2])])
    rig.check(sequence[MAX_POSITIONS - 2 :], tolerance=tolerance)


@both_families
def test_only_the_last_rows_get_logits(target, tolerance, program):
    rig = Rig(target, program)
    adapter = random_adapter(program, 3)
    silent, sampled, both = rig.sequence(21), rig.sequence(9, adapter), rig.sequence(18)
    scored = rig.sequence(13, adapter)
    sample_spec = GREEDY._replace(num_logprobs=VOCAB_SIZE)
    batch = [
        rig.seq_input(sampled, sample_specs=[sample_spec]),
        rig.seq_input(silent[:20]),
        rig.scoring(both, 4)._replace(sample_specs=[sample_spec]),
        rig.scoring(scored, 2),
    ]
    one, none, five, two = rig.backend.run(batch)
    assert (none.finite, none.tokens, len(none.scores), two.tokens) == (True, [], 0, [])
    for output, sequence, count in ((one, sampled, 1), (five, both, 5), (two, scored, 2)):
        assert_close(rig.logits_of(output), rig.expected(sequence)[-count:], tolerance)
    assert one.tokens + five.tokens == [rig.logits_of(o)[-1].argmax() for o in (one, five)]
    rig.check(silent[20:], tolerance=tolerance)


@both_families
def test_any_mix_of_adapters_in_a_step(target, tolerance, program):
    rig = Rig(target, program)
    adapters = [
        random_adapter(program, 1, seed=1),
        random_adapter(program, 7, seed=2, dtype=bfloat16),
        random_adapter(program, 150, seed=3, dtype=np.float16),
        random_adapter(program, {"head": 5}, seed=4),
        random_adapter(program, {"v": 3, "1.up": 17}, seed=5),
        random_adapter(program, {"0.q": 33, "0.k": 2, "out": 16, "0.down": 65}, seed=6),
    ]
    choices = [[adapters[i]] if i >= 0 else [] for i in (0, 1, -1, 2, 0, 3, 4, -1, 5, 1)]
    sequences = [rig.sequence(5 + 3 * i, *choice) for i, choice in enumerate(choices)]
    rig.check(*(sequence[:-1] for sequence in sequences), tolerance=tolerance)
    rig.check(*(s[len(s.tokens) - 1 :] for s in reversed(sequences)), tolerance=tolerance)
    for sequence in (s for s in sequences if s.adapters):
        with pytest.raises(AssertionError):
            base = rig.expected(replace(sequence, adapters=()))
            assert_close(base, rig.expected(sequence), 3 * tolerance)


@both_families
def test_blends(target, tolerance, program):
    rig = Rig(target, program)
    a, b = random_adapter(program, 4, seed=1), random_adapter(program, {"v": 9, "head": 2}, seed=2)
    blends = [
        [(a, 1.0), (b, 0.5)],
        [(b, -1.5), (a, 0.25)],
        [(a, 0.7)],
        [(a, 0.0)],
        [(a, 0.5), (a, 0.75)],
        [],
        [(random_adapter(program, 2, seed=seed), 0.3) for seed in range(9)],
    ]
    sequences = [rig.sequence(12, *blend) for blend in blends]
    rig.check(*(sequence[:11] for sequence in sequences), tolerance=tolerance)
    rig.check(*(sequence[11:] for sequence in sequences), tolerance=tolerance)


def test_prepared_adapter_is_a_copy_of_arrays_in_any_layout(target, tolerance):
    rig, modules = Rig(target, LLAMA), random_adapter(LLAMA, 6)
    given = {
        name: ModuleDelta(np.asfortranarray(a), b.repeat(2, axis=1)[:, ::2], scale)
        for name, (a, b, scale, *_) in modules.items()
    }
    prepared = rig.backend.prepare_adapter(given)
    for a, b, *_ in given.values():
        a[:] = b[:] = np.nan
    sequence = rig.sequence(8, modules)
    [output] = rig.backend.run([rig.scoring(sequence)._replace(adapters=[(prepared, 1.0)])])
    assert_close(rig.logits_of(output), rig.expected(sequence), tolerance)


def test_adapters_are_prepared_while_steps_run(target, tolerance):
    rig = Rig(target, LLAMA)
    adapters = [random_adapter(LLAMA, 8 + seed, seed) for seed in range(6)]
    sequence = rig.sequence(20)
    with ThreadPoolExecutor(1) as loader:
        loads = [loader.submit(rig.backend.prepare_adapter, modules) for modules in adapters]
        for modules, load in zip(adapters, loads, strict=True):
            seq_input = rig.scoring(sequence)._replace(adapters=[(load.result(), 1.0)])
            [output] = rig.backend.run([seq_input])
            expected = rig.expected(replace(sequence, adapters=((modules, 1.0),)))
            assert_close(rig.logits_of(output), expected, tolerance)


def test_step_can_run_twice(target, tolerance):
    rig = Rig(target, LLAMA)
    a, b = rig.sequence(41, random_adapter(LLAMA, 5)), rig.sequence(19)
    rig.check(a[:10], b[:17], tolerance=tolerance)
    for _ in range(2):
        rig.check(a[10:40], b[17:18], tolerance=tolerance)
    rig.check(a[40:], b[18:], tolerance=tolerance)


def test_usable_after_fork(target, tolerance):
    rig = Rig(target, LLAMA)
    sequence = rig.sequence(30, random_adapter(LLAMA, 5))
    rig.check(sequence, tolerance=tolerance)

    def in_child():
        if HAS_GPU and isinstance(rig.backend, CudaBackend):
            with pytest.raises(EngineClosedError, match="fork"):
                rig.backend.after_fork()
        else:
            rig.backend.after_fork()
            rig.check(sequence, tolerance=tolerance)

    run_in_fork(in_child)
    rig.check(sequence, tolerance=tolerance)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("fields", [{}, {"sample_specs": [GREEDY]}, {"targets": [1, 2]}], ids=list)
def test_row_that_is_not_finite_fails_alone(target, tolerance, value, fields):
    rig, adapter = poisoned(target, value), random_adapter(LLAMA, 3)
    before, after = rig.sequence(5, adapter), rig.sequence(7, adapter)
    culprits = [rig.sequence([3, POISON, 4], adapter), rig.sequence([3, 4, POISON])]
    batch = [
        rig.scoring(before),
        *(rig.seq_input(s, **fields) for s in culprits),
        rig.scoring(after),
    ]
    outputs = rig.backend.run(batch)
    assert [output.finite for output in outputs] == [True, False, False, True]
    assert_close(rig.logits_of(outputs[0]), rig.expected(before), tolerance)
    assert_close(rig.logits_of(outputs[3]), rig.expected(after), tolerance)


@pytest.mark.parametrize(
    ("module", "sample_specs"),
    [("0.k", []), ("1.k", []), ("1.v", []), ("1.gate", [GREEDY]), ("head", [GREEDY])],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_adapter_that_gives_nan_fails_alone(target, tolerance, module, sample_specs):
    rig, bad = Rig(target, LLAMA), random_adapter(LLAMA, {module: 3})
    bad[module].b[-1, 1] = np.nan
    bystander = rig.sequence(9, random_adapter(LLAMA, 3))
    batch = [rig.seq_input(rig.sequence(6, bad), sample_specs=sample_specs), rig.scoring(bystander)]
    failed, spared = rig.backend.run(batch)
    assert not failed.finite
    assert_close(rig.logits_of(spared), rig.expected(bystander), tolerance)
    rig.check(rig.sequence(15), tolerance=tolerance)


@both_block_sizes
def test_stale_nan_in_reused_blocks_does_not_leak(target, tolerance, block_size):
    rig = poisoned(target, block_size=block_size)
    dirty = rig.sequence([POISON] * 96)
    [output] = rig.backend.run([rig.seq_input(dirty)])
    assert not output.finite
    clean = Sequence(rig.sequence(70).tokens, dirty.blocks)
    for start, stop in [(0, 1), (1, 2), (2, 15), (15, 17), (17, 33), (33, 34), (34, 69)]:
        rig.check(clean[start:stop], tolerance=tolerance)


MALFORMED = {
    "logits and hidden states": lambda backend: {"num_hidden": 1},
    "too many hidden states": lambda backend: {"num_hidden": 3, "sample_specs": []},
    "negative hidden states": lambda backend: {"num_hidden": -1, "sample_specs": []},
    "negative token": lambda backend: {"tokens": [1, -1]},
    "token past the vocabulary": lambda backend: {"tokens": [VOCAB_SIZE, 1]},
    "token past 32 bits": lambda backend: {"tokens": [2**32 + 1, 1]},
    "no tokens": lambda backend: {"tokens": []},
    "negative start": lambda backend: {"start": -1},
    "start past the length": lambda backend: {"start": MAX_POSITIONS - 1, "blocks": [range(41)]},
    "negative block": lambda backend: {"blocks": [[-1]]},
    "block past the cache": lambda backend: {"blocks": [backend.cache_size.num_blocks]},
    "no blocks": lambda backend: {"blocks": [[]]},
    "too few blocks": lambda backend: {"start": backend.block_size - 1},
    "too many rows": lambda backend: {"tokens": [1] * backend.max_rows, "blocks": [[0, 1]]},
    "too many targets": lambda backend: {"targets": [1, 2]},
    "negative target": lambda backend: {"targets": [-1]},
    "target past the vocabulary": lambda backend: {"targets": [VOCAB_SIZE]},
    "adapter that was not prepared": lambda backend: {"adapters": [(object(), 1.0)]},
    "adapter that is None": lambda backend: {"adapters": [(None, 1.0)]},
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_work_raises_and_leaves_the_back_end_usable(target, tolerance, fault):
    rig = Rig(target, GPT2, max_num_batched_tokens=32)
    bystander = Sequence([5, 6, 7, 8], [[50]])
    rig.check(bystander[:3], tolerance=tolerance)
    good = rig.seq_input(Sequence([1, 2], [[0]]), sample_specs=[GREEDY])
    with pytest.raises(Exception) as caught:
        rig.backend.run(
            [rig.seq_input(bystander[3:]), good._replace(**MALFORMED[fault](rig.backend))]
        )
    assert not isinstance(caught.value, DeviceLostError)
    rig.check(bystander[3:], tolerance=tolerance)
    assert rig.backend.run([good])[0].finite
