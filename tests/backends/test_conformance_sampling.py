"""The `Backend` protocol: sampling and scores, on logits that every precision holds exactly."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from multigraft.backends.interface import NO_TOKEN, SampleSpec, Sampling
from multigraft.model.operands import Buffer, Projection, Weight
from multigraft.model.ops import Activate, Embed, Linear, Select
from tests.backends.interpreter import process, sample, score
from tests.backends.rig import Rig

MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
SIZE = 203
LAST_UNIFORM = np.nextafter(1, 0)


def random_logits(num_rows, size=SIZE, spread=2):
    """Rounded to bfloat16, which also makes ties common."""
    logits = spread * np.random.default_rng(size).standard_normal((num_rows, size))
    return logits.astype(bfloat16).astype(np.float32)


def rig_with(target, logits, mode):
    """A rig in which token i has the logits of row i."""
    num_rows, size = logits.shape
    x, one_hot = Buffer("x", num_rows), Buffer("one_hot", num_rows, narrow=True)
    program = (
        Embed(x, Weight("identity", (num_rows, num_rows))),
        Select((x,)),
        Activate(x, one_hot, "relu"),
        Linear(
            one_hot, Buffer("logits", size), (Projection("head", Weight("head", logits.T.shape)),)
        ),
    )
    return Rig(target, program, {"head": np.ascontiguousarray(logits.T)}, logprobs_mode=mode)


def assert_same_scores(found, expected):
    assert (found.rank, list(found.top_tokens)) == (expected.rank, expected.top_tokens)
    values = [expected.value, *expected.top_values]
    np.testing.assert_allclose([found.value, *found.top_values], values, rtol=2e-6, atol=1e-5)


def check_draws(target, logits, sample_specs, mode="processed_logprobs"):
    """Sample every spec in one step, each on the next row of `logits`, and return the tokens."""
    rig = rig_with(target, logits, mode)
    rows = [index % len(logits) for index in range(len(sample_specs))]
    batch = [
        rig.seq_input(rig.sequence([r]), sample_specs=[sample_spec])
        for r, sample_spec in zip(rows, sample_specs, strict=True)
    ]
    outputs = rig.backend.run(batch)
    for row, sample_spec, output in zip(rows, sample_specs, outputs, strict=True):
        token, scores = sample(logits[row], sample_spec, mode)
        assert (output.finite, output.tokens) == (True, [token]), sample_spec
        if token != NO_TOKEN:
            assert len(output.scores) == (scores is not None)
        if scores is not None:
            assert_same_scores(output.scores[0], scores)
    return [output.tokens[0] for output in outputs]


def mask(tokens, size=SIZE):
    return np.packbits(np.isin(np.arange(size), tokens), bitorder="little").tobytes()


# Tokens that only the prompt has, that only the output has, that both have, and repeats.
HISTORY = {
    "history": [*range(0, 120, 2), 8, 8, *range(0, SIZE, 3), 9, 9, 9],
    "num_prompt_tokens": 62,
}
BIAS = ((0, 4.0), (9, 3.25), (77, -100.0), (SIZE - 1, 2.5))
PENALTIES = {"repetition_penalty": 1.37, "frequency_penalty": 0.25, "presence_penalty": 0.5}
CASES = {
    "plain": ({}, {}),
    "logit_bias": ({"logit_bias": BIAS}, {}),
    "repetition": ({"repetition_penalty": 1.37}, HISTORY),
    "repetition below 1": ({"repetition_penalty": 0.731}, HISTORY),
    "frequency": ({"frequency_penalty": 0.75}, HISTORY),
    "presence": ({"presence_penalty": -1.5}, HISTORY),
    "min_p": ({"min_p": 0.05}, {}),
    "min_p of 1": ({"min_p": 1.0}, {}),
    "top_k": ({"top_k": 40}, {}),
    "top_k of 1": ({"top_k": 1}, {}),
    "top_k past the vocabulary": ({"top_k": 10 * SIZE}, {}),
    "top_p": ({"top_p": 0.9}, {}),
    "top_p near 0": ({"top_p": 1e-9}, {}),
    "min_p then top_p": ({"min_p": 0.1, "top_p": 0.7}, {}),
    "top_k then top_p": ({"top_k": 9, "top_p": 0.7}, {}),
    "banned": ({}, {"banned": [*range(0, SIZE, 2), 0]}),
    "allowed": ({"top_k": 9}, {"allowed": mask([0, 7, 8, 63, 64, SIZE - 1])}),
    "vocab_size": ({"logit_bias": BIAS, **PENALTIES}, {"vocab_size": 67, **HISTORY}),
    "vocab_size of 1": ({}, {"vocab_size": 1}),
    "all at once": (
        {"logit_bias": BIAS, **PENALTIES, "min_p": 0.002, "top_k": 30, "top_p": 0.95},
        {"banned": [0, 5], "allowed": mask(range(190)), "vocab_size": 197, **HISTORY},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_field_in_each_mode(target, case):
    settings, fields = CASES[case]
    uniforms = np.random.default_rng(0).random(24).tolist()
    sample_specs = [
        SampleSpec(Sampling(temperature=temperature, **settings), SIZE, uniform)._replace(**fields)
        for temperature, uniform in zip([0, 0.6, 1, 1.9] * 6, uniforms, strict=True)
    ]
    sample_specs = [
        sample_spec._replace(num_logprobs=count)
        for sample_spec, count in zip(sample_specs, [-1, 0, 5] + [SIZE] * 21, strict=True)
    ]
    for mode in MODES:
        check_draws(target, random_logits(7), sample_specs, mode)


def test_draws_of_every_kind_share_a_step(target):
    sample_specs = [
        SampleSpec(Sampling(temperature=temperature, **settings), SIZE, 0.4, 3)._replace(**fields)
        for settings, fields in CASES.values()
        for temperature in (0, 0.8)
    ]
    check_draws(target, random_logits(7), sample_specs)


@pytest.mark.parametrize("size", [2, 15, 17, 64, 1000, 5003])
def test_vocabularies_of_odd_sizes(target, size):
    cuts = [{}, {"top_p": 0.8}, {"top_k": size // 2}, {"min_p": 0.01}]
    sample_specs = [
        SampleSpec(Sampling(temperature=1.1, **cut), size, 0.77, min(size, 20)) for cut in cuts
    ]
    check_draws(target, random_logits(3, size), [*sample_specs, SampleSpec(Sampling(), size, 0, 1)])


def test_uniforms_give_each_token_its_share(target):
    logits = np.float32([[0, 1, -1, 0.5, 2]])
    sample_specs = [SampleSpec(Sampling(temperature=1), 5, (i + 0.5) / 200) for i in range(200)]
    counts = np.bincount(check_draws(target, logits, sample_specs))
    np.testing.assert_allclose(counts, 200 * np.exp(logits[0]) / np.exp(logits).sum(), atol=1)


@pytest.mark.parametrize("cut", [{"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.02}], ids=str)
def test_extreme_uniforms_take_the_first_and_last_kept_tokens(target, cut):
    logits, sample_spec = random_logits(1), SampleSpec(Sampling(temperature=1, **cut), SIZE)
    kept = np.flatnonzero(np.isfinite(process(logits[0], sample_spec)))
    assert 0 < kept[0] < kept[-1] < SIZE - 1
    sample_specs = [sample_spec, sample_spec._replace(uniform=LAST_UNIFORM)]
    assert check_draws(target, logits, sample_specs) == [kept[0], kept[-1]]


def test_ties(target):
    logits = np.zeros((1, SIZE), np.float32)
    logits[0, [21, 37, 150]] = 9
    cuts = [{"top_k": 1}, {"top_k": 2}, {"top_p": 0.1}, {"min_p": 1.0}]
    sample_specs = [SampleSpec(Sampling(temperature=1, **cut), SIZE, 0.9, 5) for cut in cuts]
    greedy = SampleSpec(Sampling(), SIZE, 0.9, 5)
    assert check_draws(target, logits, [greedy, *sample_specs]) == [21, 150, 150, 150, 150]


@pytest.mark.parametrize(("spread", "temperature"), [(300, 1), (2, 1e-5), (2, 1e4)])
def test_extreme_logits_and_temperatures(target, spread, temperature):
    cuts = [{}, {"top_p": 0.9}, {"top_k": 3}]
    sample_specs = [
        SampleSpec(Sampling(temperature=temperature, **cut), SIZE, 0.6, 3) for cut in cuts
    ]
    check_draws(target, random_logits(3, spread=spread), sample_specs, "raw_logprobs")


@pytest.mark.parametrize("mode", MODES)
def test_limits_that_leave_no_token(target, mode):
    limits = [
        {"banned": range(SIZE)},
        {"allowed": mask([])},
        {"allowed": mask([3, 70]), "banned": [70, 3]},
        {"allowed": mask([100]), "vocab_size": 100},
        {"allowed": mask([3, 70]), "banned": [3]},
    ]
    sample_specs = [
        SampleSpec(sampling, SIZE, 0.5, 2)._replace(**limit)
        for limit in limits
        for sampling in (Sampling(), Sampling(temperature=1, top_k=3, top_p=0.5))
    ]
    assert check_draws(target, random_logits(2), sample_specs, mode) == [NO_TOKEN] * 8 + [70, 70]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("num_top", [0, 6])
def test_targets_are_scored_on_unprocessed_logits(target, mode, num_top):
    logits, targets = random_logits(6), [0, SIZE - 1, 77]
    rig = rig_with(target, logits, mode)
    sample_spec = SampleSpec(
        Sampling(logit_bias=BIAS, temperature=0.5, top_k=4), SIZE, 0.3, 2, banned=[0]
    )
    sequence = rig.sequence([5, 4, 3, 2, 1, 0])
    seq_input = rig.seq_input(
        sequence, sample_specs=[sample_spec], targets=targets, num_target_logprobs=num_top
    )
    [output] = rig.backend.run([seq_input])
    token, sampled = sample(logits[0], sample_spec, mode)
    expected = [score(logits[3 - i], wanted, num_top, mode) for i, wanted in enumerate(targets)]
    assert output.tokens == [token]
    for found, scores in zip(output.scores, [*expected, sampled], strict=True):
        assert_same_scores(found, scores)


@pytest.mark.parametrize("token", [-1, SIZE, 2**31 - 1])
@pytest.mark.parametrize("field", ["logit_bias", "history", "banned"])
def test_draw_that_names_no_token_raises(target, field, token):
    logits = random_logits(2)
    rig, good = rig_with(target, logits, "raw_logits"), SampleSpec(Sampling(), SIZE)
    bad = {
        "logit_bias": SampleSpec(Sampling(logit_bias=((token, 1.0),)), SIZE),
        "history": SampleSpec(Sampling(presence_penalty=1.0), SIZE, history=[1, token]),
        "banned": good._replace(banned=[token]),
    }[field]
    with pytest.raises((ValueError, IndexError)):
        rig.backend.run([rig.seq_input(rig.sequence([1]), sample_specs=[bad])])
    [output] = rig.backend.run([rig.seq_input(rig.sequence([1]), sample_specs=[good])])
    assert output.tokens == [logits[1].argmax()]
