"""Finds text that a chat template leaves out of the prompt, and puts it in or refuses the chat.

Templates skip what they do not know, in silence. So a chat is rendered a second time with a tag
after each text, and a text whose tag is missing did not reach the model.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from multigraft.errors import InvalidRequestError
from multigraft.text.chat.inputs import ChatInputs, Render, new_nonce
from multigraft.text.chat.parts import joined, map_parts
from multigraft.text.chat.repairs import FALLBACKS, REPAIRS, with_tools_in_system

# These keys only label a message, so a template may drop them.
_LABELS = {"role", "name", "id", "tool_call_id"}
# Other APIs' keys for what a message says. Any other key beside `content` is a client's own note.
_CONTENT_KEYS = re.compile("contents?|text|parts|images|audio|documents|tools|tool_?calls?", re.I)


class Omission(NamedTuple):
    field: str  # messages, tools or documents
    position: int
    key: str = ""  # within a message


def render_whole(
    render: Render, inputs: ChatInputs, template: str, requires_tools: bool
) -> tuple[Render, str]:
    """A way to render that writes these inputs out whole, and their prompt."""
    if "<|/tool|>" in template:
        render = partial(_render_changed, render, with_tools_in_system)
    render, prompt = _render_or_fall_back(render, inputs)
    omitted = _omissions(render, inputs, requires_tools)
    ignored = _nameless_calls(render, inputs, omitted)
    omitted = [each for each in omitted if each not in ignored]
    for repair in REPAIRS:
        if positions := {each.position for each in omitted if each.field == "messages"}:
            repaired = partial(repair, render, positions, template)
            with suppress(InvalidRequestError):
                text, left = repaired(inputs), _omissions(repaired, inputs, requires_tools)
                left = [each for each in left if each not in ignored]
                if len(left) < len(omitted):
                    render, prompt, omitted = repaired, text, left
    if omitted:
        raise _refusal(omitted[0], inputs)
    return render, prompt


def _render_or_fall_back(render: Render, inputs: ChatInputs) -> tuple[Render, str]:
    try:
        return render, render(inputs)
    except InvalidRequestError:
        for change in (each for each in FALLBACKS if each(inputs) != inputs):
            render = partial(_render_changed, render, change)
            with suppress(InvalidRequestError):
                return render, render(inputs)
        raise


def _render_changed(
    render: Render, change: Callable[[ChatInputs], ChatInputs], inputs: ChatInputs
) -> str:
    return render(change(inputs))


def _omissions(render: Render, inputs: ChatInputs, requires_tools: bool) -> list[Omission]:
    tags = _Tags()
    messages = [tags.in_message(index, message) for index, message in enumerate(inputs.messages)]
    tools, documents = inputs.tools, inputs.documents
    if tools and requires_tools:
        tools = [tags.in_tool(Omission("tools", index), tool) for index, tool in enumerate(tools)]
    if isinstance(documents, list | tuple):
        documents = [tags.in_data(Omission("documents", i), d) for i, d in enumerate(documents)]
    try:
        return tags.missing_from(render(ChatInputs(messages, tools, documents)))
    except InvalidRequestError:  # A template that objects to a tagged text has read it.
        return []


def _nameless_calls(render: Render, inputs: ChatInputs, omitted: list[Omission]) -> set[Omission]:
    """A template for a single tool may write its calls without the name."""
    calls = [each for each in omitted if each.key == "tool_calls"]
    if calls and len(calls) == sum(len(each.get("tool_calls", ())) for each in inputs.messages):
        bare = [{k: v for k, v in each.items() if k != "tool_calls"} for each in inputs.messages]
        with suppress(InvalidRequestError):
            if render(inputs._replace(messages=bare)) != render(inputs):
                return set(calls)
    return set()


class _Tags:
    def __init__(self) -> None:
        self.places: list[Omission] = []
        self._nonce = new_nonce()

    def missing_from(self, prompt: str) -> list[Omission]:
        found = set(map(int, re.findall(self._nonce + r"(\d{8})", prompt)))
        return [place for number, place in enumerate(self.places) if number not in found]

    def in_message(self, index: int, message: Mapping[str, Any]) -> dict[str, Any]:
        tagged, content = dict(message), message.get("content")
        for key, value in message.items():
            place = Omission("messages", index, str(key))
            if key == "tool_calls":
                tagged[key] = [self.in_tool(place, call) for call in value]
            elif key == "content":
                tagged[key] = map_parts(value, partial(self.in_data, place))
            elif _CONTENT_KEYS.fullmatch(place.key) or (content is None and key not in _LABELS):
                # Some clients keep a copy of the content, as Vercel's AI SDK does in `parts`.
                is_copy = content and joined(content) in _strings(value)
                tagged[key] = value if is_copy else self.in_data(place, value)
        return tagged

    def in_tool(self, place: Omission, tool: Any) -> Any:
        """Only a tool's words are tagged, because templates branch on its types."""
        if not isinstance(tool, Mapping):
            return tool
        if isinstance(tool.get("function"), Mapping):
            return {**tool, "function": self.in_tool(place, tool["function"])}
        words = [key for key in ("name", "description") if isinstance(tool.get(key), str)]
        tag = self._new_tag(place) if words else ""
        return {**tool, **{key: tool[key] + tag for key in words}}

    def in_data(self, place: Omission, value: Any) -> Any:
        """The longest string stands for the whole, since the others may be ids and types."""
        longest = max(_strings(value), key=len, default="")
        return _with_tag(value, longest, self._new_tag(place)) if longest.strip() else value

    def _new_tag(self, place: Omission) -> str:
        self.places.append(place)
        return f"{self._nonce}{len(self.places) - 1:08}"


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        said = [item for key, item in value.items() if _CONTENT_KEYS.fullmatch(str(key))]
        yield from _strings(said or list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)


def _with_tag(value: Any, text: str, tag: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tag(item, text, tag) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_tag(item, text, tag) for item in value]
    return text + tag if value is text else value


def _refusal(omission: Omission, inputs: ChatInputs) -> InvalidRequestError:
    field, index, key = omission
    if field == "tools":
        remedy = "Use a chat template that writes tools, or name one tool in `tool_choice`"
    elif field == "documents":
        remedy = "Use a chat template that writes documents, or put their text in a message"
    elif key == "content":
        role = inputs.messages[index]["role"]
        remedy = f"It has no place there for the role {role!r:.80}: move the text to another"
        remedy += " message, or use another chat template"
    else:
        remedy = "Send a message's text as `content`"
    name = f"{field}[{index}]" + (f".{key:.80}" if key else "")
    return InvalidRequestError(
        f"The chat template leaves out {name}, so the model would never see it. {remedy}."
    )
