"""Anthropic's content blocks, as the messages of a chat. Batch files use this too."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from multigraft.server.anthropic.signature import signed_text
from multigraft.utils import checks

Object = dict[str, Any]

# Claude Code starts its system prompt with this line, which is new in each request and would
# defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_ONLY_TEXT = "images, documents and server tools are not supported"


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
    texts, thoughts, calls, has_results = [], [], [], False
    for field, block in blocks:
        match block.get("type"):
            case "text":
                texts.append(_string(field, block, "text"))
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
                expected = f"text, thinking, tool_use or tool_result; {_ONLY_TEXT}"
                raise checks.refuse(f"{field}.type", kind, expected)
    if texts or thoughts or calls or not has_results:
        extras = {"reasoning": "\n".join(thoughts), "tool_calls": calls}
        present = {name: value for name, value in extras.items() if value}
        yield message | {"content": "\n".join(texts)} | present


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
    text = "\n".join(_texts(f"{field}.content", [] if content is None else content))
    message = {"role": "tool", "tool_call_id": _string(field, block, "tool_use_id")}
    if "name" in block:  # Gemini's results have one, and some templates write it.
        message["name"] = _string(field, block, "name")
    return message | {"content": f"Error: {text}" if has_failed else text}


def _texts(field: str, content: object) -> Iterator[str]:
    for place, block in typed_blocks(field, content):
        if (kind := block.get("type")) != "text":
            raise checks.refuse(f"{place}.type", kind, f"text; {_ONLY_TEXT}")
        yield _string(place, block, "text")


def _string(field: str, block: Mapping[str, object], key: str) -> str:
    if not isinstance(value := block.get(key), str):
        raise checks.refuse(f"{field}.{key}", value, "a string")
    return value
