"""Pieces of Lark that the grammars of tool calls share."""

import json
from collections.abc import Mapping
from typing import Any

Added = Mapping[str, tuple[int, bool]]  # the id of each added token, and whether it is special

ANY = "(?s:.*)"
# As chat templates write calls. Where whitespace is free, a model can write it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def spaced_json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': schema.get('x-guidance', {}) | _SPACING})}"


def marker(text: str, added: Added) -> str:
    token, is_special = added.get(text, (0, False))
    return f"({json.dumps(text)} | <[{token}]>)" if is_special else json.dumps(text)


def text_until(rule: str, text: str, markers: tuple[str, ...], added: Added) -> list[str]:
    """A rule for the terminal `text` and then a marker, as a special token or spelled out."""
    by_id = [f" | {text} <[{added[m][0]}]>" for m in markers if added.get(m, (0, False))[1]]
    spelled = " | ".join(map(json.dumps, markers))
    return [f"{rule}: {rule}_spelled{''.join(by_id)}", f"{rule}_spelled[lazy]: {text} ({spelled})"]


def escaped(text: str) -> str:
    """For a regular expression within Lark's slashes."""
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
