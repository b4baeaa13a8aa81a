"""How items reach the prompt, and how bad ones are refused."""

import pytest

from tests.server.openai.responses.helpers import TOOLS, post, prompt_of
from tests.server.rig import refusal

USER = {"role": "user", "content": "Hi"}
CALL = {"type": "function_call", "call_id": "c1", "name": "one", "arguments": '{"a": 1}'}
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "Done"}


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def test_items_give_the_prompt_of_the_same_chat(rig, client):
    items = [
        {"role": "developer", "content": "Rules"},
        {"type": "message", "role": "user", "content": parts("input_text", "A", "B")},
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [],
            "content": parts("reasoning_text", "Hm"),
        },
        {"role": "assistant", "id": "msg_1", "content": parts("output_text", "Wait")},
        CALL,
        CALL | {"call_id": "c2"},
        {"role": "assistant", "content": "more"},
        OUTPUT,
        OUTPUT | {"call_id": "c2", "output": parts("input_text", "Too")},
        {"type": "reasoning", "summary": parts("summary_text", "So")},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        USER,
    ]
    function = {"name": "one", "arguments": CALL["arguments"]}
    calls = [{"id": each, "type": "function", "function": function} for each in ("c1", "c2")]
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "developer", "content": "Rules"},
        {"role": "user", "content": "A\nB"},
        {"role": "assistant", "reasoning": "Hm", "content": "Wait\nmore", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c1", "content": "Done"},
        {"role": "tool", "tool_call_id": "c2", "content": "Too"},
        {"role": "assistant", "reasoning": "So", "content": "No"},
        USER,
    ]
    functions = [{"name": each["name"], "parameters": each["parameters"]} for each in TOOLS]
    tools = [{"type": "function", "function": each} for each in functions]
    chat = {"messages": messages, "tools": tools, "reasoning_effort": "low"}
    expected = rig.http.post("/tokenize", json=chat).json()["tokens"]
    fields = {"input": items, "instructions": "Be brief", "tools": TOOLS}
    fields["reasoning"] = {"effort": "low", "summary": "auto"}
    assert post(rig, return_token_ids=True, **fields).json()["prompt_token_ids"] == expected
    assert client.responses.input_tokens.count(**fields).input_tokens == len(expected)


def test_truncation_drops_the_first_turns_and_leaves_room_for_the_answer(rig):
    turns = [
        {"role": role, "content": f"{role}{index} " + "word " * 40}
        for index in range(20)
        for role in ("user", "assistant")
    ]
    fields = {"instructions": "Rules", "input": [*turns, USER], "stop": [*"aeiou "]}
    assert "maximum context length" in refusal(post(rig, **fields), 400)
    fields |= {"truncation": "auto", "max_output_tokens": 300}
    prompt = prompt_of(rig, **fields)
    first = next(index for index in range(20) if f"user{index} " in prompt)

    def size(**changes):
        body = fields | changes
        return post(rig, path="/v1/responses/input_tokens", **body).json()["input_tokens"]

    kept = {"input": [*turns[2 * first :], USER], "truncation": "disabled"}
    assert prompt == prompt_of(rig, **fields | kept)
    longer = size(**kept | {"input": [*turns[2 * first - 2 :], USER]})
    assert size() == size(**kept) <= 1024 - 300 < longer
    assert "maximum context" in refusal(post(rig, **fields | {"input": "word " * 2000}), 400)


def content(part):
    return {"input": [USER, {"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"tools": [TOOLS[0], {"type": "web_search"}]}, "tools[1].type is 'web_search'"),
        ({"tools": [{"type": "function", "function": TOOLS[0]}]}, "tools[0] has a chat's shape"),
        ({"tools": [TOOLS[0] | {"name": "max_tokens !"}]}, "tools[0].name is 'max_tokens !'"),
        ({"tools": [TOOLS[0] | {"parameters": 1}]}, "tools[0].parameters is 1"),
        ({"tools": TOOLS * 129}, "tools: List should have at most 256"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice.type is 'file_s"),
        ({"tools": TOOLS, "tool_choice": TOOLS[0] | {"name": "x"}}, "tool_choice.name is 'x'"),
        (
            {"tools": TOOLS[:1], "tool_choice": {"type": "allowed_tools", "tools": TOOLS}},
            "tool_choice.tools[1] is ",
        ),
        ({"background": True}, "background: not supported"),
        ({"conversation": "conv_1"}, "conversation: not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt: not supported"),
        ({"max_tokens": 5}, "max_tokens: not supported; use max_output_tokens"),
        ({"messages": [USER]}, "messages: not supported; use input"),
        ({"documents": [{"text": "x"}]}, "documents: not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format: not supported"),
        ({"n": 2}, "n: not supported"),
        ({"prompt_logprobs": 0}, "prompt_logprobs: not supported"),
        ({"instruction": "x"}, "body: 'instruction' is not a field; did you mean 'instructions'"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode: not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema is None"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format "),
        ({"min_tokens": 2}, "min_tokens is 2"),
        ({"metadata": {"x": "x" * 2**22}}, "metadata is too long"),
        ({"input": None}, "input is missing"),
        ({"input": [1]}, "input: Input should be"),
        ({"input": [USER, {"type": "web_search_call"}]}, "input[1].type is 'web_search_call'"),
        ({"input": [USER, {"type": ["x"]}]}, "input[1].type is ['x']"),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role is 'tool'"),
        ({"input": [{"role": "user"}]}, "input[0].content is None"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id is None"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input[0].content is None"),
        (content({"type": "input_file"}), "input[1].content[0].type is 'input_file'"),
        (content({"type": "input_audio"}), "input[1].content[0].type is 'input_audio'"),
        (content({"type": "input_image"}), "input[1].content[0].image_url must be"),
        (content({"type": "input_image", "file_id": "a"}), "input[1].content[0].file_id is not"),
        (content({"type": "input_file"}), "input[1].content[0].type is 'input_file'"),
        (
            {"instructions": "x", "input": [USER, CALL, CALL | {"arguments": "{"}, OUTPUT]},
            "input[2].arguments must be valid JSON",
        ),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_a_refusal_names_the_clients_field(rig, fields, start):
    message = refusal(post(rig, **fields), 400)
    assert message.startswith(start)
    assert "messages[" not in message


def test_fields_that_ask_for_nothing_pass(rig):
    fields = {"background": False, "conversation": None, "user": "u", "max_tool_calls": 1, "n": 1}
    fields |= {"include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}}
    assert post(rig, tools=[], tool_choice="auto", service_tier="auto", **fields).status_code == 200
