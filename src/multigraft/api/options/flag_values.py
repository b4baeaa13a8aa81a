"""How vLLM's flags spell their values: sizes such as 4k, JSON, and JSON one key at a time."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

NOTHING = ("", "None")  # how vLLM's flags leave an option unset

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])|-?\d{1,30}", re.ASCII)
_DOTTED = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(\+)?(?:=(.*))?", re.DOTALL)
_TEXT_KEYS = ("model", "revision")  # A commit's hash may read as a number.


def parse_size(text: str) -> Any:
    """4k is 4,000 and 4K is 4,096. Other text is returned as it is, for its option to judge."""
    if not (found := _SIZE.fullmatch(text.strip())):
        return text
    number, suffix = found.groups()
    if not suffix:
        return int(found[0])
    base = 1000 if suffix.islower() else 1024
    return int(Decimal(number) * base ** ("kmgt".index(suffix.lower()) + 1))


def json_object(name: str, value: object) -> dict[str, Any]:
    """A copy of a dict, or that dict from its JSON."""
    with suppress(ValueError, TypeError, RecursionError):
        text = value if isinstance(value, str) else json.dumps(value, default=dict)
        if isinstance(parsed := {} if text in NOTHING else json.loads(text), dict):
            return parsed
    raise checks.refuse(name, value, 'a dict or a JSON object, such as {"key": 1}')


def join_dotted_flags(arguments: Iterable[str], resolve: Callable[[str], str | None]) -> list[str]:
    """Turn flags such as `-sc.method ngram` and `-sc JSON` into one, whose value is JSON.

    `resolve` gives a flag's full name, or None for one that is to stay as it is.
    """
    words, others = deque(arguments), list[str]()
    parts = (found for word in words if (found := _DOTTED.fullmatch(word)) and found[2])
    dotted = {resolve(found[1]) for found in parts} - {None}
    given, places = dict[str, dict[str, Any]](), dict[str, int]()
    while words and words[0] != "--":
        found = _DOTTED.fullmatch(word := words.popleft())
        if not found or (flag := resolve(found[1])) is None or flag not in dotted:
            others.append(word)
            continue
        _, path, plus, value = found.groups()
        if value is None and (not words or re.match(r"--?[A-Za-z]|--$", words[0])):
            raise InvalidRequestError(f"{word} needs a value")
        value = words.popleft() if value is None else value
        if flag not in given:  # In this place it still ends the values of the flag before it.
            given[flag], places[flag] = {}, len(others)
            others.append(flag)
        keys = path.split(".")[1:]
        new = _nested(keys, value, bool(plus)) if keys else json_object(flag, value)
        given[flag] = merged(given[flag], new)
    for flag, place in places.items():
        others[place] = f"{flag}={json.dumps(given[flag])}"
    return [*others, *words]


def _nested(keys: list[str], text: str, is_list: bool) -> Any:
    value: Any = text.split(",") if is_list else text
    if not is_list and keys[-1] not in _TEXT_KEYS:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = {"True": True, "False": False}.get(text, parse_size(text))
    for key in reversed(keys):
        value = {key: value}
    return value


def merged(old: Any, new: Any) -> Any:
    """Dicts are joined key by key, at any depth. Any other value is replaced."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), each) for key, each in new.items()}
    return new
