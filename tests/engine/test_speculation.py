"""No method of speculation changes a bit of an answer, on the real engine and CPU back end."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count, takewhile
from types import SimpleNamespace

import pytest

from multigraft import LLM, SamplingParams
from multigraft.backends.cache_size import CacheSize, CacheSizer
from multigraft.engine import speculation
from tests.engine.drafting import make_masks_free
from tests.engine.rig import SMOLLM, until
from tests.model.small import PIECES, random_module, small_model

NONE = {"method": "none"}
NUM_REQUESTS, BLOCK_SIZE, MAX_LENGTH = 24, 16, 80
LETTERS = "abcd "  # A small alphabet lets stop strings and bad words occur.
GRAMMARS = [
    {"regex": r"([a-d]{2,4} and then )+end"},
    {"choice": ["a story of the world", "a story for you", "hello"]},
    {
        "json": {
            "type": "object",
            "properties": {"kind": {"enum": ["ab", "cd"]}, "is_whole": {"type": "boolean"}},
            "required": ["kind", "is_whole"],
            "additionalProperties": False,
        }
    },
]


def draw_request(rng, number, adapters):
    """Each option comes up often, so that every pair of them meets."""

    def word():
        return "".join(rng.choices(LETTERS.strip(), k=2))

    def sometimes(chance=0.35, **values):
        return values if rng.random() < chance else {}

    prompt = "".join(rng.choices(LETTERS, k=rng.randint(3, 9))) * rng.randint(1, 3)
    values = {"seed": number, "max_tokens": rng.randint(12, 40), "temperature": 0}
    values |= sometimes(0.6, temperature=rng.choice([0.6, 1.5]), n=rng.choice([1, 2, 3]))
    values |= sometimes(top_k=4) | sometimes(top_p=0.9) | sometimes(min_p=0.05)
    values |= sometimes(repetition_penalty=1.4) | sometimes(frequency_penalty=0.3)
    values |= sometimes(presence_penalty=0.7) | sometimes(logit_bias={ord("a"): 1.5})
    values |= sometimes(0.8, logprobs=rng.choice([0, 3])) | sometimes(0.2, prompt_logprobs=1)
    values |= sometimes(min_tokens=rng.randint(3, 10))
    if number % 4 == 0:
        values["structured_outputs"] = GRAMMARS[number // 4 % len(GRAMMARS)]
        values["min_tokens"] = 0  # or a short choice could leave no token
    else:
        values |= sometimes(0.7, allowed_token_ids=[*LETTERS.encode(), len(PIECES)])
        values |= sometimes(0.5, bad_words=[word(), word() + word()])
        values |= sometimes(0.4, stop_token_ids=[ord(rng.choice(LETTERS))], min_tokens=8)
    if number % 4 == 1:
        prompt, values["thinking_token_budget"] = f"{prompt}<think>", rng.randint(0, 9)
    if number % 4 == 2:
        values |= {"stop": [word(), word()], "min_tokens": 6}
        values |= sometimes(include_stop_str_in_output=True)
    return prompt, SamplingParams(**values), rng.choice(adapters)


def run(llm, requests):
    prompts, params, adapters = zip(*requests, strict=True)
    return llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)


def bits(outputs):
    """Python's floats hold a float32 exactly. Usage counts the token ids."""
    return [(each.prompt_token_ids, each.prompt_logprobs, each.outputs) for each in outputs]


def count_drafts(llm):
    """Count from the back end's inputs and outputs, apart from the engine's own figures."""
    counts, real = Counter(), llm.engine.backend.run

    def step(batch):
        outputs = real(batch)
        for each, output in zip(batch, outputs, strict=True):
            if (length := len(each.sample_specs) - 1) > 0:
                agrees = map(int.__eq__, each.tokens[-length:], map(int, output.tokens))
                accepted = len(list(takewhile(bool, agrees)))
                counts.update(accepted=accepted, rejected=length - accepted)
        return outputs

    llm.engine.backend.run = step
    return counts


def time_by_steps(llm, monkeypatch):
    """Rows are free and a draft model is cheap, so drafts are long, and alike on any machine."""
    calls = count()

    def perf_counter():
        return len(steps) + next(calls) / 100

    steps, real = [], llm.engine.backend.run
    monkeypatch.setattr(llm.engine.backend, "run", lambda batch: steps.append(1) or real(batch))
    monkeypatch.setattr(speculation, "time", SimpleNamespace(perf_counter=perf_counter))
    make_masks_free(monkeypatch)


def open_llm(folder, speculative_config):
    return LLM(
        folder,
        speculative_config=speculative_config,
        num_threads=1,
        max_model_len=MAX_LENGTH,
        kv_cache_memory_bytes=2**24,
    )


