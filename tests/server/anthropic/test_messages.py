"""Anthropic's client on the tiny model, which a grammar holds to a script where that is needed."""

import json
import re
from contextlib import suppress
from typing import Literal

import anthropic
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from pydantic import BaseModel, ValidationError

from multigraft.errors import InvalidRequestError
from multigraft.server.anthropic.bodies import MessagesBody
from multigraft.server.anthropic.request import MessagesRequest
from tests.server.rig import until

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
SCHEMA |= {"additionalProperties": False}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("one", "two")]
ONE, TWO = (
    f'<tool_call>{{"name": "{n}", "arguments": {{"a": 1}}}}</tool_call>' for n in ("one", "two")
)
USES = [("tool_use", "one", {"a": 1}), ("tool_use", "two", {"a": 1})]
EVENTS = re.compile(
    "message_start ping (content_block_start (content_block_delta )+content_block_stop )*"
    "message_delta message_stop"
)


def script(text):
    return {"structured_outputs": {"grammar": f"start: {json.dumps(text)}", "reasoning_end": ""}}


def request(**fields):
    usual = {"seed": 0, "return_token_ids": True}
    return {"model": "base", "messages": HI, "max_tokens": 99, "extra_body": usual | fields}


def blocks(message):
    keys = ("type", "text", "thinking", "name", "input")
    found = (block.to_dict() for block in message.content)
    return [tuple(block[key] for key in keys if key in block) for block in found]


def summary(message):
    signatures = [getattr(block, "signature", None) for block in message.content]
    ending = message.stop_reason, message.stop_sequence, message.usage.output_tokens
    return blocks(message), signatures, ending


def ask(client, **fields):
    """The whole answer, once the client has put the same together from a stream."""
    whole = client.messages.create(**request(**fields))
    with client.messages.stream(**request(**fields)) as stream:
        joined = stream.get_final_message()
    assert summary(joined) == summary(whole)
    return whole


def prompt(shared, **fields):
    body = {"messages": HI, "max_tokens": 1, "return_token_ids": True} | fields
    response = shared.http.post("/v1/messages?beta=true", json=body)
    assert response.status_code == 200, response.text
    tokens = response.json()["prompt_token_ids"]
    count = shared.http.post("/v1/messages/count_tokens?beta=true", json=body).json()
    assert count == {"input_tokens": len(tokens)}
    return shared.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_a_stream_has_a_block_for_each_part(shared, client):
    fields = {"tools": TOOLS} | script(f"<think>Hm.</think>Well.{ONE}{TWO}")
    answer = ask(client, **fields)
    assert blocks(answer) == [("thinking", "Hm."), ("text", "Well."), *USES]
    assert answer.stop_reason == "tool_use"
    assert answer.content[0].signature
    assert answer.content[2].id != answer.content[3].id
    text = shared.http.post("/v1/messages", json={"messages": HI, "stream": True} | fields).text
    events = [re.fullmatch("event: (.*)\ndata: (.*)", each) for each in text.split("\n\n")[:-1]]
    assert all(json.loads(event[2])["type"] == event[1] for event in events)
    assert EVENTS.fullmatch(" ".join(event[1] for event in events))


@pytest.mark.parametrize(
    ("text", "fields", "wanted", "reason"),
    [
        ("Yes.", {}, [("text", "Yes.")], "end_turn"),
        ("Yes, no.", {"stop_sequences": ["?", ","]}, [("text", "Yes")], "stop_sequence"),
        ("Yes.", {"max_tokens": 0}, [], "max_tokens"),
        (ONE, {"tool_choice": {"type": "none"}}, [("text", ONE)], "end_turn"),
        (
            ONE + TWO,
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            USES[:1],
            "tool_use",
        ),
    ],
)
def test_scripted_answers(client, text, fields, wanted, reason):
    answer = ask(client, tools=TOOLS, **script(text), **fields)
    assert (blocks(answer), answer.stop_reason) == (wanted, reason)
    assert answer.stop_sequence == ("," if reason == "stop_sequence" else None)
    assert answer.usage.output_tokens == len(answer.token_ids)


