"""Write any constraint as a Lark grammar for llguidance."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import llguidance
from llguidance import gbnf_to_lark

from .schema import rewrite

MAX_DEPTH = 100  # of a schema's JSON
# With no bound, a model that is unsure what comes next writes blanks until max_tokens.
_WHITESPACE = r" |\n[ \t]{0,40}"
_LISTS = ("properties", "patternProperties")
_SCHEMA_MAPS = (*_LISTS, "$defs")
_DATA = ("const", "enum")
_ONLY_ESCAPED = re.compile(r"\\u00|\x7f")  # in JSON: the characters that need a \u escape
# Strings, comments and regular expressions are matched only to be passed over.
_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|(?://|#).*|/(?:\\.|[^/\\])+/|<[^<>\s]+>|%json\s*')


def translate(params: Mapping[str, Any], added: Mapping[str, tuple[int, bool]]) -> str:
    """`added` has the id of each added token, and whether it is special."""
    grammars = [
        {"lark_grammar": _frame(params["reasoning_start"], params["reasoning_end"], added)},
        {"name": "body", "lark_grammar": _lark(params, added)},
    ]
    return json.dumps({"grammars": grammars})


def _frame(start: str | None, end: str | None, added: Mapping[str, tuple[int, bool]]) -> str:
    def mark(text: str) -> str:
        """A marker may be several special tokens, with words between them."""
        ids = {name: token for name, (token, special) in added.items() if special and name in text}
        names = "|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)"
        parts = filter(None, re.split(f"({names})", text))
        return " ".join(f"<[{ids[part]}]>" if part in ids else json.dumps(part) for part in parts)

    # Forcing allows one spelling of a fixed text, which a request's other limits may rule out.
    options = '%llguidance {"no_forcing": true}\n'
    if not end:
        return f"{options}start: @body"
    opening = f"({mark(start)} thought GAP?)?" if start else "thought GAP?"
    # An end that is a special token can also be spelled out, and a reader of the text sees both.
    by_id = f" | TEXT {mark(end)}" if mark(end).startswith("<") else ""
    rules = [
        f"start: {opening} @body",
        f"thought: spelled{by_id}",
        f"spelled[lazy]: TEXT {json.dumps(end)}",
        "TEXT: /(?s:.*)/",
        r"GAP: /\n{1,4}/",
    ]
    return options + "\n".join(rules)


def _lark(params: Mapping[str, Any], added: Mapping[str, tuple[int, bool]]) -> str:
    if (text := params["grammar"]) is not None:
        is_gbnf = re.search(r"^[ \t]*[\w-]+[ \t]*::=", text, re.MULTILINE)
        return gbnf_to_lark.gbnf_to_lark(text) if is_gbnf else _adapted(text, params, added)
    if (regex := params["regex"]) is not None:
        return f"start: /{llguidance.regex_to_lark(regex or '()', 'dw')}/"
    if choices := params["choice"]:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}"
    schema = {"type": "object"} if params["json_object"] else params["json"]
    return f"start: {_json(json.loads(schema) if isinstance(schema, str) else schema, params)}"


def _adapted(text: str, params: Mapping[str, Any], added: Mapping[str, tuple[int, bool]]) -> str:
    """Give each schema the request's options, and let the grammar name any added token."""
    parts, done = [], 0
    while match := _PIECE.search(text, done):
        parts.append(text[done : match.start()])
        piece, done = match[0], match.end()
        if piece.startswith("%json"):
            schema, done = json.JSONDecoder().raw_decode(text, done)
            piece = _json(schema, params)
        elif piece.startswith("<") and piece in added:
            piece = f"<[{added[piece][0]}]>"
        parts.append(piece)
    return "".join(parts) + text[done:]


def _json(schema: object, params: Mapping[str, Any]) -> str:
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    _check_depth(schema, MAX_DEPTH)
    own, pattern = schema.get("x-guidance", {}), params["whitespace_pattern"]
    if not isinstance(own, dict):
        raise ValueError("x-guidance must be an object")
    schema = rewrite(schema, params["disable_additional_properties"], bool(own.get("lenient")))
    if params["disable_any_whitespace"] or pattern == "" or own.get("whitespace_flexible") is False:
        options: dict[str, object] = {"whitespace_flexible": False}
    else:
        options = {"whitespace_pattern": pattern or _WHITESPACE}
    options |= _escapes(schema) | own
    return f"%json {json.dumps(schema | {'x-guidance': options}, allow_nan=False)}"


def _check_depth(value: object, room: int) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise RecursionError
        for each in value.values() if isinstance(value, dict) else value:
            _check_depth(each, room - 1)


def _escapes(schema: dict[str, Any]) -> dict[str, object]:
    r"""Where other properties are allowed, llguidance would take "\u0061" for another than "a"."""
    is_open = any(
        part.keys() & {*_LISTS, "required"} and part.get("additionalProperties") is not False
        for part in _parts(schema)
    )
    if not is_open:
        return {"json_allow_general_unicode_escapes": True}
    for part in _parts(schema):
        texts = [part.get("const"), part.get("enum"), part.get("required")]
        texts += part["properties"] if isinstance(part.get("properties"), dict) else []
        if _ONLY_ESCAPED.search(json.dumps(texts, ensure_ascii=False).replace("\\\\", "")):
            raise ValueError(
                "it names a control character, which can be written only if every object that "
                'lists properties has "additionalProperties": false'
            )
    return {"json_allowed_escapes": 'nrbtf\\"'}


def _parts(schema: object) -> Iterator[dict[str, Any]]:
    """The schema, and each schema within it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key not in _DATA:
                is_map = key in _SCHEMA_MAPS and isinstance(value, dict)
                yield from _parts([*value.values()] if is_map else value)
