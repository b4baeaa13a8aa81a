"""Write Lark grammars that hold tool calls to their schemas."""

import json
from typing import Any

from multigraft.text.grammar.arguments import ArgumentRules
from multigraft.text.grammar.lark_text import ANY, Added, escaped, marker, spaced_json, text_until
from multigraft.text.tool_calls import formats
from multigraft.text.tool_calls.formats import CallFormat, ReasoningFormat

Schemas = dict[str, dict[str, Any]]  # of the arguments, by the tool's name

_GAP = r"[ \t\r\n]{0,16}"
# Where a bare call may still be text, which has no bound on whitespace either.
_BLANKS = r"[ \t\r\n]*"

_AROUND_MEMBERS = {
    "python": ("NAME(", ")"),
    "gemma": ("call:NAME{", "}"),
    "xml": ("\n<function=NAME>\n", "</function>"),
}


def forced_calls(schemas: Schemas, is_list: bool) -> str:
    """A call, or a list of them. Each schema stays a document of its own, for its `$ref`s."""
    lines = ['start: "[" call (", " call)* "]"' if is_list else "start: call"]
    lines.append("call: " + " | ".join(f"call_{index}" for index in range(len(schemas))))
    for index, (name, schema) in enumerate(schemas.items()):
        head = json.dumps(f'{{"name": "{name}", "arguments": ', ensure_ascii=False)
        lines.append(f'call_{index}: {head} arguments_{index} "}}"')
        lines.append(f"arguments_{index}: {spaced_json(schema)}")
    return "\n".join(lines)


def text_and_calls(
    schemas: Schemas, call_format: CallFormat, reasoning: ReasoningFormat | None, added: Added
) -> str:
    """Free text, in which all that the parser would take for a call is a valid call."""
    if call_format.syntax == "harmony":
        return _messages("TEXT", schemas, added)
    # The reasoning has a rule of its own around this grammar, where a call is not a call.
    ruled_out = [rf"\s*{escaped(reasoning.opening)}{ANY}"] if reasoning else []
    bare = ""
    names = "|".join(map(escaped, schemas))
    if call_format.may_be_bare and call_format.syntax == "python":
        ruled_out.append(rf"\s*\[\s*({names})\({ANY}")
        bare = f" | {_bare_python(schemas, _BLANKS)}"
    elif call_format.may_be_bare:
        # Other JSON is content, unless it has a call's arguments, an escape that may hide their
        # key, or nothing but a tool's name.
        ruled_out.append(rf'[\s;]*[\[{{]{ANY}("(arguments|parameters)"\s*:|\\u00[67]){ANY}')
        ruled_out.append(rf'[\s;\[]*\{{\s*"name"\s*:\s*("[^"]*\\|"({names})"\s*\}}){ANY}')
        lead = f"{_BLANKS}({escaped(call_format.separator)}{_BLANKS})?"
        # All before the arguments is one lexeme, so that until then it may still be text.
        single = _named(schemas, lead + _before_name(_BLANKS))
        first = _named(schemas, rf"{lead}\[{_BLANKS}{_before_name(_BLANKS)}")
        bare = f" | {single} | ({first}) rest_of_list"
    lines = [
        f"start: (opening marked{bare})* TEXT",
        *text_until("opening", "TEXT", call_format.openings, added),
        "TEXT: " + " & ~".join(f"/{each}/" for each in [ANY, *ruled_out]),
    ]
    return "\n".join(lines + _marked_calls(schemas, call_format, added))


def json_or_calls(answer: object, schemas: Schemas, call_format: CallFormat, added: Added) -> str:
    """Either an answer that has the JSON schema `answer`, or calls and nothing else."""
    if call_format.syntax == "harmony":
        return _messages(f"%json {json.dumps(answer)}", schemas, added)
    calls = [f"{marker(each, added)} marked" for each in call_format.openings]
    if call_format.may_be_bare and call_format.syntax == "python":
        calls.append(_bare_python(schemas, ""))
    elif call_format.may_be_bare:
        answer = _without_parameters(answer)
        # The lexer never goes back, and a bare call opens as the answer does, so both are %json.
        calls += (f"%json {json.dumps(_bare_call(*each))}" for each in schemas.items())
    lines = [
        f"start: answer | call (/{_GAP}({escaped(call_format.separator)}{_GAP})?/ call)*",
        f"answer: %json {json.dumps(answer)}",
        f"call: {' | '.join(calls)}",
    ]
    return "\n".join(lines + _marked_calls(schemas, call_format, added))


def is_unlike_a_bare_call(answer: object) -> bool:
    """Whether `json_or_calls` can keep "parameters" out of the top of an answer of this schema."""
    if not isinstance(answer, dict):
        return False
    if answer.keys() & {"$ref", "anyOf", "oneOf", "allOf", "patternProperties", "const", "enum"}:
        return False
    listed, required = answer.get("properties", {}), answer.get("required", [])
    is_sound = isinstance(listed, dict) and isinstance(required, list)
    return is_sound and "parameters" not in [*listed, *required]


