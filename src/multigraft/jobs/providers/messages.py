"""Bedrock's and Gemini's parts as Anthropic's content blocks, and so as a chat's messages."""

import json
from collections.abc import Iterator

from multigraft.errors import InvalidRequestError
from multigraft.jobs.providers.names import Object, listed, snake_case
from multigraft.server.anthropic.blocks import system_text, turn_messages, typed_blocks
from multigraft.utils import checks

_SYSTEM_PART, _RESULT_PART = "a part of a system prompt", "a part of a tool's result"


def system_message(system: object) -> Object:
    parts = system.get("parts", system) if isinstance(system, dict) else system
    return {"role": "system", "content": system_text("system", [*_plain(_SYSTEM_PART, parts)])}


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
    if image := _image(fields):
        return image
    match fields:
        case {"thought": True, "text": str(text)} | {
            "reasoning_content": {"reasoningText": {"text": str(text)}}
        }:
            return {"type": "thinking", "thinking": text}
        case {"text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "tool_result"}:
            return fields | {"content": [*_plain(_RESULT_PART, fields.get("content", []))]}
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
            parts = [{"json": response}, *listed(result.get("parts") or [])]
            return _result(result.get("id", name), parts) | {"name": name}
        case {"cache_point": _}:
            return None
    raise checks.refuse("a part of a message", part, "text, an image, or a tool's call or result")


def _result(call_id: object, parts: object) -> Object:
    return {
        "type": "tool_result",
        "tool_use_id": call_id,
        "content": [*_plain(_RESULT_PART, parts)],
    }


def _plain(name: str, parts: object) -> Iterator[Object]:
    """Texts and images."""
    for part in listed(parts):
        match part:
            case str(text) | {"text": str(text)}:
                yield {"type": "text", "text": text}
            case {"json": value}:
                yield {"type": "text", "text": json.dumps(value, ensure_ascii=False)}
            case {"cachePoint": _}:
                pass
            case dict() if image := _image(snake_case(name, part)):
                yield image
            case _:
                raise checks.refuse(name, part, "text")


def _image(fields: Object) -> Object | None:
    """Any provider's image, or None for a part that is no file at all."""
    if fields.get("media_resolution"):
        raise InvalidRequestError("media_resolution is not supported; use mm_processor_kwargs")
    match fields:
        case {"type": "image"}:
            return fields
        case {"image_url": str(url) | {"url": str(url)}}:
            source = {"type": "url", "url": url}
        case {"image": {"format": str(kind), "source": {"bytes": str(data)}}}:
            source = {"type": "base64", "media_type": f"image/{kind}", "data": data}
        case {"image": {"source": {"s3Location": _}}}:
            raise InvalidRequestError("an image's s3Location is not supported; send its bytes")
        case {"inline_data": given} | {"file_data": given}:
            source = _gemini_source(snake_case("a file in a message", given))
        case _:
            if kinds := fields.keys() & {"audio", "document", "video"}:
                raise InvalidRequestError(f"{min(kinds)} is not supported; send text or images")
            return None
    return {"type": "image", "source": source}


def _gemini_source(file: Object) -> Object:
    if not str(kind := file.get("mime_type", "image/jpeg")).lower().startswith("image/"):
        raise checks.refuse(
            "mime_type", kind, "an image's; audio, video and documents are not read"
        )
    if "data" in file:
        return {"type": "base64", "media_type": kind, "data": file["data"]}
    if not str(uri := file.get("file_uri")).lower().startswith(("http:", "https:", "file:")):
        raise InvalidRequestError("fileData needs an http, https or file URL; or use inlineData")
    return {"type": "url", "url": uri}
