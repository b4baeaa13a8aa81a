"""No field that some server would act on is ignored."""

import re
from pathlib import Path

import pytest
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params

from multigraft.api.request_fields import FIELDS, Accepted, Refused
from multigraft.server.openai import bodies
from multigraft.server.openai.fields import MAX_EXTRA_FIELDS
from multigraft.server.openai.generate import GenerateBody
from multigraft.server.settings import ServerSettings
from multigraft.utils.deferred import run
from tests.server.rig import events, refusal, tokens

COMPLETIONS, CHAT = PATHS = ["/v1/completions", "/v1/chat/completions"]
HI = [{"role": "user", "content": "Hi"}]
BODY = {"prompt": "Hi", "messages": HI, "seed": 0, "max_tokens": 4, "return_token_ids": True}
REFUSED = {name: kind for name, kind in FIELDS.items() if isinstance(kind, Refused)}
SEVEN = {"const": 7}
# The assistant has begun to reason.
THINKING = {"messages": [*HI, {"role": "assistant", "content": "<think>So"}], "prompt": "<think>So"}
THINKING |= {"continue_final_message": True, "add_generation_prompt": False, "max_tokens": 8}


@pytest.fixture(params=PATHS)
def ask(api, request):
    return lambda **fields: api.http.post(request.param, json=BODY | fields)


