import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from multigraft.text.tool_calls.events import Arguments, CallEnd, CallStart, Reasoning, Text, joined
from multigraft.text.tool_calls.formats import CALL_FORMATS, REASONING_FORMATS, OutputFormats
from multigraft.text.tool_calls.open_call import is_json
from multigraft.text.tool_calls.parser import OutputParser
from tests.fuzzing import fuzz

seeded = fuzz(60)

ARGS = r'{"q": "a \"}\\ </tool_call> [TOOL_CALLS]; é", "n": [1e999, -0.10, {"name": null}]}'
LOOK, NOW = f'{{"name": "look", "arguments": {ARGS}}}', '{"name": "time.now"}'
BOTH = [("look", ARGS), ("time.now", "{}")]
PROPERTIES = {
    "s": {"type": "string"},
    "i": {"type": "integer"},
    "b": {"type": "boolean"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/S"}, {"type": "null"}]},
    "either": {"type": ["string", "number"]},
    "list": {"type": "array"},
}
SCHEMAS = {"look": {"properties": PROPERTIES, "$defs": {"S": {"type": "string"}}}, "time.now": {}}
JSON_FORMATS = ("hermes", "llama3_json", "mistral", "granite", "nemotron_json")


def hermes(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def parts(events):
    """The reasoning, the content and the calls. A call parses if and only if it is complete."""
    arguments = ""
    for event in events:
        if isinstance(event, Arguments):
            assert not is_json(arguments)
            arguments += event.text
        elif isinstance(event, CallEnd):
            assert arguments and is_json(arguments) == event.is_complete
            arguments = ""
    assert not arguments
    events = joined(events)
    texts = ("".join(e.text for e in events if type(e) is kind) for kind in (Reasoning, Text))
    return *texts, [(a.name, b.text) for a, b in pairwise(events) if isinstance(a, CallStart)]


def stream(pieces, calls=None, reasoning=None, is_reasoning=False):
    formats = OutputFormats(CALL_FORMATS.get(calls), REASONING_FORMATS.get(reasoning))
    parser = OutputParser(formats, SCHEMAS, is_reasoning)
    return [e for n, piece in enumerate(pieces, 1) for e in parser.push(piece, n == len(pieces))]


def read(pieces, *options):
    return parts(stream(pieces, *options))


def parse(text, *options):
    """The same whole, by characters, and cut in two at every point."""
    whole = read([text], *options)
    assert read([*text, ""], *options) == whole
    for cut in range(len(text) + 1):
        assert read([text[:cut], text[cut:]], *options) == whole
    return whole


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", f"\n{hermes(LOOK)}\n{hermes(NOW)}\n", "", BOTH),
        ("hermes", f"a < b\n{hermes(LOOK)} and {hermes(NOW)}<tool", "a < b\nand <tool", BOTH),
        ("hermes", f"<tool_call>{LOOK}\n", "", BOTH[:1]),
        ("hermes", f"<tool_call><tool_call>{NOW}</tool_call>", "<tool_call>", BOTH[1:]),
        ("hermes", hermes('{"name": "look"') + hermes(NOW), hermes('{"name": "look"'), BOTH[1:]),
        ("hermes", hermes(f'{{"arguments": {ARGS}, "id": 1, "name": "look"}}'), "", BOTH[:1]),
        ("granite4", hermes(json.dumps({"name": "look", "arguments": ARGS})), "", BOTH[:1]),
        ("llama3_json", LOOK.replace("arguments", "parameters"), "", BOTH[:1]),
        ("llama3_json", f"<|python_tag|>{LOOK}; {NOW}", "", BOTH),
        ("llama3_json", f" {LOOK}\n{NOW} Done.", "Done.", BOTH),
        ("llama3_json", f"Well.<|python_tag|>{NOW}", "Well.", BOTH[1:]),
        ("mistral", f"[TOOL_CALLS] [{LOOK}, {NOW}]", "", BOTH),
        ("mistral", f"Hm[1][TOOL_CALLS]look[ARGS]{ARGS}[TOOL_CALLS]time.now{{}}", "Hm[1]", BOTH),
        ("mistral", f"[TOOL_CALLS]look[CALL_ID]a1b2c3d4e[ARGS]{ARGS}", "", BOTH[:1]),
        ("mistral", f'[TOOL_CALLS][{NOW}, {{"name": "other"}}]', '{"name": "other"}]', BOTH[1:]),
        ("granite", f"<|tool_call|>[{LOOK}, {NOW}]", "", BOTH),
        ("granite", f"So.<tool_call>[{NOW}]", "So.", BOTH[1:]),
        ("granite", f"[{NOW}]", "", BOTH[1:]),
        ("nemotron_json", f"<TOOLCALL>[{LOOK}, {NOW}]</TOOLCALL>", "", BOTH),
        (
            "phi4_mini_json",
            f"import functools\nfunctools[{LOOK}, {NOW}]",
            "import functools\n",
            BOTH,
        ),
    ],
)
def test_calls_are_found(name, text, content, calls):
    assert parse(text, name) == ("", content, calls)


