"""Calls in the syntaxes that are not JSON."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from multigraft.text.tool_calls.events import Arguments, joined
from multigraft.text.tool_calls.formats import CALL_FORMATS
from tests.fuzzing import fuzz
from tests.text.tool_calls.test_parser import (
    JSON_FORMATS,
    LOOK,
    NOW,
    parse,
    parts,
    read,
    seeded,
    stream,
    values,
)

VALUES = {"s": 'a "b"\n<é>', "i": -3, "b": True, "maybe": None, "list": [{"k": "x"}, 0.5]}
PYTHON = """look(s='a "b"\\n<é>', i=-3, b=True, maybe=None, list=[{'k': "x"}, 0.5])"""
GEMMA = 'call:look{s:Qa "b"\n<é>Q,i:-3,b:true,maybe:null,list:[{k:QxQ},0.5]}'
NEXT = "<|end|><|start|>assistant"


def xml(name, **texts):
    members = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in texts.items())
    return f"<tool_call>\n<function={name}>\n{members}</function>\n</tool_call>"


def gemma(name):
    form = CALL_FORMATS[name]
    calls = GEMMA.replace("Q", form.quote), "call:time.now{}"
    return "".join(form.opening + each + form.closing for each in calls)


# Each calls `look` with VALUES, and then `time.now`.
TEXTS = {
    "pythonic": f"[{PYTHON}, time.now()]",
    "llama4_pythonic": f"<|python_start|>[{PYTHON},\n time.now(),]<|python_end|>",
    "lfm2": f"<|tool_call_start|>[{PYTHON}, time.now()]<|tool_call_end|>",
    "olmo3": f"<function_calls>{PYTHON}\ntime.now()</function_calls>",
    "gemma4": gemma("gemma4"),
    "functiongemma": gemma("functiongemma"),
    "qwen3_xml": xml("look", **VALUES | {"list": json.dumps(VALUES["list"])}) + xml("time.now"),
    "openai": "<|channel|>commentary to=functions.look <|constrain|>json<|message|>"
    f"{json.dumps(VALUES)}{NEXT}"
    " to=functions.time.now<|channel|>commentary json<|message|>{}",
}


def arguments(text, name):
    _, content, [(_, written)] = parse(text, name)
    assert not content
    return json.loads(written)


@pytest.mark.parametrize("name", TEXTS)
def test_calls_are_found(name):
    _, content, calls = parse(TEXTS[name], name)
    found = [(tool, json.loads(text)) for tool, text in calls]
    assert (content, found) == ("", [("look", VALUES), ("time.now", {})])


@pytest.mark.parametrize("name", TEXTS)
def test_what_is_cut_off_or_unknown_is_content(name):
    text = TEXTS[name]
    for end in range(text.index("0.5")):
        assert read([text[:end]], name) == ("", text[:end], [])
    for bad in (text.replace("look", "other"), text.replace("0.5", "0.5.")):
        bad = bad.replace("time.now", "other")
        assert parse(bad, name) == ("", bad, [])


@pytest.mark.parametrize("name", TEXTS)
def test_a_long_string_streams(name):
    before, after = TEXTS[name].split("a ", 1)
    events = stream([before + "a ", *["word "] * 50, after], name)
    assert events.count(Arguments("word ")) == 50


@pytest.mark.parametrize("name", [*TEXTS, *JSON_FORMATS, "phi4_mini_json"])
@fuzz(25)
@given(data=st.data())
def test_any_text_reads_the_same_however_it_is_cut(name, data):
    form = CALL_FORMATS[name]
    text = TEXTS.get(name) or f"{form.opening.removesuffix('[')}[{LOOK}, {NOW}]{form.closing}{LOOK}"
    words = [*sorted(form.markers), "<think>", "</think>", "look", "", *"{}[]()\"'\\;,< \n"]
    places = st.integers(0, 2 * len(text))
    text *= 2
    for at, word in data.draw(st.lists(st.tuples(places, st.sampled_from(words)), max_size=3)):
        text = text[:at] + word + text[at + (not word) :]
    cuts = [0, *sorted(data.draw(st.lists(places))), len(text) + 2**10]
    whole = stream([text], name, "qwen3")
    pieces = stream([text[a:b] for a, b in pairwise(cuts)], name, "qwen3")
    assert joined(pieces) == joined(whole)
    _, content, calls = parts(pieces)
    assert calls or "<think>" in text or name == "openai" or content == text


@seeded
@given(st.dictionaries(st.sampled_from("abc"), values), st.sampled_from([repr, ascii, json.dumps]))
def test_any_python_literal_comes_through(wanted, write):
    text = f"[look({', '.join(f'{key}={write(value)}' for key, value in wanted.items())})]"
    assert json.loads(read([*text], "pythonic")[2][0][1]) == wanted


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("'it's a\nline'", "it's a\nline"),
        ('"""a "b", c"""', 'a "b", c'),
        (r"'\d\x4\U00110000'", r"\d\x4\U00110000"),
        ("(1, 2,)", [1, 2]),
        ("''", ""),
    ],
)
def test_python_as_models_write_it(text, value):
    assert arguments(f"[look(a = {text})]", "pythonic") == {"a": value}


@pytest.mark.parametrize("text", ["1", "a=b", "a=NaN", "a=1 b=2", "a=f()", "a=" + "[" * 5000])
def test_python_that_is_no_literal_is_content(text):
    assert read([f"[look({text})]"], "pythonic") == ("", f"[look({text})]", [])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("s", text, text) for text in ("12", "null", '"a"', "{", "", "\n  a\n")),
        *(("maybe", "null", None), ("maybe", "nullify", "nullify"), ("maybe", "1", "1")),
        *(("either", "1.5", 1.5), ("either", "true", "true"), ("either", "NaN", "NaN")),
        *(("i", " 7 ", 7), ("i", "seven", "seven"), ("b", "false", False)),
        *(("list", "['a', None]", ["a", None]), ("unlisted", "[1]", [1]), ("unlisted", "a", "a")),
    ],
)
def test_the_schema_gives_a_value_its_type(key, text, value):
    found = arguments(xml("look", **{key: text}), "qwen3_coder")[key]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("<|channel|>final<|message|>Yes", "Yes", []),
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}", []),
        ("<|channel|>analysis to=functions.look<|message|>{}", "", [("look", "{}")]),
        (
            f"<|channel|>commentary<|message|>So.{NEXT}<|channel|>commentary to=functions.look "
            "<|constrain|>json<|message|>{}",
            "So.",
            [("look", "{}")],
        ),
        (
            "<|channel|>analysis to=python<|message|>1",
            "<|channel|>analysis to=python<|message|>1",
            [],
        ),
    ],
)
def test_harmony_after_its_reasoning(text, content, calls):
    text = f"<|channel|>analysis<|message|>Hm{NEXT}{text}"
    assert parse(text, "openai", "openai_gptoss") == ("Hm", content, calls)
