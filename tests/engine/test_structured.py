"""Structured outputs, from a random model that knows nothing of the form."""

import json
import re
import threading

import jsonschema
import pydantic
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from multigraft import SamplingParams, StructuredOutputsParams
from multigraft.errors import GenerationError, InvalidRequestError
from multigraft.text.grammar import checker, compiler, matcher
from tests.engine.rig import NO_DRAFTS, PATIENCE_SECONDS, TINY_BLOCK_BYTES, Rig
from tests.fuzzing import fuzz
from tests.lora.speaker import END, SAY, make_speaker

EOS = 2
WORDS = {"regex": "[a-z]{3,5}( [a-z]{3,5}){12}"}


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=8)
    age: int = pydantic.Field(ge=0, le=30)


@pytest.fixture(scope="module")
def rig(tiny_model):
    with Rig(tiny_model, num_threads=1, kv_cache_memory_bytes=16 * TINY_BLOCK_BYTES) as rig:
        yield rig


def sample(rig, form, adapter=None, **options):
    params = SamplingParams(structured_outputs=form, **{"seed": 0, "max_tokens": 99} | options)
    return rig.generate("Hello", params, adapter)[0].outputs


def token(rig, text):
    [only] = rig.llm.engine.tokenizer.encode(text, False)
    return only


def objects(values):
    def build(properties, num_required, others):
        required = list(properties)[:num_required]
        return {"type": "object", "properties": properties, "required": required} | others

    names = st.dictionaries(st.text('ab é"/', max_size=3), values, max_size=3)
    others = st.sampled_from([{}, {"additionalProperties": False}])
    return st.builds(build, names, st.integers(0, 3), others)


def typed(name, **optional):
    return st.fixed_dictionaries({"type": st.just(name)}, optional=optional)


SCHEMAS = st.recursive(
    st.one_of(
        typed("string", minLength=st.integers(0, 2), maxLength=st.integers(2, 9)),
        typed("string", pattern=st.sampled_from([r"^\d{2}-[a-f]+$", r"^(é|\n|\\)$"])),
        typed("integer", minimum=st.integers(-99, 0), exclusiveMaximum=st.integers(1, 500)),
        typed("number", minimum=st.just(-1.5), maximum=st.just(2.25)),
        st.sampled_from([{"type": ["boolean", "null"]}, {"enum": ["a", "😀", 1, [None]]}]),
    ),
    lambda inner: st.one_of(
        objects(inner),
        typed("array", items=inner, minItems=st.integers(0, 2), maxItems=st.integers(2, 3)),
        st.fixed_dictionaries({"anyOf": st.lists(inner, min_size=1, max_size=2)}),
    ),
    max_leaves=4,
)


def test_what_stops_validates(rig):
    endings, closers = [], {token(rig, text): 13 for text in '"]}'} | {EOS: 13}

    @settings(fuzz(30), phases=[Phase.generate])
    @given(SCHEMAS, st.booleans(), st.sampled_from([None, None, "]"]))
    def check(schema, is_compact, stop):
        form = {"json": schema, "disable_any_whitespace": is_compact}
        for each in sample(rig, form, n=3, max_tokens=40, logit_bias=closers, stop=stop):
            endings.append(each.finish_reason)
            if each.finish_reason == "stop":
                jsonschema.validate(json.loads(each.text), schema)

    check()
    assert endings.count("stop") > len(endings) / 2


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"^\d{3}/[é😀]$"}, "[0-9]{3}/[é😀]"),
        ({"choice": ['a"b', "c|d", "", "\n😀"]}, 'a"b|c\\|d||\n😀'),
        ({"grammar": '  root ::= one{2} "!"\n\n  one ::= [x-z] # GBNF'}, "[x-z]{2}!"),
        ({"grammar": '?start: "::=" /[x-z]/ // Lark'}, "::=[x-z]"),
        ({"grammar": 'start: <|im_start|> %json {"enum": [1, 2]} "%json"'}, ".*_start..[12]%json"),
    ],
)
def test_each_kind(rig, form, pattern):
    outputs = sample(rig, form, n=8, skip_special_tokens=False, temperature=5)
    assert all(re.fullmatch(pattern, each.text) for each in outputs)
    assert {(each.finish_reason, each.token_ids[-1]) for each in outputs} == {("stop", EOS)}
    assert len({each.text for each in outputs}) > 1


def test_a_pydantic_class_and_any_object(rig):
    for each in sample(rig, Pet, n=3, max_tokens=200):
        Pet.model_validate_json(each.text)
    [each] = sample(rig, {"json_object": True}, logit_bias={token(rig, "{}"): 100})
    assert json.loads(each.text) == {}


