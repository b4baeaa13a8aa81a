"""Checks chat messages in OpenAI's shape, and gives them the shape that templates expect."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from multigraft.errors import InvalidRequestError
from multigraft.text.chat.image_parts import image_source
from multigraft.text.chat.parts import IMAGE, PART_BREAK, joined
from multigraft.text.tool_calls.events import Reasoning, Text
from multigraft.text.tool_calls.formats import OutputFormats, ReasoningFormat
from multigraft.text.tool_calls.parser import OutputParser
from multigraft.utils.json_shape import JsonShape, JsonTooLargeError

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
# The key of each kind of part's text. Clients of the Responses API send its kinds here too.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_DEVELOPER = re.compile(r"""['"]developer['"]""")


def template_messages(messages: object, keeps_parts: bool = False) -> list[dict[str, Any]]:
    """Copies of the messages, with content as one string and tool arguments as objects.

    A message with no `content` key, no calls and no reasoning is left without `content`, because
    its text may be under a misspelt key.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise _refusal("messages", messages, "a list of at least one message")
    shape = JsonShape()
    return [
        _message(each, f"messages[{index}]", shape, keeps_parts)
        for index, each in enumerate(messages)
    ]


def with_known_roles(messages: list[dict[str, Any]], template: str) -> list[dict[str, Any]]:
    """OpenAI's `developer` is `system` to a template that does not name it."""
    if all(each["role"] != "developer" for each in messages) or _DEVELOPER.search(template):
        return messages
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]


def with_reasoning_apart(message: dict[str, Any], reasoning: ReasoningFormat) -> dict[str, Any]:
    """An answer with its reasoning under the template's key, even if it came back as one text."""
    if message["role"] != "assistant" or "content" not in message:
        return message
    events = OutputParser(OutputFormats(reasoning=reasoning), {}).push(message["content"], True)
    thought = "".join(each.text for each in events if isinstance(each, Reasoning))
    content = "".join(each.text for each in events if isinstance(each, Text))
    thought, message = message.get("reasoning") or joined(thought), message | {"content": content}
    return {reasoning.key: thought} | message if thought else message


def with_short_ids(
    messages: Sequence[Mapping[str, Any]], keeps_parts: bool = False
) -> list[dict[str, Any]]:
    """The messages, with each call's id as the nine characters that Mistral requires."""
    result = template_messages(messages, keeps_parts)
    for message in result:
        places = [(message, "tool_call_id"), *((c, "id") for c in message.get("tool_calls", ()))]
        for owner, key in places:
            if key in owner and not _SHORT_ID.fullmatch(given := str(owner[key])):
                owner[key] = hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
    return result


def _message(message: object, field: str, shape: JsonShape, keeps_parts: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise _refusal(field, message, "an object with a role and content")
    role = message.get("role")
    if not isinstance(role, str) or not role:
        raise _refusal(f"{field}.role", role, "a name such as 'system', 'user' or 'assistant'")
    # Templates test whether a key is present, and clients send unused keys as null.
    result = {key: value for key, value in message.items() if value is not None}
    texts = _texts(message.get("content"), f"{field}.content")
    separator = PART_BREAK if (keeps_parts and role != "tool") or IMAGE in texts else "\n"
    runs = groupby(texts, IMAGE.__eq__)
    result["content"] = "".join(("" if is_image else separator).join(run) for is_image, run in runs)
    if not result["content"] and isinstance(result.get("refusal"), str):
        result["content"] = result.pop("refusal")
    call = result.pop("function_call", None)  # OpenAI's older form, which may be sent blank
    is_blank = not (any(call.values()) if isinstance(call, Mapping) else call)
    if not is_blank and not result.get("tool_calls"):
        result["tool_calls"] = [{"type": "function", "function": call}]
    if thought := result.get("reasoning") or result.get("reasoning_content"):
        result["reasoning"] = result["reasoning_content"] = thought  # Templates read either.
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise _refusal(f"{field}.tool_calls", calls, "a list")
        result["tool_calls"] = [
            _tool_call(call, f"{field}.tool_calls[{index}]", shape)
            for index, call in enumerate(calls)
        ]
    if not ("content" in message or result["content"] or calls or thought):
        del result["content"]
    return result


def _texts(content: object, field: str) -> list[str]:
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list | tuple):
        raise _refusal(field, content, "a string, null or a list of parts")
    return [_part_text(part, f"{field}[{index}]") for index, part in enumerate(content)]


def _part_text(part: object, field: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise _refusal(field, part, "an object with a type and text")
    if image_source(part, field) is not None:
        return IMAGE
    if not isinstance(kind := part.get("type"), str) or kind not in _TEXT_KEYS:
        raise _refusal(f"{field}.type", kind, "'text', 'image_url' or 'refusal'")
    if not isinstance(text := part.get(key := _TEXT_KEYS[kind]), str):
        raise _refusal(f"{field}.{key}", text, "a string")
    return text


def _tool_call(call: object, field: str, shape: JsonShape) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        raise _refusal(field, call, "an object with a function")
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            shape.add(arguments)
            arguments = json.loads(arguments)
        except JsonTooLargeError as error:
            raise InvalidRequestError(
                f"The JSON of the chat's tool calls {error}, at {field}.function.arguments."
            ) from None
        except (ValueError, RecursionError):
            raise _refusal(f"{field}.function.arguments", arguments, "valid JSON") from None
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _refusal(field: str, found: object, wanted: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} must be {wanted}, not {found!r:.80}.")