def _marked_calls(schemas: Schemas, call_format: CallFormat, added: Added) -> list[str]:
    """The rule `marked`, for what follows an opening marker."""
    closing = f"/{_GAP}/ {marker(call_format.closing, added)}" if call_format.closing else ""
    if call_format.syntax != "json":
        return _other_calls(schemas, call_format, closing, added)
    bodies = ["object", rf"/{_GAP}\[/ object rest_of_list"]
    if call_format.opens_list:
        bodies = ["object rest_of_list"]
    if call_format.before_arguments:
        call_id = f"({marker(call_format.before_id, added)} /[A-Za-z0-9]{{1,64}}/)?"
        between = f"{call_id} {marker(call_format.before_arguments, added)}"
        bodies += (
            f"/{_GAP}{escaped(name)}/ {between} arguments_{index}"
            for index, name in enumerate(schemas)
        )
    return [
        f"marked: ({' | '.join(bodies)}) {closing}",
        f"object: /{_GAP}{_before_name(_GAP)}/ ({_named(schemas)})",
        rf"rest_of_list: (/{_GAP},/ object)* /{_GAP}\]/",
        *(
            f"arguments_{index}: %json {json.dumps(schema)}"
            for index, schema in enumerate(schemas.values())
        ),
    ]


def _other_calls(
    schemas: Schemas, call_format: CallFormat, closing: str, added: Added
) -> list[str]:
    rules, (head, tail) = ArgumentRules(call_format, added), _AROUND_MEMBERS[call_format.syntax]
    arguments = [
        f"arguments_{index}: {rules.of_tool(*tool)} {json.dumps(tail)}"
        for index, tool in enumerate(schemas.items())
    ]
    heads = (json.dumps(head.replace("NAME", name)) for name in schemas)
    body = '"[" one_call rest_of_list' if call_format.is_list else "one_call"
    if call_format.syntax == "python" and not call_format.is_list:
        body += r' ("\n" one_call)*'
        closing = marker(call_format.closing, added)
    return [
        f"marked: {body} {closing}",
        "one_call: " + " | ".join(f"{each} arguments_{n}" for n, each in enumerate(heads)),
        'rest_of_list: (", " one_call)* "]"',
        *arguments,
        *rules.lines,
    ]


def _bare_python(schemas: Schemas, lead: str) -> str:
    firsts = (rf"/{lead}\[{escaped(name)}\(/ arguments_{n}" for n, name in enumerate(schemas))
    return f"({' | '.join(firsts)}) rest_of_list"


def _messages(answer: str, schemas: Schemas, added: Added) -> str:
    """Harmony's messages after the reasoning: the final answer, or a call and words before it."""
    names = formats.CHANNEL, formats.CONSTRAIN, formats.MESSAGE, formats.END, formats.START
    channel, constrain, message, end, start = (marker(each, added) for each in names)
    preamble = f'{channel} "commentary" {message} WORDS {end} {start} "assistant"'
    calls = (
        f'({channel} "commentary to=functions.{name} " | " to=functions.{name}" {channel} '
        f'"commentary ") {constrain}? "json" {message} %json {json.dumps(schema)}'
        for name, schema in schemas.items()
    )
    lines = [
        f'start: {channel} "final" {message} {answer} | ({preamble})? call',
        f"call: {' | '.join(calls)}",
        f"TEXT: /{ANY}/",
        f"WORDS: TEXT & ~/{ANY}{escaped(formats.END)}{ANY}/",
    ]
    return "\n".join(lines)


def _before_name(gap: str) -> str:
    return rf'\{{{gap}("type": ?"function",{gap})?"name": ?'


def _named(schemas: Schemas, lead: str = "") -> str:
    """A call's object from its name on. The first lexeme opens with what matches `lead`."""
    return " | ".join(
        rf'/{lead}"{escaped(name)}",{_GAP}"(arguments|parameters)": ?/ '
        rf"arguments_{index} /{_GAP}\}}/"
        for index, name in enumerate(schemas)
    )


def _without_parameters(answer: Any) -> object:
    if answer.get("additionalProperties") is False:
        return answer
    # Listing a property would close the object under `disable_additional_properties`.
    still_open = {} if "properties" in answer else {"additionalProperties": True}
    properties = answer.get("properties", {}) | {"parameters": False}
    return still_open | answer | {"properties": properties}


def _bare_call(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    # With an id, the schema stays the document to which its `$ref`s point.
    properties = {"name": {"const": name}, "parameters": {"$id": "parameters"} | schema}
    call = {"type": "object", "properties": properties, "required": [*properties]}
    return call | {"additionalProperties": False, "x-guidance": schema.get("x-guidance", {})}