@pytest.mark.parametrize("blank", [" ", "\n", "\t"])
def test_whitespace_does_not_run_on(rig, blank):
    schema = {"type": "array", "minItems": 1, "maxItems": 1, "items": {"type": "null"}}
    for form in ({"json": schema}, {"grammar": f"start: %json {json.dumps(schema)}"}):
        [each] = sample(rig, form, logit_bias={token(rig, blank): 100})
        assert (each.finish_reason, json.loads(each.text)) == ("stop", [None])


@pytest.fixture
def stepwise(tiny_model):
    """With drafts, a repeated request ends before the cache is full."""
    size = 16 * TINY_BLOCK_BYTES
    with Rig(tiny_model, num_threads=1, kv_cache_memory_bytes=size, **NO_DRAFTS) as rig:
        yield rig


def test_preemption_and_a_retried_step_change_nothing(stepwise):
    rig = stepwise
    prompts = [f"Prompt {index}" for index in range(6)]
    params = SamplingParams(structured_outputs=WORDS, seed=1, n=2, max_tokens=99)
    alone = [rig.generate(prompt, params)[0].outputs for prompt in prompts]
    before, spoiled = rig.llm.stats().num_preemptions, []

    def spoil(batch):
        if len(batch) > 3 and len(rig.steps) % 7 == 0:
            spoiled.append(len(batch))
            raise RuntimeError("once in a while")

    rig.on_step = spoil
    together = [output.outputs for output in rig.generate(prompts, params)]
    rig.on_step = lambda _: None
    assert together == alone
    assert spoiled and rig.llm.stats().num_preemptions > before
    assert all(re.fullmatch(WORDS["regex"], each.text) for both in alone for each in both)


def test_other_limits_hold_within_the_form(rig):
    one, two, word = (token(rig, text) for text in ("1", "2", "a"))
    digits, eager = {"regex": "[0-9]{1,6}"}, {"logit_bias": {EOS: 100, one: 50}}
    assert sample(rig, digits, **eager)[0].text == "1"
    assert sample(rig, digits, **eager, min_tokens=3)[0].text == "111"
    assert "1" not in sample(rig, digits, **eager, bad_words=["1"])[0].text
    # Where the form has no more to give, it ends whatever else was asked.
    for options in ({"min_tokens": 50}, {"ignore_eos": True}, {"allowed_token_ids": [one, word]}):
        [each] = sample(rig, digits, **eager, **options)
        assert (each.token_ids, each.finish_reason) == ([one] * 6 + [EOS], "stop")
    with pytest.raises(GenerationError, match="structured_outputs together leave no token"):
        sample(rig, {"choice": ["1"]}, allowed_token_ids=[two, EOS])


def test_only_a_complete_text_ends_with_stop(rig):
    def ending(form, **options):
        [each] = sample(rig, form, **options)
        return each.text, each.finish_reason, each.stop_reason

    form, one = {"regex": "a;b(;c;d)?e?"}, token(rig, "1")
    assert ending(form, stop=";") == ("a", "length", ";")
    assert ending({"regex": "ab|ab;c"}, stop=";", min_tokens=9) == ("ab;c", "stop", None)
    assert ending(form, stop=";c", logit_bias={token(rig, ";"): 100}) == ("a;b", "stop", ";c")
    options = {"logit_bias": {one: 100}, "include_stop_str_in_output": True}
    assert ending({"regex": "[0-9]{2}x?"}, stop_token_ids=[one], **options) == ("11", "stop", one)


def test_an_adapter_with_its_own_tokens(rig, tiny_model, tmp_path):
    speaker = make_speaker(tiny_model, tmp_path)
    rig.folders.append(speaker.path)
    say, end = speaker.token(SAY), speaker.token(END)
    options = {"logit_bias": {say: 100, end: 100}}
    [own] = sample(rig, {"choice": [SAY]}, speaker.path, **options)
    [base] = sample(rig, {"choice": [SAY]})
    assert (own.token_ids, own.text, base.text) == ([say, end], SAY, SAY)
    assert max(base.token_ids) < min(say, end)
    [named] = sample(rig, {"grammar": f"start: {SAY}"}, speaker.path, logit_bias={end: 100})
    assert named.token_ids == [say, end]


