"""Each field of `SamplingParams`, through `LLM`, with vLLM's meaning."""

import asyncio
import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import numpy as np
import pytest

from multigraft import LLM, AsyncEngineArgs, AsyncLLMEngine, RequestOutputKind, SamplingParams
from tests.oracle import Oracle

PROMPT = "The capital of France is"
COUNTING = "1, 2, 3, 4,"
EOS = 2


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with LLM(tiny_model, dtype="float32", max_model_len=64) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return Oracle(tiny_model)


@pytest.fixture
def bystander(tiny):
    """Asks all through a test. Its answer never changes, and every block comes back."""
    wanted, over = answer(tiny, COUNTING), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(lambda: [answer(tiny, COUNTING) for _ in iter(over.is_set, True)])
        yield
        over.set()
    assert all(each == wanted for each in (*answers.result(), answer(tiny, COUNTING)))
    assert tiny.stats().kv_blocks_used == 0


def ask(llm, prompt=PROMPT, **values):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0} | values), use_tqdm=False)[0]


def answer(llm, prompt=PROMPT, **values):
    return ask(llm, prompt, **values).outputs[0]


def streamed(llm, prompt, **values):
    """The deltas' texts and their sum, which must be what a blocking call gives."""
    deltas = list(llm.stream(prompt, SamplingParams(**{"temperature": 0} | values)))
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    whole = deltas[0].joined(deltas)
    assert whole.outputs == ask(llm, prompt, **values).outputs
    return [sample.text for delta in deltas for sample in delta.outputs], whole.outputs[0]


def reciting(tokens):
    """Fields that make the tiny model say these distinct tokens in order."""
    biases = {token: 100 - 25 * index for index, token in enumerate(tokens)}
    return {
        "allowed_token_ids": tokens,
        "logit_bias": {token: bias / 2 + 50 for token, bias in biases.items()},
        "repetition_penalty": 1000,
        "max_tokens": len(tokens),
    }


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def test_none_means_the_default_but_for_max_tokens(tiny):
    params = SamplingParams(**dict.fromkeys(each.name for each in fields(SamplingParams)))
    assert params == SamplingParams(max_tokens=None)
    assert SamplingParams.__annotations__.keys() == vars(params).keys()  # LangChain reads these
    assert len(answer(tiny).token_ids) == 16


@pytest.mark.parametrize("max_tokens", [None, 59, 15000])
def test_the_context_ends_an_answer(tiny, max_tokens):
    output = ask(tiny, max_tokens=max_tokens, ignore_eos=True)
    assert len(output.prompt_token_ids + output.outputs[0].token_ids) == 64
    assert output.outputs[0].finish_reason == "length"


def test_no_params_means_the_models_defaults(tiny, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 5}))
    with LLM(folder, dtype="float32") as llm:
        assert llm.generate(PROMPT, use_tqdm=False)[0].outputs == [answer(tiny, max_tokens=5)]


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"temperature": 0.4},
        {"temperature": 2, "top_k": 3},
        {"top_k": -1, "top_p": 0.8},
        {"temperature": 1.5, "min_p": 0.3},
        {"temperature": 3, "top_k": 5, "top_p": 0.7, "min_p": 0.05},
    ],
    ids=str,
)
def test_samples_follow_the_distribution(tiny, oracle, values):
    logits = oracle.logits(tiny.get_tokenizer().encode(PROMPT))[-1]
    allowed = np.argsort(-logits)[[0, 1, 5, 20, 60, 200, 900, 5000]]
    params = SamplingParams(
        n=1000, best_of=1000, seed=0, max_tokens=1, allowed_token_ids=allowed, **values
    )
    wanted = softmax(logits[allowed] / params.temperature)
    wanted[wanted < params.min_p * wanted[0]] = 0
    wanted[params.top_k if params.top_k > 0 else len(wanted) :] = 0
    wanted[np.cumsum(wanted) - wanted >= params.top_p * wanted.sum()] = 0
    wanted *= params.n / wanted.sum()

    [output] = tiny.generate(PROMPT, params, use_tqdm=False)
    assert [sample.index for sample in output.outputs] == list(range(params.n))
    counts = Counter(sample.token_ids[0] for sample in output.outputs)
    found = np.array([counts[token] for token in allowed])
    assert found.sum() == params.n
    assert (abs(found - wanted) <= 4 * np.sqrt(wanted)).all()