def test_a_stream_with_a_broken_call_asks_for_no_call_to_be_run(shared, client):
    broken = ONE.replace("1}}</tool_call>", "12345678")
    fields = request(tools=TOOLS, **script(TWO + broken))
    whole = client.messages.create(**fields)
    assert (blocks(whole), whole.stop_reason) == ([USES[1], ("text", broken)], "tool_use")
    with shared.pulled("slow"), client.messages.stream(**fields) as stream:
        joined = stream.get_final_message()
    assert [block.type for block in joined.content] == ["tool_use", "tool_use", "text"]
    assert joined.stop_reason == "end_turn"


def test_the_tool_runner_loops_at_its_defaults(client):
    @anthropic.beta_tool
    def one(a: int) -> str:
        return "Done " * 50

    runner = client.beta.messages.tool_runner(
        tools=[one], max_iterations=2, **request(**script(ONE))
    )
    first, second = (len(message.prompt_token_ids) for message in runner)
    assert second > first + 50


def test_an_eager_tool_runner_runs_no_broken_call(shared, client):
    ran = []

    @anthropic.beta_tool
    def one(a: int = 0) -> str:
        ran.append(a)
        return "Done"

    fields = request(**script(ONE + ONE.replace("1}}</tool_call>", "12345678, oops")))
    options = {"tools": [one], "stream": True, "run_tools_eagerly": True, "max_iterations": 1}
    with shared.pulled("slow"):
        for stream in client.beta.messages.tool_runner(**options, **fields):
            kinds = [block.type for block in stream.get_final_message().content]
    assert kinds == ["tool_use", "tool_use", "text"]
    assert ran == [1]


def test_a_number_too_large_for_json_readers_is_text(client):
    call = ONE.replace('"a": 1', '"a": [1e999, 2, 0.5]')
    answer = client.messages.create(**request(tools=TOOLS, **script(call)))
    assert answer.content[0].input == {"a": ["1e999", 2, 0.5]}


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "two"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_a_forced_call(client, choice):
    answer = ask(client, tools=TOOLS, tool_choice=choice, thinking={"type": "disabled"})
    [(_, name, arguments)] = blocks(answer)
    assert name == choice.get("name", name)
    assert arguments in ({"a": 1}, {"a": 2})
    assert answer.stop_reason == "tool_use"


def test_a_structured_output_is_parsed(client):
    class Colour(BaseModel):
        name: Literal["red", "blue"]

    fields = request(thinking={"type": "disabled"})
    assert client.messages.parse(output_format=Colour, **fields).parsed_output.name
    older = {"type": "json_schema", "schema": SCHEMA}
    answer = ask(client, output_format=older, thinking={"type": "disabled"})
    assert json.loads(answer.content[0].text).keys() == {"a"}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_keeps_to_its_budget_and_comes_back(shared, client, display):
    thinking = {"type": "enabled", "budget_tokens": 3, "display": display}
    answer = ask(client, thinking=thinking, max_tokens=12)
    thought, text = answer.content
    assert bool(thought.thinking) == (display == "summarized")
    said = shared.http.post("/detokenize", json={"tokens": answer.token_ids[:3]}).json()["prompt"]
    turn = {"role": "assistant", "content": [block.to_dict() for block in answer.content]}
    wanted = f"[user]Hi[assistant]<think>{said}</think>{text.text}[user]Hi[assistant]"
    assert prompt(shared, messages=[*HI, turn, *HI]) == wanted


def test_thinking_has_its_block_without_a_flag(api):
    messages = [*HI, {"role": "assistant", "content": "<think>Well"}]
    body = {"messages": messages, "max_tokens": 2, "seed": 0}
    [block] = api.http.post("/v1/messages", json=body).json()["content"]
    assert block["type"] == "thinking"


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"messages": [*HI, {"role": "assistant", "content": "It"}]}, "[user]Hi[assistant]It"),
        ({"messages": [*HI, {"role": "assistant", "content": ""}]}, "[user]Hi[assistant]"),
        ({"messages": HI * 2, "system": ""}, "[user]Hi\nHi[assistant]"),
        ({"output_config": {"effort": "low"}}, "[user]Hi[assistantlow]<think>"),
        ({"thinking": {"type": "adaptive"}}, "[user]Hi[assistant]<think>"),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
            "[user]Hi[assistantnone]",
        ),
        (
            {"tools": [{"name": "f", "input_schema": {}, "input_examples": [{}]}]},
            '{"type": "function", "function": {"name": "f", "description": "Example inputs: [{}]",'
            ' "parameters": {}}}[user]Hi[assistant]',
        ),
    ],
)
def test_prompts(shared, fields, wanted):
    assert prompt(shared, **fields) == wanted


