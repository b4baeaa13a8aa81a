"""Reads `<function=f><parameter=a>x</parameter></function>`. The schema gives a value its type."""

import json
import re

from multigraft.text.tool_calls.cursor import Cursor, Read
from multigraft.text.tool_calls.formats import CallFormat
from multigraft.text.tool_calls.open_call import OpenCall
from multigraft.text.tool_calls.parameters import (
    simplified,
    text_choices,
    top_keywords,
    type_of,
    types_of,
)
from multigraft.text.tool_calls.syntaxes.lists import NAME
from multigraft.text.tool_calls.syntaxes.literals import CONSTANTS, WORD, Literals, read_raw_string

_KEY = re.compile(r"[^<>\n]*")
_END = "</parameter>"
_ENDS = ("\n" + _END, _END)  # Templates put a value on lines of its own.
_NULLS = tuple(word + end for word in ("null", "None") for end in _ENDS)


def read(cursor: Cursor, call: OpenCall, _: CallFormat, __: bool) -> Read[bool]:
    name = (yield from cursor.run(NAME)) if (yield from cursor.literal("<function=")) else ""
    if not name or not (yield from cursor.literal(">")):
        return False
    call.start(name)
    call.write("{")
    comma = ""
    yield from cursor.run()
    while (yield from cursor.literal("<parameter=")):
        key = yield from cursor.run(_KEY)
        call.write(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        if not (yield from cursor.literal(">")) or not (yield from _read_value(cursor, call, key)):
            return False
        comma = ", "
        yield from cursor.run()
    call.write("}")
    return (yield from cursor.literal("</function>"))


def _read_value(cursor: Cursor, call: OpenCall, key: str) -> Read[bool]:
    root = call.schema
    properties = top_keywords(root).get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    types = types_of(schema, root)
    yield from cursor.literal("\n")
    if call.is_strict and schema is not None and text_choices(simplified(schema, root)[0]) is None:
        # The grammar has made this value JSON, even if it is a string.
        if (yield from cursor.peek()).isalpha():
            word = yield from cursor.run(WORD)
            call.write(CONSTANTS.get(word, word))
        else:
            yield from cursor.copying(cursor.json_value(), call.write)
    elif types - {"null"} == {"string"}:
        if "null" in types and (yield from cursor.one_of(_NULLS)):
            call.write("null")
            return True
        return (yield from read_raw_string(cursor, call, _ENDS))
    elif types and "string" not in types and (yield from cursor.peek()) in ("{", "["):
        if not (yield from Literals(cursor, call).value()):
            return False
    else:
        pieces: list[str] = []
        yield from cursor.copying(cursor.until(_ENDS), pieces.append)
        call.write(_typed("".join(pieces), types))
    yield from cursor.run()
    return (yield from cursor.literal(_END))


def _typed(text: str, types: set[str]) -> str:
    """JSON for a value that may be a string or something else."""
    word = CONSTANTS.get(text.strip(), text.strip())
    try:
        found = type_of(json.loads(word, parse_constant=str))
    except (ValueError, RecursionError):
        found = "string"
    is_string = found == "string" or ("string" in types and found not in types)
    return json.dumps(text, ensure_ascii=False) if is_string else word