@pytest.mark.parametrize(
    "values",
    [
        {"presence_penalty": 2},
        {"frequency_penalty": 0.7},
        {"repetition_penalty": 3},
        {"presence_penalty": -1, "frequency_penalty": 1.5, "repetition_penalty": 0.6},
    ],
    ids=str,
)
def test_penalties(tiny, oracle, values):
    """Only the repetition penalty counts the prompt's tokens."""
    prompt = tiny.get_tokenizer().encode(PROMPT)
    allowed = [*prompt, 100, 101, 102]
    found = answer(tiny, max_tokens=40, allowed_token_ids=allowed, **values).token_ids
    assert found != answer(tiny, max_tokens=40, allowed_token_ids=allowed).token_ids
    params = SamplingParams(**values)
    for index, row in enumerate(oracle.logits(prompt + found[:-1])[len(prompt) - 1 :]):
        for token in {*prompt, *found[:index]}:
            row[token] *= params.repetition_penalty ** -np.sign(row[token])
        for token, times in Counter(found[:index]).items():
            row[token] -= params.presence_penalty + times * params.frequency_penalty
        assert found[index] == max(allowed, key=row.__getitem__)


def test_logit_bias_is_added(tiny):
    [position] = answer(tiny, max_tokens=1, logprobs=2).logprobs
    best, second = position
    gap = position[best].logprob - position[second].logprob
    for bias, wanted in [
        ({second: gap * 0.99}, best),
        ({second: gap * 1.01}, second),
        ({str(best): -1e9}, second),
    ]:
        assert answer(tiny, max_tokens=1, logit_bias=bias).token_ids == [wanted]


def test_bad_words(llm):
    assert answer(llm, max_tokens=1).text == " Paris"
    assert "Paris" not in answer(llm, max_tokens=8, bad_words=["Paris"]).text
    # Only the last token of a phrase is banned, and only after the others.
    assert answer(llm, COUNTING, max_tokens=6).text == " 5, 6,"
    text = answer(llm, COUNTING, max_tokens=6, bad_words=["6,"]).text
    assert text.startswith(" 5, 6")
    assert "6," not in text


def test_unseeded_samples_differ_and_seeded_ones_repeat(tiny, bystander):
    def texts(copies, **values):
        outputs = tiny.generate([PROMPT] * copies, SamplingParams(**values), use_tqdm=False)
        return [sample.text for output in outputs for sample in output.outputs]

    assert len({*texts(8), *texts(8), *texts(1, n=8), *texts(2, seed=-1)}) == 26
    assert len({*texts(8, seed=1), *texts(8, seed=1)}) == 1
    assert texts(1, seed=1) != texts(1, seed=2)
    assert texts(1, n=8, seed=1) == texts(1, n=8, seed=1)
    assert len(set(texts(1, n=8, seed=1))) == 8


def test_the_engines_seed_repeats_a_whole_run(tiny_model):
    def texts():
        with LLM(tiny_model, seed=3) as llm:
            calls = [llm.generate([PROMPT] * 4, use_tqdm=False) for _ in range(2)]
        return [output.outputs[0].text for outputs in calls for output in outputs]

    first = texts()
    assert len(set(first)) == 8
    assert texts() == first


def test_the_end_token(tiny):
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 5}
    ended = answer(tiny, **eager)
    assert (ended.token_ids, ended.text) == ([EOS], "")
    assert (ended.finish_reason, ended.stop_reason) == ("stop", None)
    assert answer(tiny, stop_token_ids=[EOS], **eager).finish_reason == "stop"
    assert answer(tiny, min_tokens=3, **eager).token_ids.index(EOS) == 3
    ignored = answer(tiny, ignore_eos=True, **eager)
    assert (ignored.token_ids, ignored.text, ignored.finish_reason) == ([EOS] * 5, "", "length")
    shown = answer(tiny, ignore_eos=True, skip_special_tokens=False, **eager)
    assert shown.text == "<|im_end|>" * 5


def test_stop_token_ids(tiny):
    tokens, decode = answer(tiny).token_ids, tiny.get_tokenizer().decode
    stop = {"stop_token_ids": [tokens[3]], "ignore_eos": True}
    found = answer(tiny, **stop)
    assert (found.token_ids, found.text) == (tokens[:4], decode(tokens[:3]))
    assert (found.finish_reason, found.stop_reason) == ("stop", tokens[3])
    assert answer(tiny, include_stop_str_in_output=True, **stop).text == decode(tokens[:4])
    assert tokens[3] not in answer(tiny, min_tokens=4, **stop).token_ids[:4]


def test_a_stop_string_split_at_every_point(tiny, bystander):
    text = answer(tiny, max_tokens=5).text
    for start in range(len(text) - 6):
        stop = text[start : start + 7]
        for include in (False, True):
            _, found = streamed(tiny, PROMPT, stop=["\0", stop], include_stop_str_in_output=include)
            assert found.text == text[: text.index(stop)] + stop * include
            assert (found.finish_reason, found.stop_reason) == ("stop", stop)
            assert len(found.token_ids) <= 5
    assert start > 10