BAD_CALLS = [
    *("", "{}", "[]", "[1]", "look", '"look"', LOOK[:-1], LOOK[:-1] + "]", "{'name': 'look'}"),
    *(LOOK.replace("look", "other"), LOOK.replace("null", "NaN"), LOOK.replace("é", "\n")),
    *('{"name": ["look"]}', '{"name": "look", "age": 3}', '{"name": "look", "arguments": []}'),
    '{"name": "other", "name": "look"}',
    *(json.dumps({"name": "look", "arguments": each}) for each in ("", "[]", ARGS[:-1])),
    *('{"name": "look",}', f'[{{"name": "other"}}, {NOW}]', "other[ARGS]{}", "look[ARGS][1]"),
]


@pytest.mark.parametrize("name", JSON_FORMATS)
def test_what_only_looks_like_a_call_is_content(name):
    form = CALL_FORMATS[name]
    texts = [f" {form.opening}{each}{form.closing} " for each in BAD_CALLS]
    texts += [f"Such as {LOOK}", form.opening[:-1], " \n"]
    for text in texts + [f"{form.opening}{NOW} or so{form.closing}"] * bool(form.closing):
        assert parse(text, name) == ("", text, [])
    whole = form.opening + LOOK
    for end in range(len(whole)):
        assert read([whole[:end]], name) == ("", whole[:end], [])


@pytest.mark.parametrize(
    ("text", "is_open", "wanted"),
    [
        ("<think>\nHm, a < b.\n</think>\n\n Yes.", False, ("Hm, a < b.\n", " Yes.", [])),
        ("Hm.</think>Yes.</think>", True, ("Hm.", "Yes.</think>", [])),
        ("\n<think>Hm.</think>Yes.", True, ("Hm.", "Yes.", [])),
        (" and so</think>Yes.", True, (" and so", "Yes.", [])),
        ("<think>\n\n</think>\n\nYes.", False, ("", "Yes.", [])),
        ("<think>Cut </thi", False, ("Cut </thi", "", [])),
        (" Write <think>a</think>.", False, ("", " Write <think>a</think>.", [])),
        ("<thin", False, ("", "<thin", [])),
        (f"{hermes(NOW)}?</think>\n{hermes(LOOK)}", True, (f"{hermes(NOW)}?", "", BOTH[:1])),
        (f"\n{hermes(LOOK)}", False, ("", "", BOTH[:1])),
    ],
)
def test_reasoning_is_split_off(text, is_open, wanted):
    assert parse(text, "hermes", "qwen3", is_open) == wanted


def test_mistral_reasons_and_calls():
    text = "[THINK]Hm.[/THINK][TOOL_CALLS]time.now[ARGS]{}"
    assert parse(text, "mistral", "mistral") == ("Hm.", "", BOTH[1:])


def test_text_is_held_only_while_it_may_be_a_call():
    parser = OutputParser(
        OutputFormats(CALL_FORMATS["hermes"], REASONING_FORMATS["qwen3"]), SCHEMAS
    )
    head = '<tool_call>{"name": "look", "arguments": {"a'
    steps = [
        ("<think>a", [Reasoning("a")]),
        ("b</", [Reasoning("b")]),
        ("think>c <to", [Text("c ")]),
        ("p> <tool_call>{", [Text("<top> ")]),
        ("oops!", [Text("<tool_call>{oops!")]),
        (head, [CallStart("look"), Arguments('{"a')]),
        ('": {}}}', [Arguments('": {}')]),
        ("</tool_call>", [Arguments("}"), CallEnd()]),
        (head + '": 1}}', [CallStart("look"), Arguments('{"a": 1')]),
        ("?", [CallEnd(is_complete=False), Text(head + '": 1}}?')]),
    ]
    assert [(piece, parser.push(piece, False)) for piece, _ in steps] == steps


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@seeded
@given(st.dictionaries(st.text(), values, max_size=3), st.booleans(), st.sampled_from([None, 2]))
def test_any_arguments_come_through(arguments, is_ascii, indent):
    text = json.dumps(
        {"name": "look", "arguments": arguments}, ensure_ascii=is_ascii, indent=indent
    )
    _, content, [(_, written)] = read([*hermes(text)], "hermes")
    assert (content, json.loads(written)) == ("", arguments)


def test_extreme_json_does_not_raise():
    deep = hermes('{"name": "look", "arguments": {"a": ' + "[" * 10**5 + "]" * 10**5 + "}}")
    assert read([deep], "hermes") == ("", deep, [])
    long = '{"a": ' + "9" * 5000 + "}"
    assert read([f"[TOOL_CALLS]look{long}"], "mistral") == ("", "", [("look", long)])
