"""The `Backend` protocol: several samples of one input, and what a rejected draft leaves behind."""

from dataclasses import replace

import numpy as np
import pytest

from multigraft.backends.interface import NO_TOKEN, SampleSpec, Sampling
from multigraft.model.program import build_program
from tests.backends import programs
from tests.backends.interpreter import sample
from tests.backends.programs import HYBRIDS, VOCAB_SIZE, random_adapter, random_weight
from tests.backends.rig import Rig, assert_close

POISON = 0
# Every kind of cache, and no experts, whose choice a rounding could change.
MIXED = build_program(
    programs._with_layers(
        (replace(programs._ATTENTION, window=5), programs._DELTA_NET),
        (programs._ATTENTION, *programs._NEMOTRON.layers[0]),
    )
)
PENALIZED = Sampling(frequency_penalty=0.7, temperature=1.5, top_k=30)


def poisoned(target, program):
    table = random_weight(program[0].tokens)
    table[POISON] = np.nan
    return Rig(target, program, {program[0].tokens.name: table}, num_threads=1)


def spec_after(tokens):
    """No two positions agree in their history, their mask or their random number."""
    rng = np.random.default_rng(len(tokens))
    allowed = rng.bytes(VOCAB_SIZE // 8 + 1) * (len(tokens) % 2)
    return SampleSpec(
        PENALIZED, VOCAB_SIZE, rng.random(), VOCAB_SIZE, tokens, 3, tokens[-1:], allowed
    )


def drafted(sequence, start, tokens):
    return replace(sequence, tokens=[*sequence.tokens[:start], *tokens], start=start)


def verifying(rig, sequence, num_targets=0):
    """An input that scores its first rows and samples the rest, and keeps the state after each."""
    ends = range(sequence.start + 1, len(sequence.tokens) + 1)
    seq_input = rig.scoring(sequence, num_targets)
    if seq_input.state_writes:
        sequence.slots.update({end: rig.slot() for end in ends[:-1]})
        seq_input = seq_input._replace(state_writes=[(end, sequence.slots[end]) for end in ends])
    specs = [spec_after(sequence.tokens[:end]) for end in ends[num_targets:]]
    return seq_input._replace(sample_specs=specs)


def verify(rig, *sequences, num_targets=0, tolerance=1e-4):
    batch = [verifying(rig, sequence, num_targets) for sequence in sequences]
    for sequence, seq_input, output in zip(sequences, batch, rig.backend.run(batch), strict=True):
        logits = rig.logits_of(output)
        assert_close(logits, rig.expected(sequence), tolerance)
        rows = zip(logits[num_targets:], seq_input.sample_specs, strict=True)
        assert output.tokens == [sample(row, spec, "raw_logits")[0] for row, spec in rows]


def test_each_row_is_sampled_and_a_rejected_draft_leaves_no_trace(target):
    rig = poisoned(target, MIXED)
    tolerance = 1e-4 if target.dtype == "float32" else 0.15
    sequence, other = rig.sequence(22, random_adapter(MIXED, {"v": 3})), rig.sequence(1)
    rig.backend.run([rig.seq_input(sequence[:12])])
    wrong = drafted(sequence, 12, [*sequence.tokens[12:14], 5, 6, 7, 8])
    verify(rig, wrong, other, tolerance=tolerance)
    spoiled = verifying(rig, drafted(sequence, 14, [sequence.tokens[14], *[POISON] * 6]))
    assert not rig.backend.run([spoiled])[0].finite
    verify(rig, sequence[14:18], num_targets=2, tolerance=tolerance)


def test_rows_after_one_with_no_token_are_sampled(exact_target):
    rig = Rig(exact_target, build_program(programs._with_layers((programs._ATTENTION,))))
    sequence, greedy = rig.sequence(5), SampleSpec(Sampling(), VOCAB_SIZE)
    specs = [greedy, greedy._replace(allowed=bytes(VOCAB_SIZE)), greedy._replace(vocab_size=9)]
    [output] = rig.backend.run([rig.seq_input(sequence, sample_specs=specs)])
    first, _, last = rig.expected(sequence)[2:]
    assert output[:2] == (True, [first.argmax(), NO_TOKEN, last[:9].argmax()])
    assert not output.scores
    with pytest.raises(ValueError, match=r"logits|tokens"):
        rig.backend.run([rig.seq_input(sequence[:2], sample_specs=specs)])


@pytest.mark.parametrize("program", [MIXED, HYBRIDS["gemma4"]], ids=["mixed", "gemma4"])
def test_on_a_cpu_drafts_change_no_bit(cpu, program):
    rig = poisoned(cpu, program)
    alone = rig.sequence(60, random_adapter(program, 3))
    outputs = [rig.backend.run([verifying(rig, alone[at : at + 1])])[0] for at in range(40)]
    sequence, start = rig.sequence(alone.tokens, *alone.adapters), 0
    for count, num_rejected in [(2, 3), (1, 17), (3, 1), (7, 0), (4, 2), (17, 9), (6, 0)]:
        spoiled = verifying(rig, drafted(sequence, start, [POISON] * 20))
        assert not rig.backend.run([spoiled])[0].finite
        kept = slice(start, start + count)
        step = drafted(sequence, start, alone.tokens[kept] + [5] * num_rejected)
        [output] = rig.backend.run([verifying(rig, step)])
        assert output.tokens[:count] == [each.tokens[0] for each in outputs[kept]]
        assert output.scores[:count] == [each.scores[0] for each in outputs[kept]]
        start += count
