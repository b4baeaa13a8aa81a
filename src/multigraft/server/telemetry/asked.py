"""Notes which models a body names, so that even a refused request counts under its adapter."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from starlette.types import Scope

from multigraft.engine.engine import Engine
from multigraft.errors import MultigraftError
from multigraft.lora.history.pins import split_pin
from multigraft.server.models import MAX_BLEND
from multigraft.server.pooling.bodies import QUERY_FIELDS
from multigraft.server.telemetry.record import Asked
from multigraft.utils.deferred import arun

_PROMPT_FIELDS = ("prompt", "messages", "input", "query", *QUERY_FIELDS)
_MEDIA_KEYS = (
    *("url", "data", "base64", "image", "image_url", "image_pil", "path"),
    *("audio_url", "video_url", "file_data", "file_url"),
)
_MAX_NAME = 1100  # No path under --adapter-dir is longer, with its pin.
_FIND_SECONDS = 0.5  # for which an error waits for --adapter-dir


def read_asked(fields: Mapping[str, Any], base_names: list[str], prompt_length: int) -> Asked:
    """`fields` may hold any JSON."""
    model, blend = fields.get("model"), fields.get("lora_weights")
    if not isinstance(model, str):
        model = base_names[0] if model is None else ""
    names = [*islice(blend, MAX_BLEND)] if isinstance(blend, dict) else []
    names = names or ([model] if model and model not in base_names else [])
    prompt = next((fields[key] for key in _PROMPT_FIELDS if fields.get(key) is not None), None)
    return Asked(
        model[:255],
        [name[:_MAX_NAME] for name in names],
        prompt=_cut(prompt, prompt_length) if prompt_length and prompt is not None else None,
    )


async def find_adapters(scope: Scope, engine: Engine) -> None:
    """Look up the names of a request that has failed before the engine resolved them."""
    asked, client = scope.get("asked"), scope.get("caller")
    if not asked or not client or asked.adapters:
        return
    found: dict[str, None] = {}
    with suppress(TimeoutError, MultigraftError):
        async with asyncio.timeout(_FIND_SECONDS):
            for model in asked.names:
                for name in filter(client.may_use, dict.fromkeys([model, split_pin(model)[0]])):
                    is_known = bool(engine.adapter_paths(name))
                    if is_known or await arun(engine.is_in_adapter_dir(name)):
                        found[name] = None
                        break
    asked.adapters = [*found]


def _cut(prompt: object, length: int) -> str:
    if not isinstance(prompt, str):
        pieces, prompt = _pieces(prompt, length + 1), ""
        while len(prompt) <= length and (piece := next(pieces, None)) is not None:
            prompt += piece
    return prompt[:length] + ("..." if len(prompt) > length else "")


def _pieces(value: object, max_chars: int) -> Iterator[str]:
    """JSON without images, and without their addresses, whose queries may be signed."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, each) in enumerate(value.items()):
            yield from (", " if index else "", *_pieces(key, max_chars), ": ")
            is_media = key in _MEDIA_KEYS and isinstance(each, str)
            yield from _pieces("..." if is_media else each, max_chars)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for index, each in enumerate(value):
            yield ", " if index else ""
            yield from _pieces(each, max_chars)
        yield "]"
    else:
        short = value[:max_chars] if isinstance(value, str) else value
        yield json.dumps(short, ensure_ascii=False, default=vars)