def test_a_near_miss_is_held_back_and_then_given(tiny, bystander):
    text = answer(tiny, max_tokens=4).text
    pieces, found = streamed(tiny, PROMPT, max_tokens=4, stop=text + "!")
    assert [piece for piece in pieces if piece] == [text]
    assert found.finish_reason == "length"


def test_stop_strings_wait_for_min_tokens_and_skip_the_prompt(llm):
    assert answer(llm, COUNTING, stop=",").text == " 5"
    assert answer(llm, COUNTING, stop=",", min_tokens=3).text == " 5, 6"
    assert answer(llm, COUNTING, stop=["4, 5", "7"]).text == " 5, 6, "


def test_an_emoji_across_tokens_and_bytes_that_are_not_utf8(tiny, bystander):
    tokenizer = tiny.get_tokenizer()
    emoji, word = tokenizer.encode("🦀"), tokenizer.encode("crab")
    assert len(emoji) > 1
    for tokens in (emoji + word, emoji[:-1] + word, emoji[1:] + word, word + emoji[:-1]):
        pieces, found = streamed(tiny, PROMPT, **reciting(tokens))
        assert found.token_ids == tokens
        assert "".join(pieces) == tokenizer.decode(tokens)


def test_streams_of_several_samples_with_logprobs(tiny):
    streamed(tiny, PROMPT, n=3, temperature=1, seed=0, logprobs=2, stop="th")


def test_logprobs_are_those_before_sampling(tiny, oracle):
    output = ask(tiny, temperature=2, seed=0, logit_bias={9: 3}, logprobs=3, prompt_logprobs=0)
    [sample], wanted = output.outputs, oracle.logprobs(output)
    assert output.prompt_logprobs[0] is None
    assert [[*each] for each in output.prompt_logprobs[1:]] == [
        [token] for token in output.prompt_token_ids[1:]
    ]
    rows = wanted[len(output.prompt_token_ids) - 1 :]
    for token, position, row in zip(sample.token_ids, sample.logprobs, rows, strict=True):
        assert set(position) == {token, *np.argsort(-row)[:3]}
        for other, entry in position.items():
            assert entry.logprob == pytest.approx(row[other], abs=1e-4)
            assert (row > row[other] + 1e-4).sum() < entry.rank <= (row > row[other] - 1e-4).sum()
            assert entry.decoded_token == tiny.get_tokenizer().decode([other])
    total = sum(row[token] for token, row in zip(sample.token_ids, rows, strict=True))
    assert sample.cumulative_logprob == pytest.approx(total, abs=1e-3)
    assert ask(tiny, [5], prompt_logprobs=1).prompt_logprobs == [None]
    plain = ask(tiny)
    assert plain.prompt_logprobs is plain.outputs[0].logprobs is None


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_logprobs_mode(tiny_model, oracle, mode):
    with LLM(tiny_model, dtype="float32", logprobs_mode=mode) as llm:
        output = ask(llm, temperature=0.5, top_k=3, logprobs=3, max_tokens=1)
    top = np.sort(oracle.logits(output.prompt_token_ids)[-1])[-3:]
    wanted = {
        "raw_logits": top,
        "processed_logits": top * 2,
        "processed_logprobs": np.log(softmax(top * 2)),
    }
    found = sorted(entry.logprob for entry in output.outputs[0].logprobs[0].values())
    assert found == pytest.approx(wanted[mode], abs=1e-3)


def test_without_detokenizing(tiny):
    found = answer(tiny, detokenize=False, logprobs=0)
    assert (found.text, found.token_ids) == ("", answer(tiny).token_ids)
    assert found.logprobs[0][found.token_ids[0]].decoded_token is None


def test_output_kind(tiny, tiny_model):
    async def texts(kind):
        outputs = engine.generate(PROMPT, SamplingParams(temperature=0, output_kind=kind), "id")
        return [sample.text async for output in outputs for sample in output.outputs]

    whole = answer(tiny, output_kind=RequestOutputKind.DELTA).text  # `generate` ignores the kind
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny_model, dtype="float32"))
    cumulative, deltas, final = (asyncio.run(texts(kind)) for kind in RequestOutputKind)
    engine.shutdown()
    assert len(cumulative) > 1 < len(deltas)
    assert all(whole.startswith(text) for text in cumulative)
    assert [cumulative[-1]] == ["".join(deltas)] == final == [whole]
