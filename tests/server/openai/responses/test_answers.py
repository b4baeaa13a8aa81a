"""What OpenAI's client gets, whole and streamed, from a model that a grammar holds to a script."""

import json
from typing import Literal

import openai
import pytest
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.server.openai.responses.helpers import SCHEMA, TOOLS, call, post, scripted
from tests.server.rig import refusal, until

EVENTS = TypeAdapter(ResponseStreamEvent)
LOGPROBS = ["message.output_text.logprobs"]


def summary(item):
    if item.type == "function_call":
        return item.name, item.arguments, item.status
    return item.type, item.content[0].text, item.status


def essence(response):
    fields = response.to_dict() | dict.fromkeys(["id", "created_at", "completed_at"])
    fields["usage"] = fields["usage"] | {"input_tokens_details": None}
    return fields | {"output": [each | {"id": 0, "call_id": 0} for each in fields["output"]]}


def ask(client, **fields):
    """The whole response and the stream's items, once the stream has been checked against it."""
    fields = {"model": "base", "input": "Hi", "seed": 0, "max_output_tokens": 300} | fields
    whole = Response.model_validate(client.responses.create(extra_body=fields).to_dict())
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    events = [*client.responses.create(stream=True, extra_body=fields)]
    for event in events:
        EVENTS.validate_python(event.to_dict())
        state.handle_event(event)
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert [each.type for each in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1].type == f"response.{whole.status}"
    assert essence(events[-1].response) == essence(whole)
    items = [event.item for event in events if event.type == "response.output_item.done"]
    for item in items:
        deltas = [e for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        assert "".join(event.delta for event in deltas) == summary(item)[1]
        if item.type == "message":
            scores = [each.logprob for event in deltas for each in event.logprobs]
            assert scores == [each.logprob for each in item.content[0].logprobs]
    return whole, items


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "a"},
        {"model": "base", "lora_weights": {"a": 0.5}, "top_k": 5, "repetition_penalty": 1.5},
    ],
)
def test_the_answer_is_the_chats(client, rig, fields):
    fields = fields | {"seed": 3, "ignore_eos": True, "return_token_ids": True}
    whole, _ = ask(client, instructions="Be brief.", max_output_tokens=9, top_logprobs=2, **fields)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    fields |= {"messages": messages, "max_tokens": 9, "logprobs": True, "top_logprobs": 2}
    chat = rig.http.post("/v1/chat/completions", json=fields).json()
    [choice], [message] = chat["choices"], whole.output
    assert (whole.prompt_token_ids, whole.token_ids) == (
        chat["prompt_token_ids"],
        choice["token_ids"],
    )
    assert summary(message) == ("message", choice["message"]["content"], "incomplete")
    assert message.content[0].to_dict()["logprobs"] == choice["logprobs"]["content"]
    assert whole.system_fingerprint == chat["system_fingerprint"] is not None
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    usage, length = whole.usage, len(whole.prompt_token_ids)
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (length, 9, length + 9)
    line = f"id={whole.id} model={fields['model']!r} prompt_tokens={length} completion_tokens=9"
    until(lambda: line in rig.server.log.read_text())


def test_reasoning_text_and_calls_are_items(client, rig):
    text = f"<think>Let me see.</think>\n\nt é 😀{call('one')}\n{call('two', 2)}"
    whole, items = ask(client, tools=TOOLS, include=LOGPROBS, **scripted(text))
    expected = [
        ("reasoning", "Let me see.", "completed"),
        ("message", "t é 😀", "completed"),
        ("one", '{"a": 1}', "completed"),
        ("two", '{"a": 2}', "completed"),
    ]
    assert [*map(summary, whole.output)] == [*map(summary, items)] == expected
    scored = b"".join(bytes(each.bytes) for each in whole.output[1].content[0].logprobs)
    assert scored.decode().strip("\n<") == "t é 😀"

    fields = scripted(text) | {"return_token_ids": True, "include_reasoning": False}
    hidden, _ = ask(client, tools=TOOLS, **fields)
    assert [*map(summary, hidden.output)] == expected[1:]
    count = hidden.usage.output_tokens_details.reasoning_tokens
    assert count == whole.usage.output_tokens_details.reasoning_tokens
    starts = [
        rig.http.post("/detokenize", json={"tokens": hidden.token_ids[:end]}).json()["prompt"]
        for end in (count - 1, count)
    ]
    assert ["Let me see." in each for each in starts] == [False, True]


def test_a_broken_call_is_text(client, rig):
    text = 'Well.<tool_call>\n{"name": "one", "arguments": {"a": 1, oops'
    whole, items = ask(client, tools=TOOLS, **scripted(text))
    assert [*map(summary, whole.output)] == [("message", text, "completed")]
    assert [each.status for each in items if each.type == "function_call"] == ["incomplete"]
    references = [{"type": "item_reference", "id": each.id} for each in items]
    for sent in references, [each.to_dict() for each in items]:
        assert post(rig, input=sent).status_code == 200


def test_an_empty_answer_is_an_empty_message(client):
    whole, _ = ask(client, stop_token_ids=[0], logit_bias={0: 100})
    assert [*map(summary, whole.output)] == [("message", "", "completed")]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "two"},
        {"type": "allowed_tools", "mode": "required", "tools": [TOOLS[1]]},
    ],
)
def test_a_call_can_be_forced(client, choice):
    fields = {"parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    whole, _ = ask(client, tools=TOOLS, tool_choice=choice, **fields)
    [item] = whole.output
    assert item.name == "two"
    assert json.loads(item.arguments) in ({"a": 1}, {"a": 2})


def test_only_a_strict_function_needs_a_schema_that_a_grammar_can_hold(rig):
    unique = {"type": "array", "uniqueItems": True}
    tool = TOOLS[0] | {"parameters": SCHEMA | {"properties": {"a": unique}}}
    assert post(rig, tools=[tool]).json()["tools"][0]["strict"] is False
    assert "uniqueItems" in refusal(post(rig, tools=[tool | {"strict": True}]), 400)


def test_the_clients_helpers_parse_a_format(client):
    class Pick(BaseModel):
        colour: Literal["red", "blue"]

    fields = {"model": "base", "input": "Hi", "text_format": Pick, "metadata": {"run": "7"}}
    parsed = client.responses.parse(temperature=0, **fields)
    with client.responses.stream(temperature=0, **fields) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    assert isinstance(parsed.output_parsed, Pick)
    assert (parsed.text.format.name, parsed.metadata) == ("Pick", {"run": "7"})


def test_a_salt_parts_cached_prefixes(rig):
    def cached(salt):
        usage = post(rig, input="word " * 80, cache_salt=salt).json()["usage"]
        return usage["input_tokens_details"]["cached_tokens"] > 0

    assert [*map(cached, "xxy")] == [False, True, False]
