"""vLLM's two servers, started by their module names, and LangChain's clients."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_community.llms import VLLMOpenAI
from langchain_openai import ChatOpenAI

from multigraft import SamplingParams
from tests.compat.programs import cpu_llm
from tests.engine.rig import until

PROMPTS = [f"{number} is the story" for number in range(4)]
GREEDY = {"temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def twin(mistral):
    with cpu_llm(mistral) as llm:
        yield llm


@pytest.mark.parametrize("kind", [VLLMOpenAI, ChatOpenAI])
def test_langchain_from_threads_and_asyncio(openai_server, twin, adapters, kind):
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    ask, inputs = (twin.chat, chats) if kind is ChatOpenAI else (twin.generate, PROMPTS)
    wanted = [
        output.outputs[0].text
        for adapter in (None, adapters / "usual")
        for output in ask(inputs, SamplingParams(**GREEDY), lora_request=adapter)
    ]
    assert len(set(wanted)) == 8
    place = {"base_url": f"{openai_server.url}/v1", "api_key": "none", "max_retries": 0}
    clients = [kind(model=model, **place, **GREEDY) for model in ("base", "usual")]
    calls = [(client, prompt) for client in clients for prompt in PROMPTS]

    def text(answer):
        return getattr(answer, "content", answer)

    def streamed(client, prompt):
        return "".join(map(text, client.stream(prompt)))

    async def astreamed(client, prompt):
        return "".join([text(piece) async for piece in client.astream(prompt)])

    async def awaited():
        answers = [kind.ainvoke(*call) for call in calls] + [astreamed(*call) for call in calls]
        return [*map(text, await asyncio.gather(*answers))]

    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(how, *call) for how in (kind.invoke, streamed) for call in calls]
    assert [text(answer.result()) for answer in answers] == wanted * 2
    assert asyncio.run(awaited()) == wanted * 2
    assert [*map(text, clients[1].batch(PROMPTS))] == wanted[4:]


@pytest.mark.parametrize("model", [None, "large"])
def test_generate_route(old_server, twin, adapters, model):
    options = {"n": 2, "seed": 3, "max_tokens": 40, "ignore_eos": True}
    [output] = twin.generate(
        "hi", SamplingParams(**options), lora_request=model and adapters / model
    )
    wanted = {"text": ["hi" + sample.text for sample in output.outputs]}
    body = {"prompt": "hi", "model": model, "use_beam_search": False, **options}
    assert old_server.http.post("/generate", json=body).json() == wanted

    stream = old_server.http.post("/generate", json=body | {"stream": True})
    *earlier, last = map(json.loads, stream.text.splitlines())
    assert last == wanted
    assert earlier
    for line in earlier:
        assert all(map(str.startswith, wanted["text"], line["text"]))


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "prompt"),
        ({"prompt": ""}, "empty"),
        ({"prompt": "a", "temperature": -1, "stream": True}, "temperature"),
        ({"prompt": "a", "use_beam_search": True}, "use_beam_search"),
        ({"prompt": "a" * 4096, "n": 4096}, "lower n"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_generate_route_refuses_bad_input(old_server, body, named):
    response = old_server.http.post("/generate", json=body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_generate_route_aborts_when_its_client_leaves(old_server):
    body = {"prompt": "a", "n": 8, "max_tokens": 30000, "ignore_eos": True, "stream": True}
    before = old_server.metric("vllm:generation_tokens_total")
    with old_server.http.stream("POST", "/generate", json=body) as response:
        next(response.iter_lines())
    until(lambda: old_server.metric("vllm:kv_cache_usage_perc") == 0)
    assert old_server.metric("vllm:generation_tokens_total") - before < 8 * 30000


def test_only_the_old_server_has_the_route(openai_server):
    assert openai_server.http.post("/generate", json={"prompt": "a"}).status_code == 404
