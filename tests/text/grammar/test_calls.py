"""Under `auto`, whatever the parser takes for a call of a strict tool has that tool's schema."""

import json
from dataclasses import replace

import jsonschema
import pytest

from multigraft import StructuredOutputsParams
from multigraft.errors import InvalidRequestError
from multigraft.text.tool_calls.formats import CALL_FORMATS, OutputFormats, ReasoningFormat
from multigraft.text.tool_calls.parser import OutputParser
from multigraft.text.tool_calls.tools import MAX_TOOLS, check_tools
from tests.text.grammar.walker import Walker, added
from tests.text.tool_calls.test_parser import parts as parsed

SCHEMA = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": [1, 2]}}}
SCHEMA |= {"type": "object", "required": ["a"], "additionalProperties": False}
TOOLS = [
    {"function": {"name": "f", "parameters": SCHEMA, "strict": True}},
    {"function": {"name": "f.free", "parameters": SCHEMA}},
]
ANSWER = {"properties": {"name": {"type": "string"}}, "required": ["name"]}
ANSWER |= {"type": "object", "additionalProperties": False}
CALLS = {
    "hermes": [
        ("<tool_call>", '\n{"name": "NAME", "arguments": ARGS}\n', "</tool_call>"),
        ("<tool_call>", '{"name":"NAME","arguments":ARGS}', "</tool_call>"),
    ],
    "llama3_json": [
        ('{"name": "NAME", "parameters": ARGS}',),
        ("<|python_tag|>", '{"type": "function", "name": "NAME", "parameters": ARGS}'),
    ],
    "granite": [
        ("<|tool_call|>", '[{"name": "NAME", "arguments": ARGS}]'),
        ("<tool_call>", '[{"name": "NAME", "arguments": ARGS}]'),
    ],
    "phi4_mini_json": [("functools[", '{"name": "NAME", "arguments": ARGS}]')],
    "mistral": [
        ("[TOOL_CALLS]", ' [{"name": "NAME", "arguments": ARGS}]'),
        ("[TOOL_CALLS]", "NAME", "[ARGS]", "ARGS"),
        ("[TOOL_CALLS]", "NAME", "[CALL_ID]", "a1b2c3d4e", "[ARGS]", "ARGS"),
    ],
}


def read(formats, text):
    return parsed(OutputParser(formats, {"f": SCHEMA, "f.free": SCHEMA}).push(text, True))


def filled(parts, name, arguments):
    return [
        each if each == "[ARGS]" else each.replace("NAME", name).replace("ARGS", arguments)
        for each in parts
    ]


@pytest.fixture(params=[(name, special) for name in CALLS for special in (False, True)], ids=str)
def case(request):
    name, is_special = request.param
    formats = OutputFormats(CALL_FORMATS[name], ReasoningFormat())
    pieces = [each for parts in CALLS[name] for each in filled(parts, "f", '{"a": 3}')]
    pieces += [each for parts in CALLS[name] for each in filled(parts, "f", '{"a": 1}')]
    pieces += ['{"parameters": {}, "name": "f"}', r'{"name": "\u0066"}', '{"name": "f"}']
    pieces += [*sorted(formats.markers)]
    specials = sorted(formats.markers) if is_special else []

    def walker(form=None):
        form = check_tools(TOOLS, "auto", True).constraint(form, formats, added(pieces, specials))
        form = replace(form, reasoning_start="<think>", reasoning_end="</think>")
        return Walker(form, pieces, specials)

    return walker, formats, CALLS[name]


def test_text_and_valid_calls_pass_as_models_write_them(case):
    make, formats, spellings = case
    walker = make()
    for text in ("", "Hello, é.\n", '{"name": "Maria"}', "[1]", "a < b"):
        assert walker.accepts(text)
    for parts in spellings:
        good, bad = filled(parts, "f", '{"a": 1}'), filled(parts, "f", '{"a": 3}')
        assert walker.accepts(*good)
        assert walker.accepts(*good, formats.calls.separator, "\n", *good)
        assert walker.accepts("Let me see.\n", *good, "\nDone.")
        assert walker.accepts("<think>", "".join(bad), "</think>", "\n\n", *good)
        assert walker.accepts(*filled(parts, "f.free", '{"b": 3}'))
        assert not walker.accepts(*bad)
        assert not walker.accepts(*good, formats.calls.separator, *bad)
        assert not walker.accepts("<think>", "Hm.", "</think>", "\n\n", *bad)