class Case:
    """One model's requests, and their answers without speculation."""

    def __init__(self, family, root, make_adapter):
        module = random_module(family)
        self.folder = small_model(family, root / "base", module)
        # Without its last layer, a model agrees with itself on some tokens.
        layers = {"num_hidden_layers": module.config.num_hidden_layers - 1}
        if kinds := getattr(module.config, "layer_types", None):
            layers["layer_types"] = kinds[:-1]
        smaller = random_module(family, **layers)
        smaller.load_state_dict(module.state_dict(), strict=False)
        self.methods = {
            "lookup": None,
            "smaller": {"model": str(small_model(family, root / "smaller", smaller))},
            "int4": {"method": "draft_model", "quantization": "int4"},
        }
        first, second = (make_adapter(self.folder, rank=4, seed=seed) for seed in (1, 2))
        self.adapters = first, second
        rng, adapters = random.Random(family), [None, None, first, {first: 0.5, second: 1.0}]
        self.requests = [draw_request(rng, number, adapters) for number in range(NUM_REQUESTS)]
        # These samples outgrow the small cache, however the other requests' arrivals are spread.
        crowd = SamplingParams(n=4, seed=1, max_tokens=60, ignore_eos=True, logprobs=0)
        self.requests[-1] = "abcd abcd", crowd, first
        with open_llm(self.folder, NONE) as llm:
            counts = count_drafts(llm)
            self.outputs = run(llm, self.requests)
        assert not counts

    def load_adapters(self, llm):
        """The time of a load would decide which requests share a step."""
        for adapter in self.adapters:
            llm.load_adapter(str(adapter), adapter)
        until(lambda: llm.stats().num_adapter_loads == len(self.adapters))


@pytest.fixture(scope="module", params=["llama3", "gemma3", "qwen3_5"])
def case(request, tmp_path_factory, make_adapter):
    return Case(request.param, tmp_path_factory.mktemp(request.param), make_adapter)


def test_the_requests_end_in_every_way(case):
    samples = [sample for output in case.outputs for sample in output.outputs]
    endings = {(sample.finish_reason, type(sample.stop_reason)) for sample in samples}
    assert endings >= {("length", type(None)), ("stop", type(None)), ("stop", str), ("stop", int)}
    assert any("</think>" in sample.text for sample in samples)


@pytest.mark.parametrize("method", ["lookup", "smaller", "int4"])
def test_the_same_bits_alone_and_preempted(case, method, monkeypatch):
    def divide(sizer, *_):
        """The blocks hold one longest sequence, and not two."""
        num_blocks = MAX_LENGTH // BLOCK_SIZE + 2
        return CacheSize(
            (num_blocks,) * len(sizer.layout.windows), 20 * bool(sizer.layout.state_values)
        )

    monkeypatch.setattr(CacheSizer, "divide", divide)
    with open_llm(case.folder, case.methods[method]) as llm:
        case.load_adapters(llm)
        counts = count_drafts(llm)
        time_by_steps(llm, monkeypatch)
        # From the second time on, the earlier answers are drafts.
        for size in (NUM_REQUESTS, 1, NUM_REQUESTS // 2):
            for start in range(0, NUM_REQUESTS, size):
                part = slice(start, start + size)
                assert bits(run(llm, case.requests[part])) == bits(case.outputs[part])
        stats = llm.stats()
    assert min(counts["accepted"], counts["rejected"]) >= 50
    assert stats.num_draft_tokens == counts.total()
    assert 0 < stats.num_accepted_tokens <= counts["accepted"]  # A stop string ends a draft early.
    assert stats.num_preemptions > 0
    assert stats.kv_blocks_used == 0


def test_a_real_model_copies_a_passage_in_fewer_steps(monkeypatch):
    passage = "The ferry leaves the north pier at nine, calls at both islands, and is back by noon."
    chat = [{"role": "user", "content": f"Repeat this sentence exactly: {passage}"}]
    greedy = SamplingParams(temperature=0, max_tokens=24, logprobs=2)
    kinds = greedy, replace(greedy, temperature=0.5, seed=1, repetition_penalty=1.05)

    def answer(llm):
        before = llm.stats().num_steps
        outputs = [llm.chat(chat, params, use_tqdm=False)[0] for params in kinds]
        return bits(outputs), llm.stats().num_steps - before

    with LLM(SMOLLM, dtype="bfloat16", speculative_config=NONE) as plain:
        wanted, num_plain_steps = answer(plain)
    with LLM(SMOLLM, dtype="bfloat16") as llm:  # A shared engine has learned from timed steps.
        time_by_steps(llm, monkeypatch)
        found, num_steps = answer(llm)
    assert found == wanted
    assert num_steps < 0.7 * num_plain_steps
