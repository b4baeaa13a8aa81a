"""A request's lists and grammar cost a step little, or take from its own share of the step."""

import itertools
import tracemalloc
from types import SimpleNamespace

import pytest

from multigraft import SamplingParams
from multigraft.core import request
from multigraft.engine.sampling_rules import compile_rules
from multigraft.text.grammar import matcher
from tests.engine.rig import NO_DRAFTS, Rig, greedy

EOS, VOCAB = 2, 49152
MANY = [*range(1000, 40_000)]
DIGITS = {"regex": "[0-9]{2,4}"}


@pytest.fixture(scope="module")
def rig(tiny_model):
    with Rig(tiny_model, num_threads=1, **NO_DRAFTS) as rig:
        yield rig


def watched(rig, monkeypatch):
    """The specs of each step from now on."""
    steps = []

    def on_step(batch):
        steps.append([spec for each in batch for spec in each.sample_specs])

    monkeypatch.setattr(rig, "on_step", on_step)
    return steps


@pytest.mark.parametrize(
    "options",
    [
        {"suppress_tokens": MANY},
        {"stop_token_ids": MANY, "min_tokens": 3},
        {"suppress_tokens": MANY, "min_tokens": 3, "bad_words": ["a"]},
        {"suppress_tokens": MANY, "allowed_token_ids": [*range(900, 1100)]},
        # The grammar ends after four digits, whatever is banned.
        {"suppress_tokens": [EOS, *MANY, 33], "structured_outputs": DIGITS},
        {"stop_token_ids": [33, *MANY], "min_tokens": 6, "structured_outputs": DIGITS},
    ],
)
def test_a_long_ban_is_a_mask_with_the_answers_of_a_list(rig, monkeypatch, options):
    params, steps = SamplingParams(n=3, seed=0, max_tokens=6, **options), watched(rig, monkeypatch)
    masked = rig.generate("Hi", params)[0].outputs
    assert max(len(spec.banned) for step in steps for spec in step) <= 2
    monkeypatch.setattr(request, "_MAX_LISTED_BANS", 2 * VOCAB)
    assert rig.generate("Hi", params)[0].outputs == masked
    assert max(len(spec.banned) for step in steps for spec in step) >= len(MANY)


def beside_a_bystander(rig, params):
    """The request's outputs, which begin together with a bystander's 12 tokens."""
    with rig.held():
        call = rig.start(rig.generate, "Hi", params)
    rig.await_bystanders()
    return call.result()[0].outputs


def test_a_step_has_few_slow_masks_however_many_samples_want_one(rig, monkeypatch):
    params = SamplingParams(n=48, seed=0, max_tokens=3, structured_outputs={"regex": "[a-z]*"})
    wanted, steps = rig.generate("Hi", params)[0].outputs, watched(rig, monkeypatch)
    masks, real = [], matcher.GrammarConstraint.fill
    # Each mask takes 15 ms, which the limit for a sample allows.
    clocks = dict.fromkeys(["thread_time", "perf_counter"], lambda: 0.015 * len(masks))
    monkeypatch.setattr(matcher, "time", SimpleNamespace(**clocks))
    monkeypatch.setattr(
        matcher.GrammarConstraint, "fill", lambda *at: masks.append(len(steps)) or real(*at)
    )
    assert beside_a_bystander(rig, params) == wanted
    assert max(len([*same]) for _, same in itertools.groupby(masks)) <= 8
    has_bystander = [any(not spec.allowed for spec in step) for step in steps]
    assert sum(has_bystander[:24]) == 12


def test_a_step_has_few_long_biases_however_many_samples_want_one(rig, monkeypatch):
    steps = watched(rig, monkeypatch)
    beside_a_bystander(rig, greedy(2, n=64, logit_bias=dict.fromkeys(range(VOCAB), 1.0)))
    counts = [sum(bool(spec.sampling.logit_bias) for spec in step) for step in steps]
    assert sum(counts) == 128 and max(counts) <= 32


def test_ordinary_rules_take_nothing_from_a_step(rig, monkeypatch):
    steps = watched(rig, monkeypatch)
    lists = {"logit_bias": dict.fromkeys(range(300), 1.0), "bad_words": ["a"], "stop": ["@@"]}
    rig.generate("Hi", greedy(8, n=200, **lists))
    assert max(map(len, steps)) == 200


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"bad_words": [f"word{number:x}" for number in range(3000)]},
        lambda: {"logit_bias": {str(token): token / VOCAB for token in range(5000)}},
        lambda: {"stop_token_ids": [*range(5000)], "min_tokens": 1},
        lambda: {"suppress_tokens": [*range(5000)], "allowed_token_ids": [*range(5000)]},
    ],
)
def test_rules_know_their_size(rig, make):
    vocabulary = rig.llm.engine._vocabularies.base
    compile_rules(SamplingParams(bad_words=["builds the index"]), vocabulary, 0)
    tracemalloc.start()
    rules = compile_rules(params := SamplingParams(**make()), vocabulary, 0)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert params and size <= rules.num_bytes <= 4 * size + 2**21
