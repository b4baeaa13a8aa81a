"""Strict tools, and a JSON answer beside tools, in the syntaxes that are not JSON."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest

from multigraft import StructuredOutputsParams
from multigraft.errors import InvalidRequestError
from multigraft.text.tool_calls.formats import CALL_FORMATS, REASONING_FORMATS, OutputFormats
from multigraft.text.tool_calls.parser import OutputParser
from multigraft.text.tool_calls.tools import check_tools
from tests.text.grammar.walker import Walker, added
from tests.text.tool_calls.test_parser import parts
from tests.text.tool_calls.test_syntaxes import NEXT, TEXTS, VALUES


def closed(**properties):
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    return schema | {"additionalProperties": False}


ITEM = {"anyOf": [{"type": "number"}, closed(k={"type": "string"})]}
LOOK = closed(
    s={"type": "string", "description": "any"},
    i={"type": "integer", "maximum": 0},
    b={"type": "boolean"},
    maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
    list={"type": "array", "items": {"$ref": "#/$defs/Item"}},
) | {"$defs": {"Item": ITEM}}
HARD = closed(
    unit={"$ref": "#/$defs/Unit"},
    code={"type": "string", "pattern": "^[0-9]{2}$"},
    either={"anyOf": [{"type": "integer", "minimum": 10, "maximum": 12}, {"const": "5"}]},
    inner=closed(n={"type": ["boolean", "null"]}, units={"type": "array", "items": {"const": "x"}}),
    more={"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
) | {"$defs": {"Unit": {"enum": ["c", "it's", "1"]}}, "required": ["code", "inner"]}
# Gemma's grammar takes the keys in sorted order, as its templates write them.
SORTED = 'call:look{b:true,i:-3,list:[{"k": "x"},0.5],maybe:null,s:Qa "b"\n<é>Q}'


class Case:
    def __init__(self, name, is_special, schemas, is_strict=True, form=None):
        calls = CALL_FORMATS[name]
        reasoning = REASONING_FORMATS["openai_gptoss" if name == "openai" else "qwen3"]
        served, self.specials = OutputFormats(calls, reasoning), sorted(calls.markers) * is_special
        functions = [{"name": k, "parameters": v, "strict": is_strict} for k, v in schemas.items()]
        self.tools = check_tools([{"function": each} for each in functions], "auto", True)
        self.formats = self.tools.formats(form, served)
        pieces = [*sorted(calls.markers), "\n</parameter>", "[hard("]
        form = self.tools.constraint(form, served, added(pieces, self.specials))
        form = replace(form, reasoning_start=reasoning.opening, reasoning_end=reasoning.closing)
        self.walker = Walker(form, pieces, self.specials)

    def accepts(self, text):
        names = "|".join(map(re.escape, self.specials)) or "(?!)"
        return self.walker.accepts(*re.split(f"({names})", text))

    def read(self, text):
        parser = OutputParser(self.formats, self.tools.schemas, strict=self.tools.strict)
        _, content, calls = parts(parser.push(text, True))
        return content, [json.loads(arguments) for _, arguments in calls]


def written(name):
    """A call to `look`, as the model would write it under a grammar."""
    form = CALL_FORMATS[name]
    if form.syntax == "gemma":
        return form.opening + SORTED.replace("Q", form.quote) + form.closing
    text = TEXTS[name].replace("'k'", '"k"').replace(", time.now()", "").replace("\ntime.now()", "")
    return re.split(r"<\|end\|>|(?<=</tool_call>)", text)[0]


NAMES = ("pythonic", "lfm2", "olmo3", "gemma4", "qwen3_xml", "openai")
each_syntax = pytest.mark.parametrize("name", NAMES)


@each_syntax
@pytest.mark.parametrize("is_special", [False, True])
def test_a_strict_call_keeps_to_its_schema(name, is_special):
    case, good = Case(name, is_special, {"look": LOOK}), written(name)
    thought = f"<|channel|>analysis<|message|>Hm{NEXT}" if name == "openai" else "<think>Hm</think>"
    for text in (good, thought + good) if is_special else (good,):
        assert case.accepts(text) and case.read(text) == ("", [VALUES])
    assert case.accepts(("<|channel|>final<|message|>" if name == "openai" else "") + "Hi [1]")
    for old, new in (("-3", "3"), ("0.5", "true"), ("maybe", "other")):
        assert not case.accepts(good.replace(old, new))


@each_syntax
def test_every_call_that_a_grammar_allows_validates(name):
    case, num_calls = Case(name, True, {"hard": HARD}), 0
    opening = "<|channel|>commentary to=functions.hard " if name == "openai" else "[hard("
    opening = opening if name in ("openai", "pythonic") else CALL_FORMATS[name].opening
    tokens = re.split("(" + "|".join(map(re.escape, case.specials)) + ")", opening)
    for part in tokens:
        ids = case.walker.added[part][:1] if part in case.specials else part.encode()
        assert case.walker.start.consume_tokens([*ids])
    for text in case.walker.walks(12, length=5):
        _, calls = case.read(opening + text)
        assert calls, text
        for each in calls:
            num_calls += 1
            jsonschema.validate(each, HARD)
    assert num_calls


@each_syntax
def test_a_json_answer_leaves_room_for_any_call(name):
    form = StructuredOutputsParams(json=closed(a={"type": "string"}))
    case = Case(name, True, {"look": LOOK}, is_strict=False, form=form)
    header = "<|channel|>final<|message|>" if name == "openai" else ""
    answer = json.dumps({"a": "[look()] <tool_call><function=look></function></tool_call>"})
    assert case.walker.accepts(*re.split("(final)", header), answer)
    assert case.read(header + answer) == (answer, [])
    assert not case.accepts(header + "Hi") and not case.accepts(header + '{"a": 1}')
    call = written(name).replace("-3", "3").replace('{"k": "x"},0', "{k:1},0")
    assert case.accepts(call) and case.read(call)[1][0]["i"] == 3


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"anyOf": [LOOK, HARD]}, "strict function f, whose parameters"),
        (closed(**{"a=b": {}}), "strict function f, whose parameters"),
        (closed(**{f"p{n}": {"$ref": "#", "title": str(n)} for n in range(900)}), "a grammar of"),
    ],
)
def test_a_schema_that_the_syntax_cannot_enforce_is_refused(schema, message):
    with pytest.raises(InvalidRequestError, match=message):
        Case("qwen3_xml", False, {"f": schema})
