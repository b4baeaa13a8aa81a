"""Three of the five faults that the project exists for, as programs that say `import vllm`.

The other two are in `test_langchain.py` and `test_threads.py`.
"""

from itertools import pairwise

import openai
import pytest

from tests.compat.programs import CASES, alone, cpu_llm, printed, run
from tests.engine.rig import greedy, tokens, until

BLOCK_BYTES = 16 * 2 * 2 * 16 * 2  # Gemma's: tokens, layers, keys and values, their width, bytes


def test_preempted_adapter(small, make_adapter):
    adapter = make_adapter(small("gemma"), rank=64)
    script = CASES / "preempted_adapter.py"
    cramped, roomy = printed(script, small("gemma"), adapter, 1000 * BLOCK_BYTES)
    assert max(after - before for before, after in pairwise(cramped["preemptions"])) >= 3
    assert roomy["preemptions"][-1] == 0
    assert len(cramped["tokens"]) == 214
    assert max(map(len, cramped["tokens"])) == 720
    assert set(cramped["reasons"]) <= {"stop", "length"}
    assert cramped["tokens"] == roomy["tokens"]
    assert len(set(map(tuple, cramped["tokens"]))) > 100
    assert cramped["tokens"][0] != cramped["base"] == roomy["base"]
    assert cramped["blocks_used"] == 0


def test_adapter_released_twice(small, make_adapter):
    model = small("gemma")
    first, second = make_adapter(model, seed=1), make_adapter(model, seed=2)
    results = printed(CASES / "adapter_released_twice.py", model, first, second, BLOCK_BYTES)
    with cpu_llm(model) as llm:
        wanted = {
            "runner": tokens(alone(llm, [65] * 14, greedy(12), first)),
            "one": tokens(alone(llm, [66] * 14, greedy(12), first)),
            "other": tokens(alone(llm, [67] * 14, greedy(12), first)),
            "waiter": tokens(alone(llm, [65] * 14, greedy(4), second)),
        }
    assert wanted["waiter"] != wanted["runner"][:4]
    assert results["preempted"]["tokens"] == wanted
    assert results["aborted"]["tokens"] == {name: wanted[name] for name in ("runner", "waiter")}
    for how, num_preempted in (("preempted", 2), ("aborted", 0)):
        steps = results[how]["steps"]
        assert {tuple(step["adapters"]) for step in steps} == {(0,), (1,)}
        # Under max_loras=1 the adapters take turns, and the runner goes on after the others leave.
        last = max(index for index, step in enumerate(steps) if step["sequences"] == 3)
        before, *after = steps[last:]
        assert before["adapters"] == [0]
        assert after[0]["preemptions"] - before["preemptions"] == num_preempted, steps
        assert any((step["sequences"], step["adapters"]) == (1, [0]) for step in after), steps
        assert results[how]["blocks_used"] == 0


def test_unloadable_adapter_in_a_script(mistral, adapters):
    error, text = printed(CASES / "unloadable_adapter.py", mistral, adapters / "large")
    assert "256" in error
    assert "max_lora_rank" in error
    with cpu_llm(mistral) as llm:
        assert text == alone(llm, "hello", greedy(12, ignore_eos=False)).outputs[0].text


def test_unloadable_adapter_at_start_up(mistral, adapters):
    done = run(
        *("-m", "vllm.entrypoints.openai.api_server", "--model", mistral, "--port", 0),
        *("--enable-lora", "--max-lora-rank", 16, "--lora-modules", f"large={adapters / 'large'}"),
    )
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert all(part in line for part in ("--lora-modules large", "256", "max_lora_rank"))


def test_unloadable_adapter_while_others_stream(openai_server, mistral, adapters):
    with cpu_llm(mistral) as llm:
        wanted = [alone(llm, "hello", greedy(200), each) for each in (None, adapters / "usual")]
    endless = {"max_tokens": 30000, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
    with openai_server.client() as client:

        def ask(model):
            return client.completions.create(
                model=model, prompt="hello", temperature=0, n=8, stream=True, **endless
            )

        with ask("base") as base, ask("usual") as usual:
            with pytest.raises(openai.BadRequestError, match=r"256.*max_lora_rank"):
                ask("large")
            until(lambda: openai_server.metric("vllm:num_requests_running") == 16)
            for stream, output in zip((base, usual), wanted, strict=True):
                seen = []
                while len(seen) < 200:
                    [choice] = next(stream).choices
                    seen += choice.token_ids if choice.index == 0 else []
                assert seen[:200] == tokens(output)
        until(lambda: openai_server.metric("vllm:kv_cache_usage_perc") == 0)
        with ask("usual") as again:
            assert next(again).choices[0].token_ids[0] == tokens(wanted[1])[0]


def test_the_same_adapter_works_with_no_limit(old_server, mistral, adapters):
    with cpu_llm(mistral) as llm:
        base, large = (alone(llm, "hello", greedy(), each) for each in (None, adapters / "large"))
    body = {"model": "large", "prompt": "hello", "temperature": 0, "max_tokens": 8}
    answer = old_server.http.post("/v1/completions", json=body | {"ignore_eos": True}).json()
    assert answer["choices"][0]["text"] == large.outputs[0].text != base.outputs[0].text
