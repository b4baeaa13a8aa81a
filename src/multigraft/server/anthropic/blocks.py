"""Anthropic's content blocks, as the messages of a chat. Batch files use this too."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from multigraft.errors import InvalidRequestError
from multigraft.server.anthropic.signature import signed_text
from multigraft.server.generation.image_parts import Part, content_of, image_part
from multigraft.utils import checks

Object = dict[str, Any]

# Claude Code starts its system prompt with this line, which is new in each request and would
# defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_UNSUPPORTED = "documents, audio, video and server tools are not supported"
_MEDIA_TYPE = re.compile(r"image/[\w.+-]{1,40}", re.ASCII | re.IGNORECASE)


def typed_blocks(field: str, content: object) -> Iterator[tuple[str, Object]]:
    """Each block, after the field that an error names for it. A string is one text block."""
    if isinstance(content, str):
        yield field, {"type": "text", "text": content}
        return
    if not isinstance(content, list):
        raise checks.refuse(field, content, "a string or a list of blocks")
    for index, block in enumerate(content):
        if not isinstance(block, dict):
            raise checks.refuse(f"{field}[{index}]", block, "an object with a type")
        yield f"{field}[{index}]", block


def system_text(field: str, content: object) -> str:
    texts = [*_texts(field, content)]
    if texts and texts[0].startswith(_BILLING_LINE):
        rest = texts[0].partition("\n")[2]
        texts[:1] = [rest] if rest else []
    return "\n".join(texts)


def turn_messages(message: Object, blocks: list[tuple[str, Object]]) -> Iterator[Object]:
    """Each tool's result is a message of its own, ahead of the text that came with it."""
    parts: list[str | Part] = []
    thoughts, calls, has_results = [], [], False
    for field, block in blocks:
        match block.get("type"):
            case "text":
                parts.append(_string(field, block, "text"))
            case "image":
                parts.append(_image(field, block))
            case "thinking":
                thought = _string(field, block, "thinking")
                thoughts.append(
                    thought or signed_text(f"{field}.signature", block.get("signature"))
                )
            case "redacted_thinking":  # Only the model that wrote it can read it.
                pass
            case "tool_use":
                calls.append(_call(field, block))
            case "tool_result":
                has_results = True
                yield _result(field, block)
            case kind:
                expected = f"text, image, thinking, tool_use or tool_result; {_UNSUPPORTED}"
                raise checks.refuse(f"{field}.type", kind, expected)
    if parts or thoughts or calls or not has_results:
        extras = {"reasoning": "\n".join(thoughts), "tool_calls": calls}
        present = {name: value for name, value in extras.items() if value}
        yield message | {"content": content_of(parts)} | present


def prefill_fields(messages: list[Object]) -> Object:
    """A last assistant message is the start of the answer."""
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        return {"continue_final_message": True, "add_generation_prompt": False}
    return {}


def _call(field: str, block: Object) -> Object:
    if not isinstance(arguments := block.get("input"), dict):
        raise checks.refuse(f"{field}.input", arguments, "an object")
    name, text = _string(field, block, "name"), json.dumps(arguments, ensure_ascii=False)
    function = {"name": name, "arguments": text}
    return {"id": _string(field, block, "id"), "type": "function", "function": function}


def _result(field: str, block: Object) -> Object:
    status = block.get("status") or "completed"
    checks.choice(f"{field}.status", status, ("completed", "failed"))
    has_failed = checks.flag(f"{field}.is_error", block.get("is_error") or status == "failed")
    content = block.get("content")
    parts = [*_result_parts(f"{field}.content", [] if content is None else content)]
    if has_failed:
        first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        parts.insert(0, f"Error: {first}")
    message = {"role": "tool", "tool_call_id": _string(field, block, "tool_use_id")}
    if "name" in block:  # Gemini's results have one, and some templates write it.
        message["name"] = _string(field, block, "name")
    return message | {"content": content_of(parts)}


def _result_parts(field: str, content: object) -> Iterator[str | Part]:
    for place, block in typed_blocks(field, content):
        if (kind := block.get("type")) not in ("text", "image"):
            raise checks.refuse(f"{place}.type", kind, f"text or image; {_UNSUPPORTED}")
        yield _string(place, block, "text") if kind == "text" else _image(place, block)


def _image(field: str, block: Object) -> Part:
    """No error quotes the source, which holds the image or a signed address."""
    match block.get("transformations"):
        case {"oversized_image": action} if action not in (None, "downsize"):
            expected = "downsize, since the model's processor resizes every image"
            raise checks.refuse(f"{field}.transformations.oversized_image", action, expected)
    match block.get("source"):
        case {"type": "base64", "media_type": str(kind), "data": str(data)}:
            if not _MEDIA_TYPE.fullmatch(kind):
                expected = f"an image's, such as image/jpeg; {_UNSUPPORTED}"
                raise checks.refuse(f"{field}.source.media_type", kind, expected)
            return image_part(f"data:{kind};base64,{data}")
        case {"type": "url", "url": str(url)}:
            return image_part(url)
        case {"type": "file"}:
            problem = "source.file_id is not supported, since no file is stored here"
        case _:
            problem = "source is not valid"
    raise InvalidRequestError(
        f"{field}.{problem}; send an image as base64, with media_type and data, or as a url"
    )


def _texts(field: str, content: object) -> Iterator[str]:
    for place, block in typed_blocks(field, content):
        if (kind := block.get("type")) != "text":
            raise checks.refuse(f"{place}.type", kind, "text, in a system prompt")
        yield _string(place, block, "text")


def _string(field: str, block: Mapping[str, object], key: str) -> str:
    if not isinstance(value := block.get(key), str):
        raise checks.refuse(f"{field}.{key}", value, "a string")
    return value
