"""Bedrock's and Gemini's parts as Anthropic's content blocks, and so as a chat's messages."""

import json
from collections.abc import Iterator

from multigraft.jobs.providers.names import Object, listed, snake_case
from multigraft.server.anthropic.blocks import system_text, turn_messages, typed_blocks
from multigraft.utils import checks


def system_message(system: object) -> Object:
    parts = system.get("parts", system) if isinstance(system, dict) else system
    return {"role": "system", "content": system_text("system", [*_texts(parts)])}


def chat_messages(turns: object) -> Iterator[Object]:
    for index, turn in enumerate(listed(turns)):
        message = snake_case("a message", {"content": turn} if isinstance(turn, str) else turn)
        role = message.get("role", "user")
        message["role"] = "assistant" if role == "model" else role
        parts = message.pop("parts", None) or message.pop("content", None)
        if parts is None or isinstance(parts, str):
            yield message | {"content": parts}
        else:
            blocks = [*filter(None, map(_block, listed(parts)))]
            yield from turn_messages(message, [*typed_blocks(f"messages[{index}].content", blocks)])


def _block(part: object) -> Object | None:
    fields = snake_case("a part of a message", {"text": part} if isinstance(part, str) else part)
    match fields:
        case {"thought": True, "text": str(text)} | {
            "reasoning_content": {"reasoningText": {"text": str(text)}}
        }:
            return {"type": "thinking", "thinking": text}
        case {"text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "tool_result"}:
            return fields | {"content": [*_texts(fields.get("content", []))]}
        case {"type": _}:
            return fields
        case {"tool_use": {"toolUseId": call_id, "name": name, "input": arguments}}:
            return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        case {"function_call": {"name": name} as call}:
            call_id, arguments = call.get("id", name), call.get("args", {})
            return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        case {"tool_result": {"toolUseId": call_id} as result}:
            has_failed = result.get("status") == "error"
            return _result(call_id, result.get("content", [])) | {"is_error": has_failed}
        case {"function_response": {"name": name, "response": response} as result}:
            return _result(result.get("id", name), {"json": response}) | {"name": name}
        case {"cache_point": _}:
            return None
    raise checks.refuse("a part of a message", part, "text, or a tool's call or result")


def _result(call_id: object, parts: object) -> Object:
    return {"type": "tool_result", "tool_use_id": call_id, "content": [*_texts(parts)]}


def _texts(parts: object) -> Iterator[Object]:
    for part in listed(parts):
        match part:
            case str(text) | {"text": str(text)}:
                yield {"type": "text", "text": text}
            case {"json": value}:
                yield {"type": "text", "text": json.dumps(value, ensure_ascii=False)}
            case {"cachePoint": _}:
                pass
            case _:
                raise checks.refuse("a part of a system prompt or a tool's result", part, "text")