def test_every_call_that_is_parsed_validates(case):
    make, formats, _ = case
    num_calls = 0
    for text in make().walks(150, length=12):
        for name, arguments in read(formats, text)[2]:
            if name == "f":
                num_calls += 1
                jsonschema.validate(json.loads(arguments), SCHEMA)
    assert num_calls


def test_a_json_answer_leaves_room_for_calls(case):
    make, _, spellings = case
    walker = make(StructuredOutputsParams(json=json.dumps(ANSWER)))
    assert walker.accepts('{"name": "Maria"}') and walker.accepts('{"name": "f"}')
    assert not walker.accepts("Hello") and not walker.accepts('{"name": 1}')
    for parts in spellings:
        good = filled(parts, "f", '{"a": 1}')
        assert walker.accepts(*good) and walker.accepts(*good, "\n", *good)
        assert not walker.accepts(*filled(parts, "f", '{"a": 3}'))


def test_any_object_as_the_answer_is_no_way_round_a_schema(case):
    make, formats, _ = case
    walker = make(StructuredOutputsParams(json_object=True))
    assert walker.accepts('{"name": "Maria", "age": 34}')
    bad = '{"name": "f", "parameters": {"a": 3}}'
    assert walker.accepts(bad) != formats.calls.may_be_bare


NAMED_F = '{"name": "f", "parameters": {"a": 3}}'


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (ANSWER, '{"name": "f"}'),
        (ANSWER, '{"name": "[TOOL_CALLS]f[ARGS]{}"}'),
        ({"type": "object"}, '{"name": "f", "arguments": {"a": 3}}'),
        ({"type": "array"}, f"[{NAMED_F}]"),
        ({"properties": {"name": {}, "parameters": {}}}, NAMED_F),
        ({"anyOf": [{"type": "object"}]}, NAMED_F),
    ],
)
def test_a_json_answer_is_never_read_as_a_call(case, schema, text):
    make, formats, spellings = case
    form = StructuredOutputsParams(json=schema)
    walker, formats = make(form), check_tools(TOOLS, "auto", True).formats(form, formats)
    assert walker.accepts(text)
    assert read(formats, text) == ("", text, [])
    for parts in spellings:
        if formats.calls.may_be_bare or parts[0] == formats.calls.opening:
            good = filled(parts, "f", '{"a": 1}') * 2
            assert walker.accepts(*good)
            assert len(read(formats, "".join(good))[2]) == 2


def test_whitespace_within_a_marked_call_is_bounded(case):
    make, formats, _ = case
    walker, form = make(), formats.calls

    def passes(body, gap):
        call = body.replace("_", gap).replace("REST", '"name": "f", "arguments": {"a": 1}')
        return walker.accepts(form.opening, call, form.closing)

    lists = "_{REST}]", "{REST},_{REST}]"
    for body in lists if form.opens_list else ("_{REST}", "{_REST}", *("[" + b for b in lists)):
        assert passes(body, "\n ") and not passes(body, " " * 40)


def test_only_an_allowed_tool_is_called_under_auto():
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "f.free"}}]}
    tools = check_tools(TOOLS, {"type": "allowed_tools", "allowed_tools": allowed}, True)
    assert tools.needs_grammar(None) and not tools.strict
    walker = Walker(tools.constraint(None, OutputFormats(CALL_FORMATS["hermes"]), {}))
    assert walker.accepts("Hi") and walker.accepts(*filled(CALLS["hermes"][0], "f.free", "{}"))
    assert not walker.accepts(*filled(CALLS["hermes"][0], "f", '{"a": 1}'))


def test_a_strict_tool_is_refused_beside_a_form_that_is_not_json():
    tools, form = check_tools(TOOLS, "auto", True), StructuredOutputsParams(regex=".*")
    with pytest.raises(InvalidRequestError, match=r"strict .* regex"):
        tools.constraint(form, OutputFormats(CALL_FORMATS["hermes"]), {})


def test_the_most_tools_can_be_called_from_free_text():
    names = [f"{index * 7919:x}_tool" for index in range(MAX_TOOLS)]
    tools = [{"function": TOOLS[0]["function"] | {"name": name}} for name in names]
    form = check_tools(tools, "auto", True).constraint(
        None, OutputFormats(CALL_FORMATS["llama3_json"]), {}
    )
    call = filled(CALLS["llama3_json"][0], names[-1], '{"a": 1}')
    assert Walker(form).accepts(*call, "; ", *call)
