"""`bad_words`, `suppress_tokens` and `thinking_token_budget` in a running engine."""

import itertools
import re

import pytest

from multigraft import SamplingParams
from multigraft.errors import GenerationError, InvalidRequestError
from tests.engine.rig import TINY_BLOCK_BYTES, Rig, greedy

EOS = 2


@pytest.fixture(scope="module")
def rig(tiny_model):
    with Rig(tiny_model, kv_cache_memory_bytes=8 * TINY_BLOCK_BYTES, num_threads=1) as rig:
        yield rig


@pytest.fixture(scope="module")
def encode(rig):
    return rig.llm.engine.tokenizer.encode


def texts(rig, params, prompt="I drew the"):
    return [sample.text for sample in rig.generate(prompt, params)[0].outputs]


def test_a_word_is_banned_after_a_space(rig, encode):
    for word in ("elephant", "umbrella", "kitchen", "cat"):
        [token] = encode(f" {word}")
        assert texts(rig, greedy(1, logit_bias={token: 100})) == [f" {word}"]
        assert word not in texts(rig, greedy(1, logit_bias={token: 100}, bad_words=[word]))[0]


@pytest.mark.parametrize("form", [None, {"regex": "[cat ]{12}"}])
def test_no_spelling_comes_out(rig, encode, form):
    pieces = [token for text in ("c", "a", "t", "at", "ca", " c", " cat") for token in encode(text)]
    values = {"n": 16, "seed": 0, "temperature": 9, "max_tokens": 12}
    values |= {"allowed_token_ids": pieces, "structured_outputs": form}
    assert "cat" in "|".join(texts(rig, SamplingParams(**values)))
    found = texts(rig, SamplingParams(**values, bad_words=["cat"]))
    assert all(re.fullmatch("[cat ]+", text) and "cat" not in text for text in found)


def test_a_banned_end_token_still_ends_a_complete_form(rig):
    values = {"logit_bias": {EOS: 100}, "bad_words": ["<|im_end|>"], "ignore_eos": False}
    assert EOS not in rig.answer("Hi", greedy(**values))
    assert texts(rig, greedy(**values, structured_outputs={"choice": ["yes"]})) == ["yes"]
    with pytest.raises(GenerationError, match="bad_words"):
        texts(rig, greedy(bad_words=["yes"], structured_outputs={"choice": ["yes"]}))


def test_suppress_tokens(rig):
    [best] = rig.answer("Hi", greedy(1))
    assert rig.answer("Hi", greedy(1, suppress_tokens=[best, 10**6])) != [best]


def test_thinking_token_budget(rig, encode):
    free, closing = rig.answer("Hi <think>", greedy(12)), encode("</think>")
    assert rig.answer("Hi <think>", greedy(12, thinking_token_budget=-1)) == free
    for budget in (0, 5):
        found = rig.answer(
            "Hi <think>", greedy(12, thinking_token_budget=budget, bad_words="think")
        )
        start = free[:budget] + closing
        assert found == start + rig.answer(
            {"prompt_token_ids": encode("Hi <think>") + start}, greedy(12 - len(start))
        )
    with pytest.raises(InvalidRequestError, match=r"^thinking_token_budget.*grammar"):
        texts(rig, greedy(thinking_token_budget=2, structured_outputs={"regex": "a+"}))
    for bad in (-2, 1.5, True, "9"):
        with pytest.raises(InvalidRequestError, match=r"^thinking_token_budget"):
            SamplingParams(thinking_token_budget=bad)


def test_reasoning_config_puts_words_before_a_forced_closing(rig, tiny_model, encode):
    free, end = rig.answer("Hi <think>", greedy(3)), "Time is up.</think>"
    markers = {"reasoning_start_str": "<think>", "reasoning_end_str": end}
    with Rig(tiny_model, reasoning_config=markers, num_threads=1) as other:
        for budget, start in (3, free + encode(end)), (0, encode("</think>")):
            params = greedy(len(start), thinking_token_budget=budget)
            assert other.answer("Hi <think>", params) == start
    with pytest.raises(InvalidRequestError, match="known pair of markers"):
        Rig(tiny_model, reasoning_config=markers | {"reasoning_start_str": "[THINK]"})


def test_preemption_and_retried_steps_change_nothing(rig, encode):
    prompts = [f"{number} <think>" for number in range(6)]
    values = {"temperature": 9, "seed": 1, "allowed_token_ids": encode("a b c")}
    params = [
        greedy(40, **values, bad_words=["a b", "c c"], thinking_token_budget=budget)
        for budget in range(8, 32, 4)
    ]
    alone = [texts(rig, each, prompt) for prompt, each in zip(prompts, params, strict=True)]
    assert all(text.count("</think>") == 1 for [text] in alone)
    steps, before = itertools.count(), rig.llm.stats().num_preemptions

    def fail_often(batch):
        if len(batch) > 1 and next(steps) % 2:
            raise RuntimeError("a passing fault")

    rig.on_step = fail_often
    # With the earlier answers as drafts, requests could end before the cache is full.
    outputs = rig.generate([{"prompt": each, "cache_salt": "new"} for each in prompts], params)
    rig.on_step = lambda _: None
    assert [[output.outputs[0].text] for output in outputs] == alone
    assert rig.llm.stats().num_preemptions > before


@pytest.mark.parametrize("name", ["max_new_tokens", "max_token"])
def test_an_attribute_that_is_meant_as_a_field_is_refused(rig, name):
    params = SamplingParams(max_tokens=1)
    params.own_note = 5
    assert rig.llm.generate("a", params, use_tqdm=False)[0].finished
    setattr(params, name, 5)
    with pytest.raises(ValueError, match=f"{name}.*max_tokens"):
        rig.llm.generate("a", params, use_tqdm=False)
