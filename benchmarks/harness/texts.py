"""Workloads of real text: chat requests for the prompts in texts.toml."""

import json
import tomllib
import uuid
from pathlib import Path
from typing import NamedTuple

from harness import load

TASKS = tomllib.loads(Path(__file__).with_name("texts.toml").read_text(encoding="utf-8"))
MAX_TOKENS = 150


class Answer(NamedTuple):
    tokens: list[int]
    finish_reason: str
    prompt_tokens: int


def schema(form: dict | list | str) -> dict:
    """A table is an object that has just those keys, a list is an array, and a name is a type."""
    if isinstance(form, str):
        return {"type": form}
    if isinstance(form, list):
        return {"type": "array", "items": schema(form[0])}
    properties = {key: schema(value) for key, value in form.items()}
    closed = {"required": [*form], "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def chats(kind: str, with_schema: bool = False) -> list[dict]:
    return [
        {"messages": [{"role": "user", "content": task["prompt"]}], "max_tokens": MAX_TOKENS}
        | ({"structured_outputs": {"json": schema(task["fields"])}} if with_schema else {})
        for task in TASKS[kind]
    ]


def ask(port: int, chat: dict) -> Answer:
    """A new salt keeps the request from the prefixes and the answers of all earlier ones."""
    body = chat | {"cache_salt": uuid.uuid4().hex, "return_token_ids": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with load.post(port, body, "chat/completions") as response:
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    if not (usage := chunks[-1].get("usage")):
        raise SystemExit(f"a request failed: {chunks[-1]}")
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    tokens = [token for choice in choices for token in choice.get("token_ids") or ()]
    if len(tokens) != usage["completion_tokens"]:
        raise SystemExit(f"got {len(tokens)} tokens, and the usage {usage}")
    return Answer(tokens, choices[-1]["finish_reason"], usage["prompt_tokens"])
