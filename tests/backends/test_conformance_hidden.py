"""The `Backend` protocol: rows that give their final hidden states in place of logits."""

from dataclasses import replace

import numpy as np
import pytest

from multigraft.backends.interface import SampleSpec, Sampling
from multigraft.model.program import build_program
from tests.backends import programs
from tests.backends.programs import VOCAB_SIZE, random_adapter
from tests.backends.rig import Rig, assert_close
from tests.backends.test_conformance import tolerance  # noqa: F401 (a fixture)

SCORED = SampleSpec(Sampling(), VOCAB_SIZE, num_logprobs=VOCAB_SIZE)
DENSE, HYBRID, SHARED_KV = (
    build_program(programs._with_layers(*layers))
    for layers in (
        [(programs._ATTENTION, programs._MLP)],
        [(programs._ATTENTION,), (programs._DELTA_NET, programs._EXPERTS)],
        [(programs._LOCAL,), (replace(programs._LOCAL, kv_layer=0),)],
    )
)


def test_hidden_states_share_steps_with_samples_and_targets(target, tolerance):  # noqa: F811
    rig, adapter = Rig(target, DENSE), random_adapter(DENSE, {"v": 3, "down": 2, "head": 2})
    whole, last = rig.sequence(6, adapter), rig.sequence(4)
    sampled, scored, silent = rig.sequence(3), rig.sequence(4, adapter), rig.sequence(2)
    batch = [
        rig.seq_input(whole[:4], num_hidden=3),
        rig.seq_input(sampled, sample_specs=[SCORED]),
        rig.seq_input(silent),
        rig.seq_input(last, num_hidden=1),
        rig.scoring(scored, 2),
    ]
    three, sample, none, one, scores = rig.backend.run(batch)
    [rest] = rig.backend.run([rig.seq_input(whole[4:], num_hidden=2)])
    # The first step's results are read after the second, which must have left them as they were.
    for output, sequence, count in ((three, whole[:4], 3), (one, last, 1), (rest, whole, 2)):
        rig.check_hidden(output, sequence, count, tolerance)
    assert_close(rig.logits_of(sample), rig.expected(sampled)[-1:], tolerance)
    assert_close(rig.logits_of(scores), rig.expected(scored)[-2:], tolerance)
    assert sample.hidden is none.hidden is scores.hidden is None


@pytest.mark.parametrize("program", [HYBRID, SHARED_KV], ids=["hybrid", "shared KV"])
def test_chunks_of_models_with_more_after_the_select(exact_target, program):
    rig = Rig(exact_target, program)
    text, other = rig.sequence(24, random_adapter(program, {"out": 2})), rig.sequence(2)
    for index, (part, count) in enumerate([(text[:4], 2), (text[4:], 18)]):
        step = other[index : index + 1]
        scores, output = rig.backend.run([rig.scoring(step), rig.seq_input(part, num_hidden=count)])
        rig.check_hidden(output, part, count, 1e-4)
        assert_close(rig.logits_of(scores), rig.expected(step), 1e-4)


def test_every_row_of_the_largest_step(exact_target):
    program = build_program(programs._with_layers((programs._MLP,)))
    rig = Rig(exact_target, program, max_num_batched_tokens=300, max_num_seqs=2)
    text = rig.sequence(300)
    [output] = rig.backend.run([rig.seq_input(text, num_hidden=300)])
    rig.check_hidden(output, text, 300, 5e-5)


def test_hidden_states_that_are_not_finite_fail_alone(exact_target):
    rig, texts = Rig(exact_target, DENSE), []
    for module in ("0.v", "0.down", "head"):  # before the `Select`, after it, and never run
        bad = random_adapter(DENSE, {module: 1})
        bad[module].b[-1] = np.nan
        texts.append(rig.sequence(2, bad))
    outputs = rig.backend.run([rig.seq_input(text, num_hidden=1) for text in texts])
    assert [output.finite for output in outputs] == [False, False, True]
    rig.check_hidden(outputs[2], texts[2], 1, 5e-5)