def text(response):
    assert response.status_code == 200, response.text
    [choice] = response.json()["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def test_the_table_agrees_with_the_bodies_openais_client_and_the_docs():
    kinds = [bodies.CompletionBody, bodies.ChatBody, GenerateBody]
    kinds += [bodies.TokenizeText, bodies.TokenizeChat, bodies.DetokenizeBody]
    declared = {name for kind in kinds for name in kind.model_fields}
    assert declared == {name for name, kind in FIELDS.items() if kind is Accepted.HONOURED}
    for module in (completion_params, chat_params):
        assert module.CompletionCreateParamsBase.__annotations__.keys() - FIELDS.keys() == set()
    docs = (Path(__file__).parents[3] / "docs/http.md").read_text()
    assert declared - set(re.findall(r"`(\w+)`", docs)) == set()


def test_a_refused_field_is_named_unless_it_asks_for_nothing(ask):
    for name in REFUSED:
        response = ask(**{name: "x"})
        assert refusal(response, 400).startswith(f"{name}: ")
        assert response.json()["error"]["param"] == name
    harmless = {name: "x" for name, kind in FIELDS.items() if kind is Accepted.HARMLESS}
    neutral = {name: kind.neutral[-1] for name, kind in REFUSED.items() if kind.neutral}
    unknown = {"x_trace": 1, "top_a": 0, "token": "t", "speed": 1, "Model": None}
    for fields in (dict.fromkeys(REFUSED), neutral, harmless, unknown):
        assert tokens(ask(**fields)) == tokens(ask())


def test_values_that_would_change_the_answer_elsewhere(ask):
    for name, value in [
        ("extra_body", {"guided_choice": ["a"]}),
        ("model", ""),
        ("lora_path", "a"),
        ("adapter_id", "a"),
        ("merged_adapters", {"ids": ["a"], "weights": [1]}),
        ("repetition_detection", {"max_pattern_size": 4, "min_count": 2}),
        ("logprob_token_ids", [0]),
        ("separate_reasoning", False),
        ("enable_thinking", False),
        ("max_thinking_tokens", 0),
        ("web_search_options", {}),
        ("modalities", ["text", "audio"]),
        ("response_format", {"type": "json_object", "value": SEVEN}),
        ("response_format", {"type": "text", "schema": SEVEN}),
        ("response_format", {"type": "json_schema", "json_schema": SEVEN}),
        ("response_format", {"schema": {}, "json_schema": {"schema": SEVEN}}),
    ]:
        assert refusal(ask(**{name: value}), 400).startswith(name)


def test_a_near_miss_is_refused(api, ask):
    for wrong, right in [
        ("Model", "model"),
        ("modle", "model"),
        ("lora_weight", "lora_weights"),
        ("structured_output", "structured_outputs"),
        ("maxTokens", "max_tokens"),
        ("temprature", "temperature"),
        ("top-p", "top_p"),
        ("stops", "stop"),
        (" seed", "seed"),
    ]:
        assert f"{wrong!r} is not a field; did you mean {right!r}" in refusal(
            ask(**{wrong: 1}), 400
        )
    assert "include_usage" in refusal(ask(stream_options={"includeUsage": True}), 400)
    assert "json_schema" in refusal(ask(response_format={"jsonSchema": {"schema": SEVEN}}), 400)
    for path, body in [
        ("/tokenize", {"prompt": "Hi"}),
        ("/tokenize", {"messages": HI}),
        ("/detokenize", {"tokens": [1]}),
    ]:
        assert "'Model'" in refusal(api.http.post(path, json=body | {"Model": "a"}), 400)


def test_unknown_fields_have_a_limit(ask):
    many = {f"x{number}": 0 for number in range(MAX_EXTRA_FIELDS)}
    assert "1,024" in refusal(ask(**many), 400)


def test_a_schema_is_enforced_wherever_a_server_takes_it(ask):
    for each in [
        {"json_schema": {"schema": SEVEN}},
        {"type": "json_object", "schema": SEVEN},
        {"type": "json_object", "json_schema": {"schema": SEVEN}},
        {"type": "json_schema", "schema": SEVEN},
    ]:
        assert text(ask(response_format=each)) == "7"
    assert (
        text(ask(response_format={"type": "json_schema", "json_schema": {"name": "a"}}))[0] == "{"
    )


@pytest.mark.parametrize("kind", ["text", "json_object"])
def test_an_empty_schema_leaves_the_type_in_force(ask, kind):
    wanted = tokens(ask(response_format={"type": kind}))
    for empty in ({"schema": {}}, {"json_schema": {"name": "", "schema": {}}}):
        assert tokens(ask(response_format={"type": kind} | empty)) == wanted


def test_values_of_openai_and_tgi(ask):
    greedy = tokens(ask(temperature=0))
    assert greedy != tokens(ask()) == tokens(ask(do_sample=True, stop=[""]))
    assert greedy == tokens(ask(top_p=0)) == tokens(ask(do_sample=False))
    assert len(tokens(ask(max_completion_tokens=2))) == 2


def test_a_completion_may_ask_for_no_tokens(api):
    response = api.http.post(COMPLETIONS, json=BODY | {"max_tokens": 0})
    assert (text(response), tokens(response)) == ("", [])


def test_include_reasoning(api):
    body = BODY | THINKING | {"thinking_token_budget": 2}
    _, answer = text(api.http.post(CHAT, json=body)).split("</think>")
    body |= {"include_reasoning": False}
    message = api.http.post(CHAT, json=body).json()["choices"][0]["message"]
    assert answer
    assert {key for key, value in message.items() if value} == {"role", "content"}
    assert message["content"] == answer
    chunks = events(api.http.post(CHAT, json=body | {"stream": True}))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta["content"] for delta in deltas) == answer
    assert not any("reasoning" in delta for delta in deltas)


def test_thinking_token_budget(api, ask):
    free = ask(**THINKING)
    assert "</think>" not in text(free)
    closing = api.http.post("/tokenize", json={"prompt": "</think>"}).json()["tokens"]
    expected = tokens(free)[:2] + closing
    assert tokens(ask(**THINKING, thinking_token_budget=2))[: len(expected)] == expected
    refused = ask(thinking_token_budget=2, response_format={"type": "json_object"})
    assert refusal(refused, 400).startswith("thinking_token_budget")


def test_reasoning_effort_switches_thinking(api, twin):
    template = "{{ messages[0].content }}{{ '<think></think>' if enable_thinking is false }}"

    def prompt(**fields):
        chat = bodies.ChatBody(messages=HI, **fields).chat(ServerSettings(chat_template=template))
        return chat.render(run(twin.engine.resolve_adapters(None)).vocabulary)

    assert prompt(reasoning_effort="none") == "Hi<think></think>"
    assert prompt() == prompt(reasoning_effort="low") == "Hi"
    assert prompt(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}) == "Hi"
    # This template has no switch.
    response = api.http.post(CHAT, json=BODY | THINKING | {"reasoning_effort": "none"})
    assert text(response).startswith("</think>")
