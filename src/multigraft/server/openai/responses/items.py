"""Checks the items of a conversation, and turns them into a chat's messages."""

import re
from collections.abc import Iterator
from contextlib import suppress

from multigraft.errors import InvalidRequestError
from multigraft.server.generation.builder import Object
from multigraft.server.generation.image_parts import Content, content_of, image_part
from multigraft.utils import checks

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
}
_KINDS = (*_ID_PREFIXES, "item_reference")
_KINDS_OF_PART = "text, or in an input also input_image; audio, video and files are not read"
_DETAILS = ("auto", "low", "high", "original")
_OUTPUT_PART: Object = {"type": "output_text", "annotations": []}
_ROLES = ("user", "assistant", "system", "developer")
_TEXT_KEYS = {
    **dict.fromkeys(("input_text", "output_text", "text"), "text"),
    **dict.fromkeys(("reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
}
_RENAMED = {
    "response_format.json_schema": "text.format.schema",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "max_tokens": "max_output_tokens",
}
_CHAT_FIELD = re.compile(
    r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""  # the client's own text, which stays
    r"|messages\[(?P<message>\d{1,9})\](?:\.tool_calls\[(?P<call>\d{1,9})\])?"
    r"(?:\.function|\.content(?:(?P<part>\[\d{1,9}\])(?:\.image_url(?:\.url)?)?)?|\.tool_calls)?"
    r"|(?P<path>(?:tools\[\d+\]|tool_choice)\.[\w.\[\]]+)"
    rf"|\b(?:{'|'.join(map(re.escape, _RENAMED))})\b"
)


def item_id(response_id: str, kind: str, number: int) -> str:
    """An item's id holds its response's, so the store needs no index of items."""
    return f"{_ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}{number:06x}"


def response_id_of(item: str) -> str:
    return f"resp_{item.partition('_')[2][:-6]}"


def referred_id(item: object) -> str | None:
    """A reference may leave out its type, as a message may."""
    if not isinstance(item, dict) or not isinstance(given := item.get("id"), str):
        return None
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    return given if kind == "item_reference" else None


def checked_item(item: Object, field: str) -> Object:
    """The item in its full form, without the keys that are only labels."""
    kind = checks.choice(f"{field}.type", item.get("type") or "message", _KINDS)
    if kind == "message":
        role = checks.choice(f"{field}.role", item.get("role"), _ROLES)
        if role != "assistant":
            return {
                "type": kind,
                "role": role,
                "content": _input_parts(f"{field}.content", item.get("content")),
            }
        texts = _texts(f"{field}.content", item.get("content"))
        parts = [_OUTPUT_PART | {"text": text} for text in texts]
        return {"type": kind, "role": role, "content": parts}
    if kind == "reasoning":
        texts = _texts(f"{field}.content", item.get("content") or [])
        texts = texts or _texts(f"{field}.summary", item.get("summary") or [])
        if not texts and item.get("encrypted_content"):
            expected = "the reasoning's text, since encrypted_content cannot be read here"
            raise checks.refuse(f"{field}.content", item.get("content"), expected)
        parts = [{"type": "reasoning_text", "text": text} for text in texts]
        return {"type": kind, "summary": [], "content": parts}
    if kind == "item_reference":  # One with an id has been replaced by its item.
        raise checks.refuse(f"{field}.id", item.get("id"), "the id of an item")
    call = {"type": kind, "call_id": checks.text(f"{field}.call_id", item.get("call_id"))}
    if kind == "function_call_output":
        parts = _input_parts(f"{field}.output", item.get("output"))
        return call | {"output": text if isinstance(text := _content(parts), str) else parts}
    if not isinstance(arguments := item.get("arguments"), str):
        raise checks.refuse(f"{field}.arguments", arguments, "JSON in a string")
    return call | {"name": checks.text(f"{field}.name", item.get("name")), "arguments": arguments}


def image_parts(item: Object) -> Iterator[Object]:
    """Those of a checked item."""
    parts = item.get("content") or item.get("output")
    if isinstance(parts, list):
        yield from (part for part in parts if part["type"] == "input_image")


def _input_parts(field: str, content: object) -> list[Object]:
    if not isinstance(content, list):
        return [{"type": "input_text", "text": text} for text in _texts(field, content)]
    return [_input_part(f"{field}[{index}]", part) for index, part in enumerate(content)]


def _input_part(field: str, part: object) -> Object:
    if not isinstance(part, dict) or part.get("type") != "input_image":
        return {"type": "input_text", "text": _text(field, part)}
    if part.get("file_id"):
        raise InvalidRequestError(
            f"{field}.file_id is not supported, since no file is stored here; send image_url"
        )
    if not isinstance(url := part.get("image_url"), str):
        raise InvalidRequestError(f"{field}.image_url must be a string: a data URL, or an address")
    detail = checks.choice(f"{field}.detail", part.get("detail") or "auto", _DETAILS)
    return {"type": "input_image", "detail": detail, "image_url": url}


def _content(parts: list[Object]) -> Content:
    return content_of(
        [p["text"] if "text" in p else image_part(p["image_url"], p["detail"]) for p in parts]
    )


def _texts(field: str, content: object) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise checks.refuse(field, content, "a string or a list of text parts")
    return [_text(f"{field}[{index}]", part) for index, part in enumerate(content)]


def _text(field: str, part: object) -> str:
    if not isinstance(part, dict):
        raise checks.refuse(field, part, "an object with a type and text")
    if not isinstance(kind := part.get("type"), str) or kind not in _TEXT_KEYS:
        raise checks.refuse(f"{field}.type", kind, _KINDS_OF_PART)
    if not isinstance(text := part.get(key := _TEXT_KEYS[kind]), str):
        raise checks.refuse(f"{field}.{key}", text, "a string")
    return text


class Messages:
    """Joins checked items. An assistant's reasoning, text and calls make one message."""

    def __init__(self) -> None:
        self.messages: list[Object] = []
        # For each message, the body's field that it came from, and then that of each of its calls.
        self._fields: list[list[str]] = []

    def add(self, item: Object, field: str) -> None:
        text = _content(item.get("content", []))
        last = self.messages[-1] if self.messages else {}
        is_open = last.get("role") == "assistant"
        match item:
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                content = output if isinstance(output, str) else _content(output)
                self._start(field, role="tool", tool_call_id=call_id, content=content)
            case {"type": "function_call", "call_id": call_id, "name": name}:
                message = last if is_open else self._start(field, role="assistant", content=None)
                calls = message.setdefault("tool_calls", [])
                self._fields[-1].append(field)
                function = {"name": name, "arguments": item["arguments"]}
                calls.append({"id": call_id, "type": "function", "function": function})
            case {"type": "reasoning"}:
                if text:
                    self._start(field, role="assistant", content=None, reasoning=text)
            case {"role": "assistant"} if is_open and last["content"] is None:
                last["content"] = text
            case {"role": "assistant"} if is_open and "tool_calls" in last:
                # Only its outputs may follow a call, so later text joins the call's message.
                if isinstance(last["content"], str):
                    last["content"] = [last["content"]]
                last["content"].append(text)
            case {"role": role}:
                self._start(field, role=role, content=text)

    def drop(self, start: int, end: int) -> None:
        del self.messages[start:end], self._fields[start:end]

    def in_own_names(self, error: str) -> str:
        """An error's message, with the body's fields in place of a chat's."""

        def rename(found: re.Match[str]) -> str:
            if found["message"]:
                with suppress(IndexError):  # An error may quote a template's own words.
                    index = int(found["message"])
                    field = self._fields[index][int(found["call"] or -1) + 1]
                    if not found["part"] or not field.startswith("input["):
                        return field
                    key = "output" if self.messages[index]["role"] == "tool" else "content"
                    return f"{field}.{key}{found['part']}"
            if path := found["path"]:
                return path.replace(".function", "").replace(".allowed_tools", "")
            return _RENAMED.get(found[0], found[0])

        return _CHAT_FIELD.sub(rename, error)

    def _start(self, field: str, **message: object) -> Object:
        self._fields.append([field])
        self.messages.append(message)
        return message