def test_a_request_as_claude_code_sends_it(shared):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"é": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("No")], "is_error": True}
    fields = {
        "system": [text("x-anthropic-billing-header: cch=eb6c6;"), text("Be"), text("brief.")],
        "messages": [
            *HI,
            {"role": "system", "content": "Once.", "clear_at": "next_user_message"},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
            {"role": "user", "content": [result]},
            {"role": "system", "content": [text("Hurry.")]},
        ],
        "metadata": {"user_id": "me"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "speed": "fast",
    }
    assert prompt(shared, **fields) == (
        "[system]Be\nbrief.[user]Hi"
        '[assistant]<tool_call>{"name": "f", "arguments": {"é": 1}}</tool_call>'
        "[tool1]Error: No\n\nHurry.[assistant]"
    )


def test_the_responses_api_moves_late_system_messages_too(shared):
    rule = {"role": "developer", "content": "Rule."}
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": "No"}
    body = {"instructions": "Be brief.", "input": [rule, *HI, call, output, rule]}
    body |= {"max_output_tokens": 1, "return_token_ids": True}
    tokens = shared.http.post("/v1/responses", json=body).json()["prompt_token_ids"]
    assert shared.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == (
        "[system]Be brief.\n\nRule.[user]Hi"
        '[assistant]<tool_call>{"name": "f", "arguments": {}}</tool_call>'
        "[tool1]No\n\nRule.[assistant]"
    )


def test_usage_and_the_two_limits_on_length(client):
    messages = [{"role": "user", "content": "Usage " + "word " * 1000}]
    count = client.messages.count_tokens(model="base", messages=messages).input_tokens
    first, second = (
        client.beta.messages.create(betas=["any"], **request(messages=messages, max_tokens=limit))
        for limit in (2, 99)
    )
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (count, 0)
    assert second.usage.input_tokens == count - second.usage.cache_read_input_tokens < 99
    assert (first.stop_reason, first.usage.output_tokens) == ("max_tokens", 2)
    assert second.stop_reason == "model_context_window_exceeded"
    assert second.usage.output_tokens == 1024 - count


def test_adapters_pins_and_their_records(shared, client):
    base, tuned = (ask(client, model=name, max_tokens=7) for name in ("base", "a"))
    assert base.token_ids != tuned.token_ids
    assert (tuned.model, base.system_fingerprint) == ("a", None)
    for fields in ({"model": f"a@{tuned.system_fingerprint}"}, {"lora_weights": {"a": 1}}):
        assert ask(client, max_tokens=7, **fields).token_ids == tuned.token_ids
    cards = [(card.id, card.type, card.max_input_tokens) for card in client.models.list()]
    assert cards == [("base", "model", 1024), ("a", "model", 1024)]
    assert client.models.retrieve("a").display_name == "a"
    line = re.compile(f"/v1/messages.*{tuned.id}.*completion_tokens=7")
    until(lambda: line.search(shared.server.log.read_text()))


def user(*content):
    return {"messages": [{"role": "user", "content": [*content]}]}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        (user({"type": "document"}), "messages[0].content[0].type is 'document'"),
        (user({"type": "image"}), "messages[0].content[0].source is not valid"),
        (
            user({"type": "image", "source": {"type": "file"}}),
            "messages[0].content[0].source.file_id",
        ),
        (
            user({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "document"}]}),
            "messages[0].content[0].content[0].type is 'document'",
        ),
        (user({"type": "tool_use"}), "messages[0].content[0].type is 'tool_use'"),
        (user({"type": "text"}), "messages[0].content[0].text is None"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"system": 5}, "system is 5"),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools[0].type is 'web_search'"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "tools[0].defer_loading"),
        ({"tools": [TOOLS[0] | {"name": "a b"}]}, "tools[0].name is"),
        ({"tools": [TOOLS[0] | {"input_schema": {"type": "null"}}]}, "tools[0].input_schema is"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice.name is"),
        ({"tool_choice": {"type": "any"}}, "tool_choice.type is 'any'"),
        ({"thinking": {"type": "enabled", "budget_tokens": -2}}, "thinking.budget_tokens is"),
        ({"mcp_servers": [{}]}, "mcp_servers: not supported"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management.edits[0]"),
        ({"output_config": {"task_budget": {"total": 1}}}, "output_config.task_budget"),
        ({"stop": "a"}, "stop: not supported; use stop_sequences"),
        ({"stop_sequence": "a"}, "body: 'stop_sequence' is not a field"),
        ({"temprature": 0}, "body: 'temprature' is not a field"),
        ({"n": 2}, "n: not supported"),
    ],
)
def test_both_routes_name_what_they_refuse(shared, fields, start):
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        response = shared.http.post(path, json={"messages": HI} | fields)
        assert (response.status_code, response.json()["type"]) == (400, "error")
        assert response.json()["error"]["type"] == "invalid_request_error"
        assert response.json()["error"]["message"].startswith(start)


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"output_config": {"format": {"schema": {"type": "x"}}}}, "output_config.format "),
        ({"output_format": {"schema": {"type": "x"}}}, "output_format "),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}}
            | {"tools": [TOOLS[0] | {"strict": True}]},
            "thinking has a budget; expected adaptive",
        ),
        (user({"type": "text", "text": "word " * 1024}), "prompt is too long"),
    ],
)
def test_the_engines_errors_are_in_the_clients_words(client, fields, start):
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(stream=True, **request(**fields))
    assert caught.value.body["error"]["message"].startswith(start)


