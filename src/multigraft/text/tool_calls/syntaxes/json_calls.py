"""Reads `{"name": ..., "arguments": {...}}`, a list of those, or Mistral's `name[ARGS]{...}`."""

import json

from multigraft.text.tool_calls.cursor import Cursor, Read
from multigraft.text.tool_calls.formats import CallFormat
from multigraft.text.tool_calls.open_call import OpenCall, is_json
from multigraft.text.tool_calls.syntaxes.lists import NAME, read_list

_KEYS = ("arguments", "parameters")


def read(cursor: Cursor, call: OpenCall, call_format: CallFormat, is_marked: bool) -> Read[bool]:
    if call_format.is_beside_json and not is_marked:
        return (yield from _read_object(cursor, call, ("parameters",)))
    if call_format.before_arguments and (name := (yield from cursor.run(NAME))):
        if (yield from cursor.literal(call_format.before_id)):
            yield from cursor.run(NAME)
        yield from cursor.literal(call_format.before_arguments)
        return (yield from read_arguments(cursor, call, name))
    if call_format.opens_list or (yield from cursor.literal("[")):
        return (yield from read_list(cursor, call, lambda: _read_object(cursor, call, _KEYS)))
    return (yield from _read_object(cursor, call, _KEYS))


def read_arguments(cursor: Cursor, call: OpenCall, name: str) -> Read[bool]:
    yield from cursor.run()
    if (yield from cursor.peek()) != "{":
        return False
    call.start(name)
    return bool((yield from cursor.copying(cursor.json_value(), call.write)))


def _read_object(cursor: Cursor, call: OpenCall, keys: tuple[str, ...]) -> Read[bool]:
    """`keys` are those that the arguments may have. Arguments before the name are not streamed."""
    members: dict[str, str] = {}
    name, has_started = "", False
    while (yield from cursor.literal("," if members else "{")):
        yield from cursor.run()
        key = _string((yield from cursor.json_value()))
        key = keys[0] if key in keys else key
        yield from cursor.run()
        if not key or key in members or not (yield from cursor.literal(":")):
            return False
        yield from cursor.run()
        if key in keys and name and (yield from cursor.peek()) != '"':
            members[key], has_started = "", True
            if not (yield from read_arguments(cursor, call, name)):
                return False
        else:
            members[key] = yield from cursor.json_value()
            if not is_json(members[key]):
                return False
            name = _string(members[key]) if key == "name" else name
        yield from cursor.run()
    if not members or not (yield from cursor.literal("}")):
        return False
    if has_started:
        return True
    arguments = members.get(keys[0], "{}" if len(members) == 1 and keys == _KEYS else "")
    if is_json(quoted := _string(arguments).strip()):  # Granite 4 often writes them in a string.
        arguments = quoted
    if is_call := arguments.startswith("{"):
        call.start(name)
        call.write(arguments)
    return is_call


def _string(text: str) -> str:
    return str(json.loads(text)) if text.startswith('"') and is_json(text) else ""
