"""The report, in Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.evaluation.made_up import HOSTILE, hostile, training


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH; `make chromium` installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report without its policy, which would hide a load or a script."""
    page, events, path = browser.new_page(bypass_csp=True), [], tmp_path / "report.html"
    page.on("request", lambda request: events.append(request.url))
    for kind in "console", "dialog", "pageerror":
        page.on(kind, lambda event: events.append(event))

    def visit(evaluation):
        evaluation.write_report(path)
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert events == [path.as_uri()]


def test_text_stays_text(visit):
    page, shown = visit(hostile(HOSTILE + "\ud83d")), HOSTILE + r"\ud83d"
    assert page.locator("img, script").count() == 0
    assert {*page.locator(".text").all_text_contents()} == {shown}
    assert page.locator(".key").text_content() == shown.rpartition("/")[2] + "-0"
    assert page.title().endswith(shown)
    assert page.locator("tr.best td[data-label]").nth(2).get_attribute("data-label") == shown
    for place in "h1", "circle title", "tr.failed th", "tr.error", "h4":
        assert shown in page.locator(place).first.text_content()


@pytest.mark.parametrize("width", [360, 800, 1280])
def test_long_words_do_not_widen_the_page(visit, width):
    page = visit(training(2, 10, text="w" * 150))
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator("polyline").count() == 2
    line, frame = (page.locator(name).first.bounding_box() for name in ("polyline", "figure"))
    assert frame["width"] / 2 < line["width"] < frame["width"]
