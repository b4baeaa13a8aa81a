"""Which texts a form lets through, on each kind of tokenizer."""

import itertools
import json
import random
from contextvars import copy_context
from threading import get_ident
from types import SimpleNamespace

import pytest

from multigraft import SamplingParams
from multigraft.backends.interface import Sampling
from multigraft.core.group import SequenceGroup
from multigraft.core.lookahead import Lookahead
from multigraft.core.request import Request, SamplingRules
from multigraft.core.sequence import Sequence
from multigraft.engine.sampling_rules import compile_rules
from multigraft.errors import GenerationError, InvalidRequestError
from multigraft.text.grammar import grammar, library
from multigraft.text.grammar.compiler import GrammarCompiler
from multigraft.text.grammar.matcher import GrammarConstraint
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils.deferred import run
from multigraft.utils.tenant_threads import current_tenant
from tests.text.tokenizer_files.test_qwen1 import load as load_qwen1

PAIR = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
BELL = PAIR | {"properties": {"a": {"const": "\a"}}}
THINKS = {"choice": ["yes"], "reasoning_end": "</think>"}


@pytest.fixture(scope="module")
def compile_form():
    compiler = GrammarCompiler()

    def compile_form(tokenizer, form, ends=frozenset([2])):
        params = SamplingParams(structured_outputs=form)
        vocabulary = Vocabulary(tokenizer, tokenizer.size + 5, ends)  # padded, as heads often are
        rules = compile_rules(params, vocabulary, 0)
        return GrammarConstraint(run(compiler.compile(params.constraint, vocabulary)), rules)

    yield compile_form
    compiler.close()


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (
            {"json": PAIR},
            ['{"a":"é"}', '{\n  "a": "",\n  "b": 1\n}'],
            ['{"a":  ""}', '{"a":""}\n', '{"a":"","a":1}', r'{"a":"","\u0061":1}', "{}"],
        ),
        (
            {"json": PAIR | {"description": "\x01"}},
            ['{"a":""}'],
            [r'{"a":"","\u0061":1}'],
        ),
        (
            {"json": {"properties": {"a": {"enum": [r"\u0020"]}}}},
            [r'{"a":"\\u0020"}'],
            [r'{"\u0061":1}'],
        ),
        (
            {"json": BELL, "disable_additional_properties": True},
            [r'{"a":"\u0007"}'],
            [r'{"a":"\u0007","\u0061":1}'],
        ),
        ({"json": '\ufeff{\r\n"const": 1}'}, ["1"], ["2"]),
        ({"grammar": '\ufeffroot ::= "a" b\r\nb ::= "b" # c\r\n'}, ["ab"], ["a"]),
        ({"json": PAIR, "disable_any_whitespace": True}, ['{"a":" "}'], ['{"a": ""}']),
        ({"json": PAIR, "whitespace_pattern": " *"}, ['{"a":   ""}'], ['{"a":\n""}']),
        (
            {"json": PAIR, "disable_additional_properties": True},
            [r'{"a":"\u00e9\ud83d\ude00"}'],
            ['{"a":"","b":1}', r'{"a":"\ud83d"}'],
        ),
        (
            {"json": {"const": {"properties": 1}}, "disable_additional_properties": True},
            ['{"properties":1}'],
            ['{"properties":1,"additionalProperties":false}'],
        ),
        (THINKS, ["</think>yes", "a\n<b></think>\n\nyes"], ["yes", "</think>no</think>yes", "a"]),
        (THINKS | {"reasoning_start": "<think>"}, ["yes", "<think>a</think>yes"], ["a</think>yes"]),
        (THINKS | {"reasoning_end": "<|im_start|>"}, ["a<|im_start|>\nyes"], ["yes", "ayes"]),
    ],
)
def test_texts(compile_form, smollm, form, good, bad):
    compiled = compile_form(smollm, form)

    def passes(text):
        matcher = compiled.matcher()
        for token in [*smollm.encode(text, False), 2]:
            if not matcher.token_filter(())[1][token // 8] >> token % 8 & 1:
                return False
            is_over = matcher.advance(token)
        return is_over

    assert [text for text in good + bad if passes(text)] == good


@pytest.mark.parametrize("kind", ["fallback", "metaspace", "qwen1"])
def test_every_path_spells_the_text(compile_form, request, tmp_path, kind):
    tokenizer = load_qwen1(tmp_path) if kind == "qwen1" else request.getfixturevalue(kind)
    text, end = "a b é", min(tokenizer.token_bytes.special_ids)
    form, spellings = compile_form(tokenizer, {"choice": [text]}, frozenset([end])), []

    def follow(path):
        matcher = form.matcher()
        for token in path:
            matcher.token_filter(())
            if matcher.advance(token):
                spellings.append(tokenizer.decode(path[:-1]))
                return
        bits = int.from_bytes(matcher.token_filter(())[1], "little")
        for token in range(bits.bit_length()):
            if bits >> token & 1:
                follow([*path, token])

    follow([])
    assert set(spellings) == {text}


def test_a_model_with_no_end_token_needs_one(compile_form, metaspace):
    with pytest.raises(InvalidRequestError, match="stop_token_ids"):
        compile_form(metaspace, {"regex": "a"}, frozenset())


@pytest.mark.parametrize("schema", [BELL, {"properties": {"\x7f": {}}}, {"required": ["\0"]}])
def test_a_control_character_needs_closed_objects(compile_form, smollm, schema):
    with pytest.raises(InvalidRequestError, match="control character"):
        compile_form(smollm, {"json": schema})


def costly(num_words, num_chars):
    """The lexer works hard on these strings, which lie beyond the checker's random texts."""
    pattern = rf"^(?:\S+\s+){{0,{num_words}}}\S+$"
    schema = json.dumps({"type": "string", "pattern": pattern, "maxLength": num_chars})
    return {"grammar": f'start: /[^~]*/ ("~" %json {schema})?'}


def test_a_text_that_exhausts_the_lexer_fails_no_later_request(compile_form, smollm):
    matcher = compile_form(smollm, costly(199, 2000)).matcher()
    with pytest.raises(GenerationError, match="lexer error"):
        for token in smollm.encode('~"This is a summary"', False):
            matcher.token_filter(())
            matcher.advance(token)
    assert compile_form(smollm, costly(199, 2000)).accepts("a")


def test_a_text_that_exhausts_the_lexer_fails_no_sample_that_shares_it(compile_form, smollm):
    form, tokens = compile_form(smollm, costly(197, 2000)), smollm.encode("a b c", False)
    mask = sample_of(form, tokens).sample_spec().allowed
    others, culprit = [sample_of(form, tokens[:-1]) for _ in range(3)], sample_of(form)
    others[0].sample_spec()  # Its mask comes from the old lexer, and its token meets the error.
    with pytest.raises(GenerationError, match="lexer error"):
        for token in smollm.encode('~"This is a summary"', False):
            culprit.sample_spec()
            culprit.append(token)
    for index, sequence in enumerate(others):
        if index:
            sequence.sample_spec()
        assert sequence.append(tokens[-1]) is None and sequence.sample_spec().allowed == mask
    with pytest.raises(GenerationError, match="lexer error"):  # as in a step that is retried
        culprit.sample_spec()


def test_a_lexer_that_is_slow_to_build_is_not_built_in_a_step(compile_form, smollm, monkeypatch):
    threads, real = [], library.make_matcher
    monkeypatch.setattr(grammar, "_QUICK_BUILD_SECONDS", 0)
    monkeypatch.setattr(
        library, "make_matcher", lambda *each: threads.append(get_ident()) or real(*each)
    )
    form = compile_form(smollm, costly(196, 2000))
    compile_form(smollm, {"regex": "behind the spare"})
    other = sample_of(form, smollm.encode("a", False))
    with pytest.raises(GenerationError, match="lexer error"):
        sample_of(form, smollm.encode('~"This is a summary"', False))
    assert other.sample_spec().allowed and not form.grammar.is_spoiled
    assert threads and get_ident() not in threads


def test_a_slow_text_fails_no_other_text_of_its_grammar(compile_form, smollm, monkeypatch):
    ambiguous, [a] = {"grammar": 'start: e\ne: e e | "a"'}, smollm.encode("a", False)
    other = sample_of(form := compile_form(smollm, ambiguous), [a])
    with monkeypatch.context() as patch, pytest.raises(GenerationError, match="20 ms a token"):
        clock = SimpleNamespace(thread_time=itertools.count(step=0.05).__next__)
        patch.setattr("multigraft.text.grammar.matcher.time", clock)
        sample_of(form, [a] * 20)
    assert other.sample_spec().allowed and other.append(a) is None
    assert compile_form(smollm, ambiguous).grammar is form.grammar
    assert sample_of(form, [a] * 20).num_outputs == 20


def test_tenants_share_no_lexer(compile_form, smollm):
    def grammar_of(tenant):
        current_tenant.set(tenant)
        return compile_form(smollm, {"regex": "a+"}).grammar

    first, second, again = (copy_context().run(grammar_of, name) for name in "aba")
    assert first is again is not second


def test_a_costly_text_before_a_stop_string_is_known_to_be_complete(compile_form, smollm):
    assert compile_form(smollm, costly(49, 500)).accepts('~"This is a summary"')


def completions(form, pieces):
    text = form.text_matcher()
    return [text.push(piece) or text.is_complete() for piece in pieces]


def test_the_text_before_a_stop_string_is_checked_without_masks(compile_form, smollm, monkeypatch):
    form, pieces, masks = compile_form(smollm, costly(48, 500)), ["", '~"Th', "is is", '"', ""], []
    sample_of(form, smollm.encode("".join(pieces), False))
    monkeypatch.setattr(library.LLMatcher, "compute_bitmask", lambda _: masks.append(1))
    assert completions(form, pieces) == [True, False, False, True, True] and not masks


def test_a_text_is_known_to_be_complete_on_a_lexer_that_has_not_seen_it(compile_form, smollm):
    pieces = ['~"This is a summary', '"', "x"]
    assert completions(compile_form(smollm, costly(47, 500)), pieces) == [False, True, False]


def sample_of(constraint, tokens=()):
    rules = SamplingRules(sampling=Sampling(), vocab_size=constraint.size, constraint=constraint)
    group = SequenceGroup(Request(prompt=[1], rules=rules, max_tokens=100), None, 0, 0)
    sequence = Sequence(group, 0, 16, True)
    for token in tokens:
        sequence.sample_spec()
        sequence.append(token)
    return sequence


@pytest.mark.parametrize("seed", range(3))
def test_drafts_have_the_masks_of_plain_steps_and_change_no_later_one(compile_form, smollm, seed):
    form, rng = compile_form(smollm, {"json": PAIR}), random.Random(seed)
    tokens = [*smollm.encode('{"a": "one \\n two", "b": [1, {"c": null}]}', False), 2]
    masks = [sample_of(form, tokens[:end]).sample_spec().allowed for end in range(len(tokens))]
    sequence = sample_of(form)
    for start, token in enumerate(tokens):
        ahead, count = Lookahead(sequence), rng.randrange(6)
        taken = [*map(ahead.take, tokens[start : start + count])]
        assert taken == [each != 2 for each in tokens[start : start + count]]
        assert [spec.allowed for spec in ahead.specs] == masks[start:][: count + 1]
        for other in rng.choices(tokens, k=8):
            ahead.take(other)
        assert sequence.append(token) == ("stop" if token == 2 else None)


def test_a_draft_runs_from_a_forced_key_through_a_value_to_the_next_key(compile_form, smollm):
    names = ["first_name", "age"]
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    ahead = Lookahead(sample_of(compile_form(smollm, {"json": schema | {"required": names}})))
    for looked_up in ("", ' "Ada", "'):
        assert all(map(ahead.take, smollm.encode(looked_up, False)))
        while (token := ahead.forced_token()) is not None:
            assert ahead.take(token)
    assert ahead.tokens == smollm.encode('{"first_name": "Ada", "age":', False)
    assert not ahead.take(smollm.encode("1", False)[0])


def test_a_draft_that_exhausts_the_lexer_fails_no_sample(compile_form, smollm):
    form, (first, second) = compile_form(smollm, costly(198, 2000)), smollm.encode("a b", False)
    samples = [sample_of(form, [first]) for _ in range(2)]
    mask = samples[0].sample_spec().allowed
    assert not all(map(Lookahead(samples[0]).take, smollm.encode('~"This is a summary"', False)))
    assert not form.grammar.takes_drafts and form.accepts("a")
    for sequence in samples:
        assert sequence.sample_spec().allowed == mask and sequence.append(second) is None


def test_slow_masks_of_rejected_drafts_stop_the_drafts_alone(compile_form, smollm, monkeypatch):
    form = compile_form(smollm, {"regex": "[a-z]*"})
    sequence, [letter], [other] = sample_of(form), *(smollm.encode(each, False) for each in "ab")
    ahead = Lookahead(sequence)
    with monkeypatch.context() as patch:
        clock = SimpleNamespace(thread_time=itertools.count().__next__)
        patch.setattr("multigraft.text.grammar.matcher.time", clock)
        assert [ahead.take(letter), ahead.take(letter)] == [True, False]
    assert sequence.append(other) is None and not Lookahead(sequence).take(letter)
