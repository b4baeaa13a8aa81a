import json
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from multigraft import SamplingParams, evaluate
from multigraft.errors import InvalidRequestError
from multigraft.evaluation.answers import AnswerReader
from multigraft.evaluation.examples import read_examples
from multigraft.evaluation.labels import expected_labels, label_metrics
from multigraft.evaluation.metrics import load_metrics
from multigraft.model.pooling.labels import classifier as classifier_pooler
from tests.pooling.making import classifier

QUESTIONS = "Why?", "Name a colour.", "What is 2 + 2?"


def test_answers_are_greedy_and_a_metric_fails_alone(tiny, tiny_model, make_adapter):
    adapter = make_adapter(tiny_model)
    chats = [[{"role": "user", "content": each}] for each in QUESTIONS]
    params = SamplingParams(temperature=0, max_tokens=4)
    outputs = tiny.chat(chats, params, lora_request=adapter, use_tqdm=False)
    texts = [each.outputs[0].text.strip() for each in outputs]
    references = [f"<think>Hm.</think>\n{texts[0]} ", "no", texts[2]]
    rows = [
        {"prompt": question, "completion": reference, "id": number}
        for number, (question, reference) in enumerate(zip(QUESTIONS, references, strict=True))
    ]
    metrics = {
        "inverse": lambda answer, reference, row: 1 / (row["id"] - 1),
        "nothing": lambda answer, reference: None,
        "loss": lambda answer, reference: np.bool_(reference == "no"),
    }
    done = evaluate(rows, adapter, llm=tiny, metrics=metrics, max_tokens=4, use_tqdm=False)
    base, tuned = pickle.loads(pickle.dumps(done.results))
    assert done.results[1].answers[:] == tuned.answers == texts != base.answers
    assert tuned.metrics["exact_match"].values.tolist() == [1, 0, 1]
    assert [*tuned.figures] == ["loss", "exact_match", "valid_json", "loss_2"]
    assert (tuned.figures["loss_2"], tuned.num_cut_off) == (1 / 3, 3)
    assert tuned.metric_errors["inverse"].startswith("data[1]: ZeroDivisionError")
    assert "returned None" in tuned.metric_errors["nothing"]


def test_json_is_strict():
    is_json = load_metrics(())["valid_json"]
    assert all(is_json(each, "", {}) for each in ('{"a": [1.5]}', "9" * 5000))
    bad = "", "[NaN]", "-Infinity", "{'a': 1}", "{} {}", "```json\n{}\n```", "[" * 10**5
    assert not any(is_json(each, "", {}) for each in bad)


