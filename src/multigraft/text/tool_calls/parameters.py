"""What a tool's schema says of one parameter, for syntaxes that are not JSON."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

Schema = Mapping[str, Any]

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_NOTES |= {"$defs", "definitions", "x-guidance"}
_TYPES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_NULL = {"type": "null"}
_MAX_PARTS = 64  # that are read for a value's type, since this runs on the event loop
_MAX_STEPS = 16  # through references, which may form a loop


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "number")


def types_of(schema: object, root: Schema) -> set[str]:
    """The types that the schema or any of its alternatives names. An integer is a number."""
    found, parts = set[str](), [schema]
    for part in islice(parts, _MAX_PARTS):  # The list grows on the way.
        if not isinstance(part, dict):
            continue
        names = _listed(part.get("type"))[:_MAX_PARTS] or [part.get("type")]
        found |= {"number" if n == "integer" else n for n in names if isinstance(n, str)}
        values = [part["const"]] if "const" in part else _listed(part.get("enum"))
        found |= {*map(type_of, values[:_MAX_PARTS])}
        for key in ("anyOf", "oneOf", "allOf"):
            parts += _listed(part.get(key))[:_MAX_PARTS]
        parts += filter(None, [_target(part.get("$ref"), root)])
    return found


def simplified(schema: object, root: Schema) -> tuple[dict[str, Any], bool]:
    """The schema's keywords, past its notes, its reference and its null; and whether it had one."""
    part, is_nullable = _keywords(schema), False
    for _ in range(_MAX_STEPS):
        members, names = _listed(part.get("anyOf")), _listed(part.get("type"))
        if part.keys() == {"$ref"} and (target := _target(part["$ref"], root)):
            part = _keywords(target)
        elif len(part) == 1 and len(members) == 2 and _NULL in members:
            part, is_nullable = _keywords(members[members[0] == _NULL]), True
        elif len(names) == 2 and "null" in names and not part.keys() & {"enum", "const"}:
            part, is_nullable = part | {"type": names[names[0] == "null"]}, True
        else:
            break
    return part, is_nullable


def top_keywords(root: Schema) -> dict[str, Any]:
    """A tool's simplified schema. pydantic gives a class that refers to itself as a `$ref`."""
    return simplified({k: v for k, v in root.items() if k not in ("type", "$id")}, root)[0]


def text_choices(part: Schema) -> list[str] | None:
    """The strings that a simplified schema lists, or none for any string. None for all else."""
    if part == {"type": "string"}:
        return []
    if part.get("type", "string") != "string" or part.keys() - {"type"} not in (
        {"enum"},
        {"const"},
    ):
        return None
    choices = [part["const"]] if "const" in part else _listed(part["enum"])
    # A choice with a "<" could hold the marker that ends it.
    is_plain = choices and all(isinstance(each, str) and "<" not in each for each in choices)
    return choices if is_plain else None


def _keywords(schema: object) -> dict[str, Any]:
    if not isinstance(schema, dict):
        return {"allOf": [schema]}
    return {key: value for key, value in schema.items() if key not in _NOTES}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _target(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    part: object = root
    for step in reference.split("/")[1:]:
        part = part.get(step) if isinstance(part, dict) else None
    return part
