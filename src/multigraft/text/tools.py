"""Checks the tools of a request, and writes the grammar that forces a call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from multigraft import checks
from multigraft.errors import InvalidRequestError
from multigraft.text.answer_parser import NAME_CHARACTER
from multigraft.text.formats import CallFormat

MAX_TOOLS, MAX_NAME_CHARS, MAX_TOOLS_CHARS = 256, 128, 2**20
FORCED = CallFormat()  # what `Tools.grammar` allows: no markers, so it suits every tokenizer

_NAME = re.compile(f"{NAME_CHARACTER}{{1,{MAX_NAME_CHARS}}}")
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
# As chat templates write calls. Where whitespace is free, a model can write it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

Schemas = dict[str, dict[str, Any]]  # of the arguments, by the tool's name


@dataclass(frozen=True)
class Tools:
    schemas: Schemas  # of those that the model may call
    choice: str  # none, auto, required or named
    is_parallel: bool

    @property
    def is_forced(self) -> bool:
        return self.choice in ("required", "named")

    def grammar(self) -> str:
        """A call, or a list of them. Each schema stays a document of its own, for its `$ref`s."""
        is_list = self.choice == "required" and self.is_parallel
        lines = ['start: "[" call (", " call)* "]"' if is_list else "start: call"]
        lines.append("call: " + " | ".join(f"call_{index}" for index in range(len(self.schemas))))
        for index, (name, schema) in enumerate(self.schemas.items()):
            head = json.dumps(f'{{"name": "{name}", "arguments": ', ensure_ascii=False)
            lines.append(f'call_{index}: {head} arguments_{index} "}}"')
            lines.append(
                f"arguments_{index}: %json {json.dumps(schema | {'x-guidance': _SPACING})}"
            )
        return "\n".join(lines)


def check_tools(tools: Sequence[Mapping[str, Any]], choice: object, is_parallel: bool) -> Tools:
    """Takes `tools` and `tool_choice` in OpenAI's shape."""
    schemas = _schemas(tools)
    if choice == "none" or (not schemas and choice in (None, "auto")):
        return Tools({}, "none", is_parallel)
    if not schemas:
        raise checks.refuse("tool_choice", choice, "none or auto, because there are no tools")
    match choice:
        case None | "auto" | "required":
            return Tools(schemas, str(choice or "auto"), is_parallel)
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in schemas:
                raise checks.refuse("tool_choice.function.name", name, "the name of one of tools")
            return Tools({name: schemas[name]}, "named", is_parallel)
    named = '{"type": "function", "function": {"name": ...}}'
    raise checks.refuse("tool_choice", choice, f"none, auto, required or {named}")


def _schemas(tools: Sequence[Mapping[str, Any]]) -> Schemas:
    if len(tools) > MAX_TOOLS:
        raise InvalidRequestError(f"tools has {len(tools):,} entries; the limit is {MAX_TOOLS}")
    if (size := len(json.dumps(tools, ensure_ascii=False))) > MAX_TOOLS_CHARS:
        raise InvalidRequestError(
            f"tools has {size:,} characters as JSON; the limit is {MAX_TOOLS_CHARS:,}"
        )
    schemas: Schemas = {}
    for index, tool in enumerate(tools):
        name, schema = _function(tool, f"tools[{index}]")
        if name in schemas:
            raise checks.refuse(f"tools[{index}].function.name", name, "a name of its own")
        schemas[name] = schema
    return schemas


def _function(tool: Mapping[str, Any], field: str) -> tuple[str, dict[str, Any]]:
    if tool.get("type", "function") != "function":
        raise checks.refuse(f"{field}.type", tool["type"], "function")
    if not isinstance(function := tool.get("function"), Mapping):
        raise checks.refuse(f"{field}.function", function, "an object with a name")
    name, schema = function.get("name"), function.get("parameters")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        expected = f"1 to {MAX_NAME_CHARS} letters, digits or any of _ - . / :"
        raise checks.refuse(f"{field}.function.name", name, expected)
    if schema in (None, {}):
        schema = _NO_PARAMETERS
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise checks.refuse(f"{field}.function.parameters", schema, "the JSON schema of an object")
    return name, schema | {"type": "object"}
