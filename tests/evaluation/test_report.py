"""The table and the page, as text."""

import re

import numpy as np
import pytest

from multigraft.evaluation.examples import read_examples
from multigraft.evaluation.ranking import rank
from multigraft.evaluation.report import chart
from multigraft.evaluation.report.contrasts import contrasts
from multigraft.evaluation.results import Result
from tests.evaluation.made_up import HOSTILE, evaluation_of, hostile, scored, training


@pytest.fixture
def page_of(tmp_path):
    def page_of(evaluation):
        evaluation.write_report(tmp_path / "report.html")
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return page_of


def test_the_table():
    results = [scored(None, [3] * 8), scored("模型", [1] * 8, step=0), Result("x", error="broken")]
    assert evaluation_of(results).table().splitlines() == [
        "#  adapter  step    loss  vs best        95% interval  verdict",
        "1  模型        0  1.0000                               best",
        "2  (base)         3.0000  +2.0000  +2.0000 to +2.0000  worse",
        "   x                                                   failed",
        "",
        "模型 has the lowest loss on 8 examples, and the other is worse. 1 could not be ranked.",
    ]


def test_text_stays_text(page_of):
    evaluation = hostile(f"{HOSTILE}\x1b[2J\x9b\u202e\udc80\0")
    page = page_of(evaluation)
    assert "<img" not in page and "<script" not in page
    for text in page, evaluation.table():
        assert r"\x1b[2J\x9b\u202e\udc80\x00" in text
        assert not re.search("[\0\x1b\x9b\u202e]", text)


def test_tool_calls_and_images_are_named(page_of):
    evaluation = training(1, 2, size=1)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    call = {"type": "function", "function": {"name": "zoom", "arguments": {}}}
    chat = [
        {"role": "user", "content": [image, {"type": "text", "text": "Who?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    evaluation.examples = read_examples([{"messages": chat}])
    page = page_of(evaluation)
    assert "[image_url]\nWho?" in page and "zoom" in page and "AAAA" not in page


def test_the_size_is_bounded(page_of):
    assert len(page_of(hostile("<" * 50_000))) < 1e6
    page = page_of(training(2, 300, size=3))
    assert "leaves out 401 adapters" in page and len(page) < 250_000


def test_a_line_for_each_run_and_a_level_for_the_base():
    drawn = chart.by_step(rank(training(2, 5).results), "loss")
    assert [*drawn.lines] == ["run-0", "run-1"]
    points = drawn.lines["run-0"]
    assert [point.x for point in points] == [3, 26.5, 50, 73.5, 97]
    assert (drawn.base.y, points[2].y) == (8, 92)
    assert (drawn.steps.ticks(1), drawn.values.ticks()) == ([100, 200, 300, 400, 500], [0.5, 1, 2])


def test_the_examples_are_those_on_which_the_adapters_differ():
    losses = np.ones((7, 4))
    losses[0] = [99, 9, 9, 9]
    losses[1, 2], losses[5, 1], losses[6, 1], losses[6, 2] = 0, 5, 0.5, 8
    evaluation = evaluation_of([*map(scored, [None, *"abcdef"], losses)])
    first, second = contrasts(evaluation, rank(evaluation.results))
    assert (first.example.prompt, second.example.prompt) == ("Question 2?", "Question 1?")
    shown = [(column.row.result.adapter, column.standing) for column in second.columns]
    assert shown == [("a", ""), ("e", "worst"), ("f", "best"), (None, "")]


@pytest.mark.parametrize(
    ("results", "words"),
    [
        ([Result("a", error="broken")], "Nothing could be scored."),
        ([scored(None, [1])], "The base model is the only one"),
        ([scored("a", [0], step=0), scored("b", [0], step=0)], "a shares the lowest loss"),
    ],
)
def test_pages_with_little_to_show(page_of, results, words):
    assert words in page_of(evaluation_of(results))
