"""The five faults that the project exists for. Each is a program that says `import vllm`."""

import ast
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import openai
import pytest
from jupyter_client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from multigraft import SamplingParams
from tests.compat.programs import CASES, RUN, cpu_llm, printed, run
from tests.engine.rig import PATIENCE_SECONDS, greedy, tokens, until
from tests.without_torch import WITHOUT_TORCH

BLOCK_BYTES = 16 * 2 * 2 * 16 * 2  # Gemma's: tokens, layers, keys and values, their width, bytes
PROMPTS = [f"{name} is the story" for name in "ABCD"]


def alone(llm, prompt, params, adapter=None):
    return llm.generate(prompt, params, lora_request=adapter, use_tqdm=False)[0]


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
        assert any(
            (before["sequences"], after["sequences"]) == (3, 1)
            and before["adapters"] == after["adapters"] == [0]
            and before["waiting"] == 1
            and after["preemptions"] - before["preemptions"] == num_preempted
            for before, after in pairwise(steps)
        ), steps
        assert results[how]["blocks_used"] == 0


def test_langchain(mistral, adapters):
    script, no_gpu = CASES / "through_langchain.py", {"CUDA_VISIBLE_DEVICES": ""}
    result = printed(script, mistral, mistral, adapters / "usual", env=no_gpu)
    options = {"top_k": 10, "top_p": 0.95, "temperature": 0.2, "max_tokens": 15000}
    with cpu_llm(mistral) as llm:
        wanted = [
            alone(llm, f"{seed} is the story", SamplingParams(seed=seed, **options), adapter)
            for seed, adapter in enumerate([None, adapters / "usual"] * 4)
        ]
    assert result["texts"] == [output.outputs[0].text for output in wanted]
    assert len(set(result["texts"])) == result["largest_batch"] == 8


@pytest.fixture(scope="module")
def shared_env(small):
    models = {"MPT": str(small("mpt")), "QWEN1": str(small("qwen1"))}
    return os.environ | WITHOUT_TORCH | models


@pytest.fixture(scope="module")
def lone_answers(small):
    answers = {}
    for family, dtype in (("mpt", "float16"), ("qwen1", "auto")):
        with cpu_llm(small(family), dtype=dtype) as llm:
            answers[family] = [tokens(alone(llm, prompt, greedy(24))) for prompt in PROMPTS]
        assert len(set(map(tuple, answers[family]))) == len(PROMPTS)
    return answers


@pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["plain", "preload"])
def test_threads_of_gunicorn(shared_env, lone_answers, preload):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        flags = ["--workers=1", "--threads=4", "--timeout=120", f"--bind=fd://{descriptor}"]
        process = subprocess.Popen(
            [*RUN, "-m", "gunicorn", *flags, "--no-control-socket", *preload, "shared_llm:app"],
            cwd=CASES,
            env=shared_env,
            pass_fds=[descriptor],
        )
    with process, httpx.Client(base_url=url, timeout=120, trust_env=False) as http:

        def get(path, family, **query):
            return http.get(path, params={"family": family, **query}).raise_for_status().json()

        try:
            for family, wanted in lone_answers.items():
                get("/gather", family)
                with ThreadPoolExecutor(4) as pool:
                    answers = [pool.submit(get, "/answer", family, prompt=p) for p in PROMPTS]
                assert [answer.result() for answer in answers] == wanted
                assert get("/seen", family) == {"largest_batch": 4, "forked": bool(preload)}
        finally:
            http.close()
            process.terminate()
    assert process.returncode == 0


def test_threads_of_a_notebook(shared_env, lone_answers, tmp_path):
    file, _ = write_connection_file(str(tmp_path / "kernel.json"), ip="127.0.0.1", key=b"test")
    kernel = subprocess.Popen(
        [*RUN, "-m", "ipykernel_launcher", "-f", file],
        cwd=CASES,
        env=shared_env | {"IPYTHONDIR": str(tmp_path)},
    )
    client = BlockingKernelClient(connection_file=file)
    client.load_connection_file()
    client.start_channels()

    def cell(code):
        reply = client.execute_interactive(code, user_expressions={"it": "it"}, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return ast.literal_eval(reply["content"]["user_expressions"]["it"]["data"]["text/plain"])

    try:
        client.kernel_info(reply=True, timeout=PATIENCE_SECONDS)
        client.wait_for_ready(PATIENCE_SECONDS)
        assert cell("import asyncio, shared_llm; it = asyncio.get_running_loop().is_running()")
        for family, wanted in lone_answers.items():
            assert cell(f"it = shared_llm.answer({family!r}, {PROMPTS[0]!r})") == wanted[0]
            assert cell(f"it = await shared_llm.answer_all({family!r}, {PROMPTS})") == (wanted, 4)
    finally:
        client.stop_channels()
        kernel.kill()
        kernel.wait()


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
