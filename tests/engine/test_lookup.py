"""Lookup with a real tokenizer and grammar, on a machine where draft rows cost little."""

import json

import pytest

from multigraft import SamplingParams
from multigraft.core.speculation.cost import Curve, StepCost
from multigraft.core.speculation.lookup import Lookup
from multigraft.core.speculation.spelling import Speller
from multigraft.core.speculation.tokens import as_text


@pytest.fixture(autouse=True)
def cheap_rows(monkeypatch):
    monkeypatch.setattr(StepCost, "record", lambda self, *_: setattr(self, "plain_seconds", 1))
    monkeypatch.setattr(StepCost, "curve", lambda *_: Curve(1))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('{"name": "Mart', "a Kowalczyk"),
        ('{"name": "x", "item": "House', " espresso beans"),
        ('{\n  "people": [', '\n    {\n      "'),
    ],
)
def test_json_is_drafted_from_prose(llm, answer, expected):
    tokenizer = llm.engine.tokenizer
    text = "This is Marta Kowalczyk again. Please send house espresso beans by Friday.\n"
    prompt = tokenizer.encode(text, False)
    lookup = Lookup(as_text(prompt), Speller(tokenizer, text), {}, 0, 32)
    lookup.read(prompt + tokenizer.encode(answer, False))
    lookup.search("", respells=True)
    assert tokenizer.decode(lookup.draft(8, 0)[0]).startswith(expected)


def test_forced_tokens_are_drafts(llm):
    text = "The capital of France is Paris, and it is one of the largest cities in Europe."
    params = SamplingParams(temperature=0, max_tokens=40, structured_outputs={"choice": [text]})
    before = llm.stats()
    prompt = {"prompt": "Where is Paris?\n", "cache_salt": "forced"}  # apart from earlier answers
    [output] = llm.generate(prompt, params, use_tqdm=False)[0].outputs
    assert output.text == text
    assert llm.stats().num_steps - before.num_steps < len(output.token_ids) * 0.7


def test_a_steps_tokens_are_streamed_together_and_unchanged(llm, monkeypatch):
    """The first run has no drafts. The second finds the first among the earlier answers."""
    prompt = {"prompt": f"{json.dumps(['naïve', '日本語'] * 3, ensure_ascii=False)[:-1]},"}
    prompt["cache_salt"] = "streamed together"
    params = SamplingParams(temperature=0, max_tokens=20, logprobs=2, stop="語!")

    def streamed():
        before = llm.stats().num_steps
        pieces = [each.outputs[0] for each in llm.stream(prompt, params)]
        assert len(pieces) == llm.stats().num_steps - before
        fields = "text", "token_ids", "text_offsets", "logprobs"
        return len(pieces), [[x for each in pieces for x in getattr(each, f)] for f in fields]

    with monkeypatch.context() as patch:
        patch.setattr(Lookup, "draft", lambda *_: ([], []))
        num_plain, plain = streamed()
    num_pieces, drafted = streamed()
    assert drafted == plain
    assert num_pieces < num_plain / 2
