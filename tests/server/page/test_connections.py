"""More columns and tabs than a browser has connections, and connections that break."""

import re

from playwright.sync_api import expect

from tests.server.page.using import answers, ask, chat, picks
from tests.server.rig import rigged

MODELS = ("base", *"bcdefg")
WAITING, QUEUED = "Waiting for the server", "Queued for a connection"


def test_tabs_share_the_connections_and_each_status_is_true(tiny_rig, tiny, visit):
    with tiny_rig.pulled("stall"):
        first = visit(tiny, picks(*MODELS))
        ask(first, "One", 4)
        expect(first.locator(".state")).to_have_text([WAITING] * 5 + [QUEUED] * 2)
        tiny_rig.until_admitted(5)
        others = [visit(tiny, picks("b", "c")) for _ in range(3)]
        for tab in others:
            ask(tab, "Two", 4)
            expect(tab.locator(".state")).to_have_text([QUEUED] * 2)
        for tab in (first, *others):
            expect(tab.locator("#running")).to_have_text(re.compile(r"\d"))
            expect(tab.locator("#offline")).to_be_hidden()

        first.get_by_role("button", name="Remove b", exact=True).click()
        expect(first.locator(".state")).to_have_text([WAITING] * 5 + [QUEUED])
        first.close(run_before_unload=True)
        expect(others[2].locator(".state")).to_have_text([WAITING, QUEUED])
    expected = [chat(tiny, model, ["Two"], 4) for model in "bc"]
    assert [answers(tab, 2) for tab in others] == [expected] * 3


def test_a_tab_that_crashed_loses_its_connections(tiny, visit):
    page = visit(tiny, picks("b"))
    expect(page.get_by_role("article")).to_have_count(1)
    page.evaluate("""async () => {
        const heard = new BroadcastChannel("connections");
        new BroadcastChannel("connections").postMessage({ tab: 2, tickets: [1, 2, 3, 4, 5] });
        await new Promise((resolve) => (heard.onmessage = resolve));
    }""")
    ask(page, "One", 4)
    assert answers(page, 1) == [chat(tiny, "b", ["One"], 4)]


def test_figures_stay_live_until_stop_ends_every_request(tiny_rig, tiny, visit):
    page = visit(tiny, picks(*MODELS))
    with tiny_rig.pulled("slow"):
        ask(page, "One", 980)
        expect(page.locator(".state")).to_have_text(["Writing"] * 5 + [QUEUED] * 2)
        expect(page.locator("#running")).to_have_text("5")
        expect(page.locator("#rate")).to_have_text(re.compile(r"^[1-9][\d,]*$"))
        expect(page.get_by_role("button", name="Send")).to_be_disabled()
        page.keyboard.press("Escape")
        expect(page.locator(".state")).to_have_text(["Stopped"] * 7)
        expect(page.locator("#running")).to_have_text("0")


def test_a_cut_connection_keeps_the_text_and_is_not_done(tiny_model, visit):
    with rigged(tiny_model) as rig, rig.pulled("slow"):
        page = visit(rig.server)
        ask(page, "One", 980)
        expect(page.locator(".text")).not_to_be_empty()
        rig.server.process.kill()
        expect(page.locator(".state")).to_have_text("Failed")
        expect(page.locator("article .error")).to_contain_text("closed before the answer ended")
        expect(page.locator(".text")).not_to_be_empty()
        expect(page.locator("#offline")).to_be_visible()


def test_retry_answers_once_the_network_is_back(tiny, visit):
    page = visit(tiny, picks("b"))
    expect(page.get_by_role("article")).to_have_count(1)
    page.context.set_offline(True)
    ask(page, "One", 4)
    expect(page.locator("article .error")).to_contain_text("No answer from the server")
    expect(page.locator("#offline")).to_be_visible()

    page.context.set_offline(False)
    page.get_by_role("button", name="Retry").click()
    assert answers(page, 1) == [chat(tiny, "b", ["One"], 4)]
    expect(page.get_by_role("alert")).to_have_count(0)
