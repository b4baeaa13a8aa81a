"""What the columns show: answers, follow-ups, strengths and labels, and where they stand."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.conftest import SMOLLM
from tests.server.page.using import MARKUP, answers, ask, chat, follow_up, pick, picks
from tests.server.running import serving

EXAMPLES = Path(__file__).parents[3] / "examples" / "adapters"


@pytest.fixture(scope="module")
def real():
    with serving(SMOLLM, "--adapter-dir", EXAMPLES) as running:
        yield running


def test_answers_stand_side_by_side_and_stack_on_a_phone(real, visit):
    page, question = visit(real), "Who wrote The Hobbit?"
    ask(page, question, 8)
    expected = [chat(real, model, [question], 8) for model in (SMOLLM, "json", "pirate", "sql")]
    assert len({answer for (answer,) in expected}) == 4
    assert answers(page, 4) == expected
    expect(page.locator("article h2")).to_have_text(["Base model", "json", "pirate", "sql"])

    columns = page.get_by_role("article").all()
    assert len({column.bounding_box()["y"] for column in columns}) == 1
    page.set_viewport_size({"width": 320, "height": 640})
    assert len({column.bounding_box()["x"] for column in columns}) == 1
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_markup_in_an_answer_or_a_question_stays_text(real, visit):
    page = visit(real, picks(SMOLLM))
    page.get_by_label("Chat template").uncheck()
    ask(page, f"{MARKUP}\n" * 4, 14)
    assert MARKUP in answers(page, 1)[0][0]
    follow_up(page, MARKUP)
    answers(page, 1)
    expect(page.locator(".question").last).to_have_text(MARKUP)
    expect(page.locator("main img[src]")).to_have_count(0)


def test_each_column_continues_its_own_chat_and_a_late_one_catches_up(tiny, visit):
    page, questions = visit(tiny, picks("base", "b")), ["One", "Two", "Three"]
    page.get_by_text("System prompt").click()
    page.get_by_role("textbox", name="System prompt").fill("Be brief.")
    ask(page, questions[0], 4)
    answers(page, 2)
    follow_up(page, questions[1])
    answers(page, 2)
    pick(page, "c")
    follow_up(page, questions[2])
    expected = [chat(tiny, model, questions, 4, "Be brief.") for model in ("base", "b", "c")]
    assert answers(page, 3) == expected
    assert expected[0] != chat(tiny, "base", questions, 4)
    expect(page.get_by_label("Follow-up")).to_have_value("")

    ask(page, questions[0], 4)
    assert answers(page, 3) == [each[:1] for each in expected]


def test_a_new_strength_answers_the_chat_again(tiny, visit):
    page, questions = visit(tiny, picks("base", "b")), ["One", "Two"]
    ask(page, questions[0], 6)
    answers(page, 2)
    follow_up(page, questions[1])
    of_base, whole = answers(page, 2)
    expect(page.get_by_label("Strength of Base model")).to_be_hidden()

    strength = page.get_by_label("Strength of b", exact=True)
    strength.fill("0.5")
    strength.press("Enter")
    half = chat(tiny, "base", questions, 6, lora_weights={"b": 0.5})
    assert answers(page, 2) == [of_base, half]
    assert half not in (of_base, whole)
    strength.fill("")
    strength.press("Tab")
    expect(strength).to_have_value("0.5")


def test_a_classifier_shows_its_labels_as_bars_for_each_turn(tiny, visit):
    page = visit(tiny, picks("a-router", "b"))
    ask(page, "I was charged twice.", 2)
    answers(page, 2)
    follow_up(page, "Where is it?")
    answers(page, 2)
    body = {"model": "a-router", "input": ["I was charged twice.", "Where is it?"]}
    results = tiny.http.post("/classify", json=body).json()["data"]
    for bars, result in zip(page.get_by_role("list", name="Labels").all(), results, strict=True):
        ranked = sorted(zip(result["probs"], ["billing", MARKUP, "sales"], strict=True))[::-1]
        expect(bars.get_by_role("listitem")).to_have_text([f"{b}{a:.3f}" for a, b in ranked])
        values = bars.locator("meter").evaluate_all("all => all.map((each) => each.value)")
        assert values == pytest.approx([score for score, _ in ranked])


@pytest.mark.parametrize("models", [("base", "b"), ("base", *"bcdefg", "a-router")])
def test_every_status_stays_in_view_under_long_answers(tiny, visit, models):
    page = visit(tiny, picks(*models))
    ask(page, "Once upon", 600)
    answers(page, len(models))
    for state in (*page.locator(".state").all(), page.get_by_role("button", name="Send")):
        expect(state).to_be_in_viewport(ratio=1)
    hidden_below = "(view) => [view.scrollTop, view.scrollHeight - view.clientHeight]"
    top, most = page.locator(".turns").first.evaluate(hidden_below)
    assert top > most - 30 > 0

    page.get_by_role("button", name="at Max tokens").first.click()
    expect(page.get_by_label("Max tokens")).to_be_focused()


@pytest.mark.parametrize("num_columns", [1, 4])
def test_answers_are_in_view_on_a_phone(tiny, visit, num_columns):
    page = visit(tiny, picks(*"bcde"[:num_columns]))
    page.set_viewport_size({"width": 375, "height": 667})
    expect(page.get_by_label("Search models")).to_be_hidden()
    page.get_by_text(f"{num_columns} picked").click()
    expect(page.get_by_label("Search models")).to_be_visible()
    ask(page, "Once upon", 300)
    answers(page, num_columns)
    first = page.get_by_role("article").first
    expect(first).to_be_in_viewport(ratio=0.99)
    box = first.bounding_box()
    assert box["y"] + box["height"] < page.get_by_label("Follow-up").bounding_box()["y"]