def chain(length):
    links = {f"a{i}": {"items": {"$ref": f"#/$defs/a{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {}}}


BAD_FORMS = [
    ({"json": "{"}, "json cannot be used: Expecting property name"),
    ({"json": "[]"}, "json .*must be a JSON object"),
    ({"json": {"type": "private words"}}, "json .*Invalid type: private words"),
    ({"json": {"uniqueItems": True}}, "json .*uniqueItems"),
    ({"json": {"$ref": "#"}}, "json .*no text can satisfy"),
    ({"json": {"$ref": f"file://{__file__}"}}, "json .*does not fetch"),
    ({"json": {"const": {1, 2}}}, "json cannot be written as JSON"),
    ({"json": '{"items":' * 200 + "{}" + "}" * 200}, "json .*100 levels"),
    ({"json": chain(2000)}, "json .*nested too deeply"),  # a stack overflow in llguidance
    ({"choice": ["x" * 2**20]}, "choice has .* bytes, and the limit is 1,048,576"),
    ({"choice": ["\ud800"]}, "choice .*surrogates"),
    ({"regex": "private ("}, "regex .*unclosed group"),
    ({"regex": "a?" * 30000}, "regex .*takes more than (1 s|256 MiB)"),
    ({"grammar": "root ::= gone"}, "grammar .*'gone' not found"),
    ({"grammar": "start: <gone>"}, "grammar .*unknown special token"),
]


def test_a_bad_form_fails_alone(tiny_model, capfd):
    with Rig(tiny_model, num_threads=1) as rig:
        for form, named in BAD_FORMS:
            with rig.held(), pytest.raises(InvalidRequestError, match=named) as raised:
                sample(rig, form)
            assert str(raised.value).startswith("structured_outputs.")
            assert len(str(raised.value)) < 400
        assert sample(rig, {"choice": ["yes"]})[0].text == "yes"
    assert "private" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("form", "named"),
    [
        ({}, "no constraint"),
        ({"regex": "a", "json_object": True}, "regex and json_object"),
        ({"type": "object"}, "schema goes under json"),
        ({"choice": []}, r"structured_outputs\.choice"),
        ({"regex": 5}, r"structured_outputs\.regex"),
        ({"structural_tag": "{}"}, "structural_tag"),
        ("a", "structured_outputs is 'a'"),
    ],
)
def test_bad_fields(form, named):
    with pytest.raises(InvalidRequestError, match=named):
        SamplingParams(structured_outputs=form)


def test_a_failure_on_the_way_ends_only_its_request(rig, capfd):
    # The checker's random texts do not come upon this dead end.
    dead_end = {"grammar": 'start: /[^~]*/ "~" never\nnever: never "private"'}
    hurry = {token(rig, "~"): 100}
    params = [
        SamplingParams(structured_outputs=form, seed=0, max_tokens=99, logit_bias=hurry)
        for form in (dead_end, WORDS)
    ]
    bad, good = rig.generate(["Hello"] * 2, params, on_error="return")
    assert isinstance(bad.error, GenerationError) and "part of the way" in str(bad.error)
    assert good.outputs == sample(rig, WORDS, logit_bias=hurry)
    assert "private" not in "".join(capfd.readouterr())


def test_a_request_that_passes_the_time_limit_leaves_its_grammar_usable(rig, monkeypatch):
    slow, masks, real = {"regex": "slow"}, [], matcher.GrammarConstraint.fill
    with monkeypatch.context() as patch:
        patch.setattr(matcher, "MAX_SECONDS", -1)
        patch.setattr(matcher.GrammarConstraint, "fill", lambda *at: masks.append(1) or real(*at))
        params = SamplingParams(structured_outputs=slow)
        with rig.held():
            call = rig.start(rig.generate, ["Hello"] * 3, params, on_error="return")
        errors = [output.error for output in call.result()]
    assert all(isinstance(each, GenerationError) and "20 ms" in str(each) for each in errors)
    assert len(masks) == 3
    assert sample(rig, slow)[0].text == "slow"


def test_forms_are_cached_and_a_new_one_holds_up_no_other(rig, monkeypatch):
    tried, began, go, real = (
        [],
        threading.Event(),
        threading.Event(),
        checker.GrammarChecker.translate,
    )

    def translate(self, form, vocabulary):
        tried.append(json.loads(form)["regex"])
        began.set()
        assert go.wait(PATIENCE_SECONDS)
        return real(self, form, vocabulary)

    monkeypatch.setattr(compiler, "MAX_GRAMMARS", 2)
    rig.llm.engine._input_processor._grammars._reset()
    known = sample(rig, WORDS)
    monkeypatch.setattr(checker.GrammarChecker, "translate", translate)
    caller = threading.Thread(target=sample, args=(rig, {"regex": "new"}))
    caller.start()
    assert began.wait(PATIENCE_SECONDS)
    assert sample(rig, StructuredOutputsParams(**WORDS)) == known
    go.set()
    caller.join()
    for text in ("new", "newer", "newer", "newest", "new"):
        assert sample(rig, {"regex": text})[0].text == text
    assert tried == ["new", "newer", "newest", "new"]
