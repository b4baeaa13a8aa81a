"""JSON that comes inside a string is held to the limits of a body, before it is parsed."""

import json

import pytest

from multigraft.api.structured_outputs import StructuredOutputsParams
from multigraft.errors import InvalidRequestError
from multigraft.text.chat.messages import template_messages
from multigraft.text.tool_calls.formats import CallFormat, OutputFormats
from multigraft.text.tool_calls.tools import check_tools
from multigraft.utils.json_shape import MAX_NESTING, MAX_PARTS, MAX_VALUES


def chat(*arguments):
    return [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": each}}]}
        for each in arguments
    ]


def listed(item, count):
    return "[" + f"{item}," * count + "0]"


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: listed("[]", MAX_PARTS), "262,144 arrays, objects and keys"),
        (lambda: listed("0", MAX_VALUES), "2,097,152 values"),
        (lambda: "[" * (MAX_NESTING + 1) + "]" * (MAX_NESTING + 1), "128 levels"),
    ],
)
def test_a_string_past_a_limit_is_never_parsed(monkeypatch, make, named):
    parsed, text = [], make()
    monkeypatch.setattr(json, "loads", parsed.append)
    with pytest.raises(InvalidRequestError, match=rf"{named}, at messages\[0\].tool_calls\[0\]"):
        template_messages(chat(text))
    tools = check_tools([{"function": {"name": "f"}}], "auto", True)
    with pytest.raises(InvalidRequestError, match=f"structured_outputs.json .*{named}"):
        tools.formats(StructuredOutputsParams(json=text), OutputFormats(calls=CallFormat()))
    assert not parsed


def test_a_chats_calls_share_the_limits():
    with pytest.raises(InvalidRequestError, match=r"262,144 .* at messages\[3\]"):
        template_messages(chat(*[listed("0", 9), listed("[]", MAX_PARTS // 2)] * 2))


def test_brackets_within_a_string_do_not_count():
    arguments = {"code": '\\"[' * MAX_PARTS + "\ud800"}
    [message] = template_messages(chat(json.dumps(arguments, ensure_ascii=False)))
    assert message["tool_calls"][0]["function"]["arguments"] == arguments
