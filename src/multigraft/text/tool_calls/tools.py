"""Checks the tools of a request, and chooses the grammar for their calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from multigraft.api.structured_outputs import StructuredOutputsParams
from multigraft.errors import InvalidRequestError
from multigraft.text.grammar.calls import (
    Schemas,
    forced_calls,
    is_unlike_a_bare_call,
    json_or_calls,
    text_and_calls,
)
from multigraft.text.grammar.lark_text import Added
from multigraft.text.tool_calls.formats import CallFormat, OutputFormats
from multigraft.text.tool_calls.syntaxes.lists import NAME_CHARACTER
from multigraft.utils import checks
from multigraft.utils.json_shape import JsonShape, JsonTooLargeError

MAX_TOOLS, MAX_NAME_CHARS, MAX_TOOLS_CHARS = 256, 128, 2**20
FORCED = CallFormat()  # what `forced_calls` allows: no markers, so it suits every tokenizer

_NAME = re.compile(f"{NAME_CHARACTER}{{1,{MAX_NAME_CHARS}}}")
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_JSON_KINDS = ("json", "json_object")


@dataclass(frozen=True)
class ToolChoice:
    schemas: Schemas  # of the tools that the model may call
    choice: str  # none, auto, required or named
    is_parallel: bool
    strict: frozenset[str] = frozenset()  # which are held to their schemas even under `auto`
    is_subset: bool = False  # The model sees other tools, which it may not call.

    @property
    def is_forced(self) -> bool:
        return self.choice in ("required", "named")

    def grammar(self) -> str:
        """The grammar of a forced call."""
        return forced_calls(self.schemas, self.choice == "required" and self.is_parallel)

    def needs_grammar(self, requested: StructuredOutputsParams | None) -> bool:
        """Whether `constraint` has to take the place of the `requested` constraint."""
        if self.choice != "auto":
            return self.is_forced
        return bool(self.strict) or (requested.kind in _JSON_KINDS if requested else self.is_subset)

    def constraint_field(self, other: str | None) -> str | None:
        """The field that a grammar error names. `other` is the one that asks for a constraint."""
        if self.is_forced or not other:
            return "tools"
        return f"{other} or tools" if self.strict else other

    def formats(
        self, requested: StructuredOutputsParams | None, served: OutputFormats
    ) -> OutputFormats:
        """What the parser looks for, which has to agree with `constraint` on what a call is."""
        if self.is_forced:
            return replace(served, calls=FORCED)
        if not (self.schemas and served.calls):
            return replace(served, calls=None)
        if requested is None or requested.kind not in _JSON_KINDS:
            return served
        return replace(served, calls=_beside(_answer_schema(requested), served.calls))

    def constraint(
        self, requested: StructuredOutputsParams | None, formats: OutputFormats, added: Added
    ) -> StructuredOutputsParams:
        """A forced call overrules `requested`, which under `auto` holds output with no call."""
        if self.is_forced or not formats.calls:
            return StructuredOutputsParams(grammar=self.grammar())
        schemas = {
            name: schema if name in self.strict else {"type": "object"}
            for name, schema in self.schemas.items()
        }
        if requested is None:
            grammar = text_and_calls(schemas, formats.calls, formats.reasoning, added)
            return StructuredOutputsParams(grammar=grammar)
        if requested.kind not in _JSON_KINDS:
            raise InvalidRequestError(
                f"tools has a strict function, whose calls cannot be held to their schema within "
                f"a {requested.kind} that covers the whole answer; send only one of the two"
            )
        answer = _answer_schema(requested)
        grammar = json_or_calls(answer, schemas, _beside(answer, formats.calls), added)
        return replace(requested, json=None, json_object=None, grammar=grammar)


def check_tools(
    tools: Sequence[Mapping[str, Any]], choice: object, is_parallel: bool
) -> ToolChoice:
    """Takes `tools` and `tool_choice` in OpenAI's shape."""
    schemas = _schemas(tools)
    if choice == "none" or (not schemas and choice in (None, "auto")):
        return ToolChoice({}, "none", is_parallel)
    if not schemas:
        raise checks.refuse("tool_choice", choice, "none or auto, because there are no tools")
    functions = (tool["function"] for tool in tools)
    strict = frozenset(each["name"] for each in functions if each.get("strict"))
    match choice:
        case None | "auto" | "required":
            return ToolChoice(schemas, str(choice or "auto"), is_parallel, strict)
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in schemas:
                raise checks.refuse("tool_choice.function.name", name, "the name of one of tools")
            return ToolChoice({name: schemas[name]}, "named", is_parallel)
        case {"type": "allowed_tools", **rest}:
            mode, allowed = _allowed(rest.get("allowed_tools"), schemas)
            is_subset = len(allowed) < len(schemas)
            return ToolChoice(allowed, mode, is_parallel, strict.intersection(allowed), is_subset)
    named = '{"type": "function", "function": {"name": ...}}'
    raise checks.refuse("tool_choice", choice, f"none, auto, required, allowed_tools or {named}")


def _allowed(given: object, schemas: Schemas) -> tuple[str, Schemas]:
    field, names = "tool_choice.allowed_tools", set[str]()
    if not isinstance(given, Mapping) or not isinstance(listed := given.get("tools"), list):
        raise checks.refuse(field, given, "an object with a mode and a list of tools")
    if (mode := given.get("mode")) not in ("auto", "required"):
        raise checks.refuse(f"{field}.mode", mode, "auto or required")
    for index, tool in enumerate(listed):
        match tool:
            case {"function": {"name": str(name)}} if name in schemas:
                names.add(name)
            case _:
                raise checks.refuse(f"{field}.tools[{index}]", tool, "a function among tools")
    if not names and mode == "required":
        raise checks.refuse(f"{field}.tools", listed, "at least one tool, as a call is required")
    return mode if names else "none", {k: v for k, v in schemas.items() if k in names}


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
    if not isinstance(options := schema.get("x-guidance", {}), dict):
        raise checks.refuse(f"{field}.function.parameters.x-guidance", options, "an object")
    if function.get("strict") is not None:
        checks.flag(f"{field}.function.strict", function["strict"])
    return name, schema | {"type": "object"}


def _beside(answer: object, calls: CallFormat) -> CallFormat:
    """Where an answer of this schema could pass for a bare call, a call needs its marker."""
    may_be_bare = calls.may_be_bare and (calls.syntax != "json" or is_unlike_a_bare_call(answer))
    return replace(calls, may_be_bare=may_be_bare, is_beside_json=True)


def _answer_schema(requested: StructuredOutputsParams) -> object:
    if requested.json_object:
        return {"type": "object"}
    if not isinstance(requested.json, str):
        return requested.json
    try:
        JsonShape().add(requested.json)
        return json.loads(requested.json)
    except JsonTooLargeError as error:
        raise InvalidRequestError(f"structured_outputs.json {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"structured_outputs.json cannot be used: {error}") from None
