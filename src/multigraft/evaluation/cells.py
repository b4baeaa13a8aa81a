"""Check one cell of an example: a text, a label or a list of messages."""

import json
import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

Message = dict[str, Any]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_MESSAGES_IN_CELL = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']""")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def read_prompt(cells: Mapping[str, Any], key: str, input_key: str) -> str | list[Message]:
    if _holds_messages(value := cells.get(key)):
        return read_messages(key, value)
    if not input_key:
        return read_text(key, value)
    addition = read_text(input_key, cells[input_key])
    return addition if is_empty(value) else f"{read_text(key, value)}\n\n{addition}"


def read_completion(key: str, value: object) -> list[Message]:
    return (
        read_messages(key, value)
        if _holds_messages(value)
        else [from_assistant(read_text(key, value))]
    )


def read_label(key: str, value: object) -> str:
    """Several labels become a list in JSON, as a cell of CSV has them."""
    if isinstance(value, list | tuple):
        return json.dumps([_one_label(key, each) for each in value], ensure_ascii=False)
    return _one_label(key, value)


def _one_label(key: str, value: object) -> str:
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return read_text(key, value).strip()


def reference_of(answer: Message) -> str:
    if answer["role"] != "assistant":
        raise checks.refuse("the last message's role", answer["role"], "the assistant's answer")
    content = answer.get("content")
    if isinstance(content, list):
        content = "\n".join(str(part.get("text") or "") for part in content)
    if answer.get("tool_calls"):
        return content or ""
    return read_text("the last message", content)


def read_messages(key: str, value: object) -> list[Message]:
    if is_empty(value) or not (found := read_objects(key, value, "messages")):
        raise InvalidRequestError(f"{key} is empty; fill it in, or remove the row")
    return [_message(f"{key}[{index}]", each) for index, each in enumerate(found)]


def _message(name: str, given: Message) -> Message:
    # A `Dataset` gives each message the keys of all, with None for those that it lacks.
    message = {key: value for key, value in given.items() if value is not None or key == "content"}
    if "role" not in message and isinstance(speaker := message.get("from"), str):
        message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
    if not isinstance(role := message.get("role"), str) or not role.strip():
        raise checks.refuse(f"{name}.role", role, "system, user, assistant or tool")
    content = message.get("content")
    if isinstance(content, list):
        read_objects(f"{name}.content", content, "parts")
    elif isinstance(content, str):
        _check_unicode(f"{name}.content", content)
    elif content is not None or not message.get("tool_calls"):
        raise checks.refuse(f"{name}.content", content, "a text")
    return message | {"role": role.strip().lower()}


def read_history(key: str, value: object) -> list[Message]:
    turns = _parsed(key, value)
    if not isinstance(turns, list) or any(not isinstance(t, list) or len(t) != 2 for t in turns):
        raise checks.refuse(key, value, "a list of pairs of a question and its answer")
    return [
        {"role": role, "content": read_text(key, text)}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def read_objects(key: str, value: object, kind: str) -> list[dict[str, Any]]:
    found = _parsed(key, value)
    if not isinstance(found, list | tuple) or not all(isinstance(each, dict) for each in found):
        raise checks.refuse(key, value, f"a list of {kind}, each an object")
    return [*found]


def _parsed(key: str, value: object) -> object:
    """A cell of CSV holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InvalidRequestError(
            f"{key} is not valid JSON; expected a list, with double quotes around its texts"
        ) from None


def read_text(key: str, value: object) -> str:
    if is_empty(value):
        raise InvalidRequestError(f"{key} is empty; fill it in, or remove the row")
    if isinstance(value, bool) or not isinstance(value, str | Real):
        raise checks.refuse(key, value, "a text")
    _check_unicode(key, text := str(value))
    return text


def _check_unicode(key: str, text: str) -> None:
    if _SURROGATE.search(text):
        raise InvalidRequestError(f"{key} has half of a surrogate pair; remove that escape")


def _holds_messages(value: object) -> bool:
    is_cell = isinstance(value, str) and bool(_MESSAGES_IN_CELL.match(value))
    return is_cell or isinstance(value, list | tuple)


def is_empty(value: object) -> bool:
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))  # as in pandas
    return is_missing or (isinstance(value, str) and not value.strip())


def as_chat(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def from_assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}
