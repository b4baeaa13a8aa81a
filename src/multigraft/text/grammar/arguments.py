"""Write Lark rules for a call's arguments in Python's, Gemma's or the XML syntax.

A value has the model's own spelling where its schema is simple. Any other is written as JSON,
which each syntax's reader takes too, so that llguidance enforces all of its schema.
"""

import json
import re
from typing import Any

from multigraft.errors import InvalidRequestError
from multigraft.text.grammar.lark_text import ANY, Added, marker, spaced_json, text_until
from multigraft.text.tool_calls.formats import CallFormat
from multigraft.text.tool_calls.parameters import Schema, simplified, text_choices, top_keywords

_MAX_CHARS = 1 << 20  # as for any grammar; a value with a `$ref` needs a copy of its tool's schema
_MAX_DEPTH = 4  # of objects and arrays in Gemma's spelling
_KEY = re.compile(r"[\w$@.-]+( [\w$@.-]+)*")
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
# What stands before a key, after it, and between two members.
_PUNCTUATION = {
    "python": ("", "=", ", "),
    "gemma": ("", ":", ","),
    "xml": ("<parameter=", ">\n", ""),
}
_XML_END = r'"\n</parameter>\n"'


class ArgumentRules:
    def __init__(self, call_format: CallFormat, added: Added) -> None:
        self._syntax, self._quote = call_format.syntax, marker(call_format.quote, added)
        self._before_key, self._after_key, comma = _PUNCTUATION[self._syntax]
        self._comma = json.dumps(comma) if comma else ""
        self._names: dict[str, str] = {}
        self._size = 0
        self.lines = [f"RAW: /{ANY}/", r"KEY: /[\w$@.-]{1,128}/"]
        member = f'KEY "{self._after_key}" value'
        if self._syntax == "xml":
            self.lines += text_until("rest", "RAW", ("</parameter>",), added)
            # The parser reads on within a bad value, where no other call may begin.
            self.lines += [f"FREE: RAW & ~/{ANY}<function={ANY}/", r'string: rest "\n"']
            self.lines += text_until("value", "FREE", ("</parameter>",), added)
            member = r'"<parameter=" KEY ">\n" value "\n"'
        elif self._syntax == "gemma":
            self.lines += text_until("rest", "RAW", (call_format.quote,), added)
            scalar = spaced_json({"type": ["number", "boolean", "null"]})
            self.lines.append(f"string: {self._quote} rest")
            self.lines.append(
                f'value: string | {scalar} | "[" (value ("," value)*)? "]" | "{{" members "}}"'
            )
        else:
            single = r"""/'([^'\\]|\\['"\\nrt])*'/"""
            self.lines.append(f"string: {single} | {spaced_json({'type': 'string'})}")
            self.lines.append(f'value: {single} | {spaced_json({})} | "True" | "False" | "None"')
        self.lines.append(f"members: ({member} ({self._comma} {member})*)?")

    def of_tool(self, name: str, schema: Schema) -> str:
        """The rule for all between a call's brackets."""
        if not (rule := self._members(top_keywords(schema), schema, 0)):
            raise InvalidRequestError(
                f"tools has the strict function {name}, whose parameters this model's syntax "
                "cannot enforce; at the schema's top use only properties with plain names, "
                "required and additionalProperties, or drop strict"
            )
        return rule

    def _members(self, part: Schema, root: Schema, depth: int) -> str:
        """Only listed properties are written, in their order. Nothing for other objects."""
        properties, required = part.get("properties", {}), part.get("required", [])
        if part.keys() - _OBJECT_KEYWORDS or part.get("type", "object") != "object":
            return ""
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return ""
        if not all(isinstance(key, str) and key in properties for key in required):
            return ""
        others = part.get("additionalProperties", True)
        if not properties and others is not False:
            return "members" if others in (True, {}) else ""
        if not all(map(_KEY.fullmatch, properties)):
            return ""
        # Gemma's templates sort the keys.
        keys = sorted(properties, key=str.lower) if self._syntax == "gemma" else [*properties]
        first = rest = self._rule('""')
        needed = set(required)
        for key in reversed(keys):
            head = json.dumps(self._before_key + key + self._after_key, ensure_ascii=False)
            member = self._rule(f"{head} {self._value(properties[key], root, depth)}")
            or_later, optional = ("", "") if key in needed else (f" | {first}", "?")
            first = self._rule(f"{member} {rest}{or_later}")
            rest = self._rule(f"({self._comma} {member}){optional} {rest}")
        return first

    def _value(self, schema: object, root: Schema, depth: int) -> str:
        part, is_nullable = simplified(schema, root)
        choices, is_gemma = text_choices(part), self._syntax == "gemma"
        end = _XML_END if self._syntax == "xml" else ""
        words = ["None"] if is_nullable and not is_gemma else []
        if (
            own := self._strings(choices)
            if choices is not None
            else self._nested(part, root, depth)
        ):
            words += ["null"] if is_nullable else []
        else:
            own = f"{self._json(schema, root)} {end}"
            words += ["True", "False"] if part == {"type": "boolean"} and not is_gemma else []
        if own == "string" and end:  # The parser reads a null out of raw text.
            return own
        return self._rule(" | ".join([own, *(f'"{word}" {end}' for word in words)]))

    def _strings(self, choices: list[str]) -> str:
        if not choices:
            return "string"
        if self._syntax == "python":
            choices = [json.dumps(c) for c in choices] + [repr(c) for c in choices]
        if self._syntax == "xml":
            choices = [f"{each}\n</parameter>\n" for each in choices]
        quote = self._quote if self._syntax == "gemma" else ""
        return f"{quote} ({' | '.join(map(json.dumps, choices))}) {quote}"

    def _nested(self, part: Schema, root: Schema, depth: int) -> str:
        if self._syntax != "gemma" or depth == _MAX_DEPTH:
            return ""
        if part.get("type") == "array" and part.keys() == {"type", "items"}:
            if isinstance(part["items"], dict):
                item = self._value(part["items"], root, depth + 1)
                return f'"[" ({item} ("," {item})*)? "]"'
        elif part.get("type") == "object" and (members := self._members(part, root, depth + 1)):
            return f'"{{" {members} "}}"'
        return ""

    def _json(self, schema: Any, root: Schema) -> str:
        if not isinstance(schema, dict) or "$ref" in json.dumps(schema):
            # With an id, the tool's schema stays the document to which `$ref`s point.
            document = {**root, "$id": "parameters", "x-value": schema}
            schema = {"$defs": {"parameters": document}, "$ref": "parameters#/x-value"}
        return self._rule(spaced_json(schema | {"x-guidance": root.get("x-guidance", {})}))

    def _rule(self, body: str) -> str:
        self._size += len(body)  # Repeats count, since they bound the work too.
        if self._size > _MAX_CHARS:
            raise InvalidRequestError(
                f"tools needs a grammar of more than {_MAX_CHARS:,} characters in this model's "
                "syntax; make fewer functions strict, or shorten their schemas"
            )
        if body not in self._names:
            self._names[body] = f"rule_{len(self._names)}"
            self.lines.append(f"{self._names[body]}: {body}")
        return self._names[body]