def test_metrics_are_imported_and_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_metrics.py").write_text("size = lambda a, b: len(a)\none = lambda a: 1\n")
    (tmp_path / "broken_metrics.py").write_text("raise SystemExit(3)")
    path = sys.path[:]
    loaded = load_metrics(["own_metrics:size", "own_metrics.py:size"])
    assert loaded["size"]("abc", "", {}) == loaded["size_2"]("abc", "", {}) == 3
    for given, message in (
        ("own_metrics", "module:function"),
        ("own_metrics:gone", "has no gone"),
        ("own_metrics:one", r"expected \(answer, reference\)"),
        ("broken_metrics:f", "SystemExit: 3"),
        (3, "expected a function"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            load_metrics([given])
    assert sys.path == path
    del sys.modules["own_metrics"]


def test_reasoning_is_left_out_and_calls_compare_as_json(tiny):
    tokenizer = tiny.engine.tokenizer.with_template("{{ '<tool_call> arguments </think>' }}")
    call = {"function": {"name": "add", "arguments": '{"b": 2, "a": 1}'}}
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    reader = AnswerReader(tokenizer, *read_examples([{"messages": messages, "tools": tools}]))
    text = 'Hm.</think>\n<tool_call>\n{"name": "add", "arguments": {"a":1,"b":2}}\n</tool_call>'
    opened = tokenizer.encode("assistant\n<think>\n")
    assert reader.answer(text, opened) == reader.reference()
    assert json.loads(reader.reference()) == {"name": "add", "arguments": {"a": 1, "b": 2}}
    assert reader.answer("It is cut off while it thinks", opened) == ""


def test_a_classifier_gets_accuracy_and_f1(tiny, tiny_model, tmp_path):
    classifier(tiny_model, tmp_path)
    outputs = tiny.classify(QUESTIONS, lora_request=tmp_path, use_tqdm=False)
    ids = [int(np.argmax(each.outputs.probs)) for each in outputs]
    labels = [ids[0], (ids[1] + 1) % 3, ids[2]]
    rows = [{"text": text, "label": label} for text, label in zip(QUESTIONS, labels, strict=True)]
    done = evaluate(rows, tmp_path, llm=tiny, use_tqdm=False)
    [result] = done.results
    assert result.metrics["accuracy"].values.tolist() == [1, 0, 1]
    assert result.metrics["f1"].predicted.argmax(axis=1).tolist() == ids
    assert done.notes == ["The base is left out: it has no classification head."]
    with pytest.raises(InvalidRequestError, match="leave out system"):
        evaluate(rows, tmp_path, llm=tiny, system="Be brief.")
    with pytest.raises(InvalidRequestError, match=r"data\[3\]: the label is '3'; expected an id"):
        evaluate([*rows, {"text": "a", "label": 3}], tmp_path, llm=tiny)
    with pytest.raises(InvalidRequestError, match=r"data\[3\]: .*context length"):
        evaluate([*rows, {"text": "a " * 300, "label": 0}], tmp_path, llm=tiny)


def test_one_error_names_every_example_that_is_too_long(tiny):
    rows = [{"prompt": "a " * length, "completion": "b"} for length in (3, 300, 3, 400, 500)]
    expected = r"data\[1\]: it has .* holds 256 .* Also refused: data\[3\], data\[4\]$"
    with pytest.raises(InvalidRequestError, match=expected):
        evaluate(rows, llm=tiny)


def test_a_multi_label_head_predicts_what_peft_does(tiny, tiny_model, tmp_path):
    names = np.array(["bug", "billing", "urgent", "spam"])
    made = classifier(
        tiny_model, tmp_path, names.tolist(), problem_type="multi_label_classification"
    )
    wanted = np.array([made(tiny.engine.tokenizer.encode(each)) > 0 for each in QUESTIONS])
    assert wanted.sum(axis=1).max() > 1 and not wanted.all()
    labels = [names[row].tolist() for row in (wanted[0], ~wanted[1], wanted[2])]
    rows = [{"text": text, "labels": own} for text, own in zip(QUESTIONS, labels, strict=True)]
    [result] = evaluate(rows, tmp_path, llm=tiny, use_tqdm=False).results
    assert result.metrics["accuracy"].values.tolist() == [1, 0, 1]
    assert result.answers == [", ".join(names[row]) for row in wanted]


def flags(names, cells, problem=None):
    config = {"id2label": {str(i): each for i, each in enumerate(names)}, "problem_type": problem}
    examples = [SimpleNamespace(reference=cell, place="here") for cell in cells]
    return expected_labels(examples, classifier_pooler(config, len(names)))


@pytest.mark.parametrize(
    ("names", "cells", "wanted"),
    [
        (("bug", "a, b", "Sales"), ("a, b", "sales", "0", "2.0"), [1, 2, 0, 2]),
        (("1", "2", "3"), ("1", "3"), [0, 2]),
        (("1", "2", "3"), ("0", "1", "2"), [0, 1, 2]),
    ],
)
def test_labels_are_names_or_ids(names, cells, wanted):
    assert flags(names, cells).argmax(axis=1).tolist() == wanted


@pytest.mark.parametrize(
    "cells",
    [
        ('["a", "c"]', "[]", '["b"]'),
        ("a; C", "[]", "b"),
        ("[0, 2]", "[]", "[1]"),
        ("[1, 0, 1]", "[0, 0, 0]", "[0.0, 1.0, 0.0]"),
    ],
)
def test_several_labels(cells):
    expected = flags("abc", cells, "multi_label_classification")
    assert expected.tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    metrics = label_metrics(expected, np.array([[1, 0, 0], [0, 0, 0], [1, 1, 0]], bool))
    assert metrics["accuracy"].value == pytest.approx(1 / 3)
    assert metrics["f1"].value == pytest.approx((2 / 3 + 1 + 0) / 3)
