"""On the CPU, neighbours, chunks, blocks and threads do not change a single bit."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from multigraft.backends.interface import SampleSpec, Sampling
from tests.backends.programs import (
    GEMMA,
    GPT2,
    HYBRIDS,
    LLAMA,
    MIXTURE,
    MPT,
    VOCAB_SIZE,
    random_adapter,
)
from tests.backends.rig import Rig

LENGTH = 150
TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, LENGTH).tolist()


@pytest.fixture(
    params=[LLAMA, GPT2, GEMMA, MPT, MIXTURE], ids=["llama", "gpt2", "gemma", "mpt", "mixture"]
)
def program(request):
    return request.param


@pytest.fixture
def adapters(program):
    return [random_adapter(program, rank, seed=rank) for rank in (1, 7, 40)]


@pytest.fixture(params=[0, 1, 3], ids=["base", "adapter", "blend"])
def blend(request, adapters):
    return [(adapters[i], 0.7) for i in (1, 2, 0)[: request.param]]


@pytest.fixture
def alone(cpu, program, blend):
    rig = Rig(cpu, program, num_threads=1)
    return rig.logits(rig.sequence(TOKENS, *blend))[0]


def test_chunks_and_block_sizes(cpu, program, blend, alone):
    for block_size, cuts in [(16, range(LENGTH + 1)), (32, [0, 1, 3, 16, 23, 64, 65, 137, LENGTH])]:
        rig = Rig(cpu, program, block_size=block_size, num_threads=1)
        sequence = rig.sequence(TOKENS, *blend)
        chunks = [rig.logits(sequence[start:stop])[0] for start, stop in pairwise(cuts)]
        np.testing.assert_array_equal(np.vstack(chunks), alone)


@pytest.mark.parametrize("num_threads", [1, 2, 5, 64])
def test_neighbours_and_threads(cpu, program, adapters, blend, alone, num_threads):
    rig = Rig(cpu, program, num_threads=num_threads)
    sequence = rig.sequence(TOKENS, *blend)
    # Neighbours use the same adapters in other orders, so grouping must not reorder a blend's sum.
    others = [rig.sequence(1 + i % 5, *(adapters[::-1] * 2)[i % 3 : i % 7]) for i in range(40)]
    for place, (start, stop) in zip((40, 0, 17), pairwise([0, 100, 101, LENGTH]), strict=True):
        batch = [rig.seq_input(other) for other in others]
        batch.insert(place, rig.scoring(sequence[start:stop]))
        logits = rig.logits_of(rig.backend.run(batch)[place])
        np.testing.assert_array_equal(logits, alone[start:stop])


def test_rows_that_need_no_logits(cpu, program, blend, alone):
    rig = Rig(cpu, program)
    sequence = rig.sequence(TOKENS, *blend)
    rig.backend.run([rig.seq_input(sequence[:90])])
    [output] = rig.backend.run([rig.scoring(sequence[90:], 1)])
    np.testing.assert_array_equal(rig.logits_of(output), alone[-1:])


@pytest.mark.parametrize("name", HYBRIDS)
def test_hybrids_among_neighbours_in_chunks_and_from_snapshots(cpu, name):
    program = HYBRIDS[name]
    adapters = [random_adapter(program, rank, seed=rank) for rank in (1, 7)]
    rig = Rig(cpu, program, num_threads=1)
    [alone] = rig.logits(rig.sequence(TOKENS, *adapters))

    rig = Rig(cpu, program, num_threads=5, block_size=32)
    sequence = rig.sequence(TOKENS, *adapters)
    others = [rig.sequence(1 + i % 5, *(adapters[::-1] * 2)[i % 2 : i % 4]) for i in range(12)]
    for place, (start, stop) in enumerate(pairwise([0, 1, 3, 4, 17, 130, 131])):
        batch = [rig.seq_input(other) for other in others[place:]]
        batch.insert(place, rig.scoring(sequence[start:stop], 20))
        for _ in range(2):
            logits = rig.logits_of(rig.backend.run(batch)[place])
            np.testing.assert_array_equal(logits, alone[start:stop][-20:])

    has_state = rig.backend.cache_size.num_slots > 0
    slots = {position: rig.slot() for position in (132, 133, 144) if has_state}
    [output] = rig.backend.run(
        [rig.scoring(sequence[131:])._replace(state_writes=[*slots.items()])]
    )
    np.testing.assert_array_equal(rig.logits_of(output), alone[131:])
    for position, slot in slots.items():
        [logits] = rig.logits(replace(sequence, start=position, slots={position: slot}))
        np.testing.assert_array_equal(logits, alone[position:])


@pytest.mark.parametrize("name", ["llama", *HYBRIDS])
def test_hidden_states_among_neighbours_and_in_chunks(cpu, name):
    program = HYBRIDS.get(name, LLAMA)
    adapter = random_adapter(program, 7)
    rig = Rig(cpu, program, num_threads=1)
    [alone] = rig.backend.run([rig.seq_input(rig.sequence(TOKENS, adapter), num_hidden=LENGTH)])
    [logits] = rig.logits(rig.sequence(TOKENS[:5], adapter))

    rig = Rig(cpu, program, num_threads=3, block_size=32)
    sequence, scored = rig.sequence(TOKENS, adapter), rig.sequence(TOKENS[:5], adapter)
    other = rig.sequence(4)
    for start, stop, count in [(0, 1, 1), (1, 40, 3), (40, 149, 109), (149, 150, 1)]:
        own = rig.seq_input(sequence[start:stop], num_hidden=count)
        _, output, neighbour = rig.backend.run(
            [rig.seq_input(other, num_hidden=2), own, rig.scoring(scored)]
        )
        np.testing.assert_array_equal(output.hidden, alone.hidden[stop - count : stop])
        np.testing.assert_array_equal(rig.logits_of(neighbour), logits)


def test_draws(cpu, program):
    def draw_among(num_others, num_threads):
        rig = Rig(cpu, program, num_threads=num_threads, logprobs_mode="processed_logprobs")
        sample_spec = SampleSpec(Sampling(temperature=3, top_p=0.9), VOCAB_SIZE, 0.6, 20)
        sequences = [rig.sequence(TOKENS[:9]), *(rig.sequence(2) for _ in range(num_others))]
        output = rig.backend.run(
            [rig.seq_input(s, sample_specs=[sample_spec]) for s in reversed(sequences)]
        )[-1]
        [scores] = output.scores
        return output.tokens, scores.value, list(scores.top_tokens), list(scores.top_values)

    assert draw_among(0, 1) == draw_among(0, 5) == draw_among(30, 2)
