"""Activated LoRA through the whole engine: PEFT's answers, at the cost of one prefill."""

from dataclasses import replace

import pytest
import torch

from multigraft import LLM
from tests.engine.rig import NO_DRAFTS, greedy, tokens
from tests.model.small import small_model
from tests.pooling import making
from tests.pooling.running import prompt, run

INVOCATION, NUM_NEW = [5, 6], 5
TARGETS = ["gate_proj", "down_proj", "q_proj", "v_proj"]
PROMPTS = {
    "at the start": INVOCATION + prompt(0, 20),
    "at a block's start": prompt(0, 32) + INVOCATION + prompt(1, 9),
    "across two blocks": prompt(0, 31) + INVOCATION + prompt(1, 20),
    "at the end": prompt(0, 40) + INVOCATION,
    "twice": prompt(0, 10) + INVOCATION + prompt(1, 25) + INVOCATION + prompt(2, 3),
    "never": prompt(0, 40) + INVOCATION[:1],
}


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5", "gemma4"])
def base(request, tmp_path_factory):
    return small_model(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def made(base, tmp_path_factory):
    return making.activated(base, tmp_path_factory.mktemp("a"), INVOCATION, target_modules=TARGETS)


@pytest.fixture(scope="module")
def engine(base):
    options = {"num_threads": 1, "kv_cache_memory_bytes": 2**25, "max_num_batched_tokens": 64}
    with LLM(base, dtype="float32", max_model_len=256, **options | NO_DRAFTS) as llm:
        yield llm


@pytest.mark.parametrize("place", PROMPTS)
def test_logprobs_and_greedy_tokens_are_pefts(engine, made, place):
    given, params = PROMPTS[place], greedy(NUM_NEW, logprobs=0)
    [plain] = run(engine, [(given, params, None)])  # It leaves the base's blocks in the cache.
    [cached] = run(engine, [(given, replace(params, n=2, temperature=1, top_k=1), made.path)])
    [scored] = run(engine, [(given, replace(params, prompt_logprobs=0), made.path)])
    whole = given + tokens(scored)
    wanted = torch.from_numpy(made(whole[:-1])).log_softmax(-1)
    assert tokens(scored) == wanted[-NUM_NEW:].argmax(-1).tolist()
    got = [*scored.prompt_logprobs[1:], *scored.outputs[0].logprobs]
    assert [each[token].logprob for each, token in zip(got, whole[1:], strict=True)] == (
        pytest.approx(wanted[range(len(wanted)), whole[1:]].tolist(), abs=1e-3)
    )
    logprobs = scored.outputs[0].logprobs
    assert [sample.logprobs for sample in cached.outputs] == [logprobs] * 2
    assert (plain.outputs[0].logprobs == logprobs) == (place == "never")


@pytest.mark.parametrize("arrival", ["together", "in turn", "after the base's answer"])
def test_ten_checks_of_one_chat_cost_one_prefill(engine, base, make_adapter, arrival, monkeypatch):
    chat, counts, real = prompt(arrival, 224), [], engine.engine.backend.run
    if is_answered := arrival == "after the base's answer":
        chat[184:] = tokens(*run(engine, [(chat[:184], greedy(40), None)]))

    def counted(batch):
        counts.extend(len(each.tokens) for each in batch)
        return real(batch)

    monkeypatch.setattr(engine.engine.backend, "run", counted)
    options = {"targets": ["down_proj"], "alora_invocation_tokens": INVOCATION}
    checks = [
        (chat + INVOCATION + prompt(seed, 18), greedy(1), make_adapter(base, 2, seed, **options))
        for seed in range(10)
    ]
    for call in [[each] for each in checks] if arrival == "in turn" else [checks]:
        assert not any(output.error for output in run(engine, call))
    assert sum(counts) == (16 if is_answered else 224) + 10 * 20
