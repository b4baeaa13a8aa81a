"""Other ways to render a chat, where a template drops part of it or fails on an ordinary one."""

import json
import re
from collections.abc import Collection
from functools import partial
from itertools import takewhile
from typing import Any

from multigraft.text.chat.inputs import ChatInputs, Render, new_nonce
from multigraft.text.chat.parts import joined
from multigraft.text.tool_calls.formats import CALL_FORMATS, CallFormat
from multigraft.text.tool_calls.templates import calls_of

_MAX_CHARS_BEFORE_NAME = 32  # from the start of a call, as in `[TOOL_CALLS][{"name": "`


def one_call_a_message(render: Render, _: Collection[int], __: str, inputs: ChatInputs) -> str:
    """gpt-oss's template writes only a message's first call, and names each result after it."""
    messages: list[dict[str, Any]] = []
    waiting: dict[int, Any] = {}  # the calls that have had no result yet, by their places
    places: dict[str, int] = {}
    words: dict[str, Any] = {}
    for message in (*inputs.messages, {"role": ""}):
        if message["role"] == "tool" and waiting:
            place = places.pop(str(message.get("tool_call_id")), -1)
            due = [waiting.pop(place if place in waiting else next(iter(waiting)))]
        else:
            due, waiting = [*waiting.values()], {}
        for call in due:
            messages.append(words | {"tool_calls": [call]})
            words = {"role": words["role"]}
        if calls := message.get("tool_calls"):
            words, waiting = message, dict(enumerate(calls))
            places = {str(call.get("id")): place for place, call in reversed(waiting.items())}
        else:
            messages.append(message)
    return render(inputs._replace(messages=messages[:-1]))


def words_before_calls(
    render: Render, positions: Collection[int], template: str, inputs: ChatInputs
) -> str:
    """Mistral's templates drop the content beside calls, which the model wrote before them."""
    nonce, opening, messages = new_nonce(), _call_format(template).opening, list(inputs.messages)
    for index in positions:
        if opening and (calls := messages[index].get("tool_calls")):
            function = calls[0]["function"]
            tagged = function | {"name": f"{nonce}{index:08}{function.get('name')}"}
            messages[index] = messages[index] | {
                "tool_calls": [calls[0] | {"function": tagged}, *calls[1:]]
            }
    start = f"{re.escape(opening)}.{{0,{_MAX_CHARS_BEFORE_NAME}}}?"
    return re.sub(
        rf"({start})?{nonce}(\d{{8}})",
        lambda call: joined(messages[int(call[2])]["content"]) + call[1] if call[1] else "",
        render(inputs._replace(messages=messages)),
        flags=re.DOTALL,
    )


def calls_in_content(
    render: Render, positions: Collection[int], template: str, inputs: ChatInputs
) -> str:
    """Granite's template ignores `tool_calls`, and Llama 3.1's ignores content beside them."""
    call_format, messages = _call_format(template), list(inputs.messages)
    for index in positions:
        messages[index] = message = dict(messages[index])
        lines = [message["content"]] if message.get("content") else []
        lines += _written([call["function"] for call in message.pop("tool_calls", ())], call_format)
        message["content"] = "\n".join(lines)
    return render(inputs._replace(messages=messages))


def system_in_last_question(
    render: Render, positions: Collection[int], _: str, inputs: ChatInputs
) -> str:
    """Mistral's templates move the system message there only if the question comes last."""
    messages, first = list(inputs.messages), inputs.messages[0]
    last = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
    if 0 in positions and first["role"] == "system" and 0 < last < len(messages) - 1:
        content = "\n\n".join(each.get("content", "") for each in (first, messages[last]))
        messages[0], messages[last] = first | {"content": ""}, messages[last] | {"content": content}
    return render(inputs._replace(messages=messages))


def words_as_an_answer(render: Render, _: Collection[int], __: str, inputs: ChatInputs) -> str:
    """gpt-oss's template takes content beside calls for reasoning, which later turns drop."""
    return render(_words_apart(inputs))


def instructions_joined(render: Render, _: Collection[int], __: str, inputs: ChatInputs) -> str:
    """gpt-oss's template has one place for a system message or a developer's."""
    messages = inputs.messages
    if first := [*takewhile(lambda each: each["role"] in ("system", "developer"), messages)]:
        content = "\n\n".join(each.get("content", "") for each in first)
        messages = [first[0] | {"content": content}, *messages[len(first) :]]
    return render(inputs._replace(messages=messages))


def with_tools_in_system(inputs: ChatInputs) -> ChatInputs:
    """Phi-4-mini's template reads the tools as JSON in a system message."""
    if not inputs.tools:
        return inputs
    first, *rest = inputs.messages
    if first["role"] != "system":
        first, rest = {"role": "system", "content": ""}, inputs.messages
    functions = [each.get("function", each) for each in inputs.tools]
    tools = json.dumps(functions, ensure_ascii=False)
    return inputs._replace(messages=[{"tools": tools} | first, *rest])


def _words_apart(inputs: ChatInputs) -> ChatInputs:
    messages = []
    for message in inputs.messages:
        if message.get("content") and message.get("tool_calls"):
            messages.append({key: message[key] for key in ("role", "content")})
            messages.append(message | {"content": ""})
        else:
            messages.append(message)
    return inputs._replace(messages=messages)


def _described_tools(inputs: ChatInputs) -> ChatInputs:
    def described(tool: Any) -> Any:
        if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
            return tool
        return tool | {"function": function | {"description": function.get("description") or ""}}

    return inputs._replace(tools=inputs.tools and [*map(described, inputs.tools)])


def _call_format(template: str) -> CallFormat:
    formats = CALL_FORMATS.values()
    named = (each for each in formats if each.opening and each.opening in template)
    return calls_of(template) or next(named, CallFormat())


def _written(functions: list[dict[str, Any]], call_format: CallFormat) -> list[str]:
    """Calls in the model's own syntax. Templates of the other syntaxes write calls themselves."""
    dumps = partial(json.dumps, ensure_ascii=False)
    calls = []
    for function in functions:
        name, arguments = function.get("name"), function.get("arguments")
        if call_format.syntax == "python" and isinstance(arguments, dict):
            calls.append(f"{name}({', '.join(f'{k}={dumps(v)}' for k, v in arguments.items())})")
        else:
            calls.append(dumps({"name": name, "arguments": arguments}))
    if call_format.is_list and calls:
        calls = [f"[{', '.join(calls)}]"]
    return [call_format.opening.removesuffix("[") + each + call_format.closing for each in calls]


# A later repair changes the messages first, so those that move messages come last.
REPAIRS = (
    one_call_a_message,
    words_before_calls,
    calls_in_content,
    system_in_last_question,
    words_as_an_answer,
    instructions_joined,
)
# gpt-oss's template fails on a tool with no description, and on content beside a reasoned call.
FALLBACKS = (_described_tools, _words_apart)