def test_an_error_counts_messages_as_the_client_does(client):
    turns = [*HI, *HI, *HI, {"role": "assistant", "content": "Yes."}, *HI]
    with pytest.raises(anthropic.BadRequestError, match=r"leaves out messages\[3\], so"):
        ask(client, messages=turns, chat_template_kwargs={"hidden": "assistant"})


def test_each_field_of_anthropics_client_is_classed():
    known = MessagesBody.model_fields.keys() | MessagesBody.table.keys()
    assert MessageCreateParamsBase.__annotations__.keys() <= known


def test_errors_from_elsewhere_have_the_envelope_and_a_record(shared, client):
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.messages.count_tokens(model="nobody", messages=HI)
    assert caught.value.body["error"]["type"] == "not_found_error"
    until(lambda: re.search("count_tokens.*404.*NotFoundError", shared.server.log.read_text()))
    for response, kind in (
        (shared.http.get("/v1/messages/batches"), "not_found_error"),
        (shared.http.post("/v1/messages", headers={"Host": "a.example"}), "permission_error"),
        (shared.http.post("/v1/messages", content=b" " * (17 << 20)), "request_too_large"),
    ):
        assert (response.json()["type"], response.json()["error"]["type"]) == ("error", kind)


def test_any_shape_of_a_body_is_translated_or_refused():
    def places(value):
        for key in [*value] if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    use = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "", "status": "failed"}
    thought = {"type": "thinking", "thinking": "", "signature": "multigraft:SG0u"}
    body = {
        "system": [{"type": "text", "text": "a"}],
        "messages": [{"role": "assistant", "content": [thought, use]}, *user(result)["messages"]],
        "tools": [{"type": "custom", "name": "f", "description": "F", "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
        "context_management": {"edits": [{"type": "clear_thinking", "keep": "all"}]},
    }
    assert MessagesRequest(MessagesBody(**body)).chat.messages[1]["reasoning"] == "Hm."
    for owner, key in [*places(body)]:
        usual = owner[key]
        for owner[key] in (None, 1, True, "", "multigraft:é", [], [[]], {}, {"a": {}}, usual):
            with suppress(InvalidRequestError, ValidationError):
                MessagesRequest(MessagesBody(**body))
