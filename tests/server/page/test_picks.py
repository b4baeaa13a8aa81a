"""The list of models, the address and the key."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.server.page.using import KEY, answers, ask, give_key, pick, picks

CAFE = "cafe\u0301 cre\u0300me"


@pytest.fixture
def spare(adapter_dir):
    """An adapter that a test may damage, rename or delete."""
    yield shutil.copytree(adapter_dir / "b", adapter_dir / "spare")
    for folder in adapter_dir.glob("spare*"):
        shutil.rmtree(folder)


def test_only_adapters_are_listed_and_only_writers_are_picked_at_first(tiny, visit):
    page = visit(tiny)
    expect(page.locator("article h2")).to_have_text(["Base model", "b", "c", CAFE])
    listed = ["Base model", "a-router", "b", "c", CAFE, *"defg"]
    expect(page.locator("#models bdi")).to_have_text(listed)
    expect(page.get_by_title("a-router")).to_contain_text("classify")


def test_a_damaged_adapter_fails_and_its_mark_goes_once_it_is_mended(spare, tiny, visit):
    page, weights = visit(tiny, picks("spare")), spare / "adapter_model.safetensors"
    ask(page, "One", 4)
    usual, whole = answers(page, 1), weights.read_bytes()
    weights.write_bytes(whole[:1000])
    ask(page, "One", 4)
    expect(page.locator(".state")).to_have_text("Failed")
    expect(page.locator("article .error")).to_contain_text("adapter_model.safetensors")
    expect(page.locator(".text")).to_be_empty()
    mark = page.locator("#models label", has_text="spare").locator("small")
    expect(mark).to_have_text("error")

    weights.write_bytes(whole)
    page.get_by_role("button", name="Refresh").click()
    expect(mark).to_be_empty()
    ask(page, "One", 4)
    assert answers(page, 1) == usual


def test_a_renamed_or_deleted_adapter_leaves_the_list_and_the_columns(spare, tiny, visit):
    page = visit(tiny, picks("b", "spare"))
    expect(page.get_by_role("article")).to_have_count(2)
    renamed = spare.rename(spare.with_name("spare-2"))
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.locator("article h2")).to_have_text(["b"])
    expect(page.get_by_text("Not on the server: spare")).to_be_visible()
    expect(page.locator("#models bdi", has_text="spare")).to_have_text(["spare-2"])

    pick(page, "spare-2")
    shutil.rmtree(renamed)
    ask(page, "One", 2)
    expect(page.locator("article h2")).to_have_text(["b"])
    expect(page.locator("#models label")).to_have_count(0)
    assert page.url.endswith(picks("b"))


def test_search_ignores_accents_and_knows_the_base_by_its_name(tiny, crowded, visit):
    page = visit(tiny)
    for query in ("cafe", "CAF\u00c9 cr\u00e8me", CAFE):
        page.get_by_label("Search models").fill(query)
        expect(page.locator("#models bdi")).to_have_text([CAFE])

    page = visit(crowded)
    give_key(page)
    page.get_by_label("Search models").fill(crowded.http.get("/v1/models").json()["data"][0]["id"])
    expect(page.locator("#models bdi")).to_have_text(["Base model"])


def test_the_keyboard_finds_adapters_among_a_thousand_in_numeric_order(crowded, visit):
    page = visit(crowded)
    give_key(page)
    expect(page.locator("#count")).to_have_text("First 100 of 1,001")
    in_order = ["Base model", *(f"Tenant-{n}" for n in range(99))]
    expect(page.locator("#models bdi")).to_have_text(in_order)
    page.get_by_label("Search models").press("Enter")
    expect(page.locator("article h2")).to_have_text(in_order[:4])

    page.keyboard.type("tenant-98")
    expect(page.locator("#models bdi").nth(1)).to_have_text("Tenant-980")
    for key in ("Enter", "ArrowDown", "ArrowDown", "Space"):
        page.keyboard.press(key)
    assert page.locator("article h2").all_text_contents()[4:] == ["Tenant-98", "Tenant-980"]
    page.get_by_role("button", name="Remove Tenant-980").press("Enter")
    expect(page.locator("#models label:has(:checked)")).to_have_text(["Tenant-98"])
    expect(page.get_by_role("region", name="Answers")).to_be_focused()


def test_reload_and_back_keep_the_prompt_and_the_picks(tiny, visit):
    page = visit(tiny, picks("g"))
    expect(page.get_by_role("article")).to_have_count(1)
    pick(page, "cafe")
    page.get_by_label("Strength of g").fill("-0.25")
    page.get_by_text("System prompt").click()
    page.get_by_role("textbox", name="System prompt").fill("Be brief.")
    page.get_by_label("Chat template").uncheck()
    ask(page, "One\nTwo", 3)
    answers(page, 2)

    def leave_and_return():
        page.goto(f"{tiny.url}/version")
        page.go_back()

    for move in (page.reload, leave_and_return):
        move()
        expect(page.locator("article h2")).to_have_text(["g", CAFE])
        expect(page.get_by_label("Strength of g")).to_have_value("-0.25")
        expect(page.get_by_label("Prompt", exact=True)).to_have_value("One\nTwo")
        expect(page.get_by_role("textbox", name="System prompt")).to_have_value("Be brief.")
        expect(page.get_by_label("Max tokens")).to_have_value("3")
        expect(page.get_by_label("Chat template")).not_to_be_checked()


def test_the_address_gives_the_picks_whatever_it_holds(tiny, visit):
    page = visit(tiny, "#strength=3&model=c&strength=x&model=<b>%&model=b&strength=2&model=c")
    expect(page.locator("article h2")).to_have_text(["c", "b"])
    expect(page.locator("#gone")).to_have_text("Not on the server: <b>%")
    assert page.url.endswith("/#model=c&model=b&strength=2")

    page.evaluate("location.hash = 'model=d'")
    expect(page.locator("article h2")).to_have_text(["d"])
    page.get_by_role("button", name="Remove d").click()
    page.reload()
    expect(page.locator("#base")).to_have_text("base")
    expect(page.get_by_role("article")).to_have_count(0)


def test_a_key_is_asked_for_until_it_is_right_and_is_kept_nowhere(crowded, visit):
    page = visit(crowded, picks("Tenant-5"))
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("alert")).to_contain_text("key")
    page.get_by_role("button", name="Enter the key").click()
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Enter the key").click()
    give_key(page, "wrong")
    expect(page.get_by_text("refused that key")).to_be_visible()
    give_key(page)
    ask(page, "One", 2)
    answers(page, 1)
    expect(page.get_by_role("button", name="Enter the key")).to_be_hidden()
    assert page.url == f"{crowded.url}/#model=Tenant-5"
    stored = page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")
    assert KEY[2:] not in stored


def test_a_tenant_sees_its_own_adapters_and_its_columns_wait_for_its_limit(crowded, visit):
    page, statuses = visit(crowded), []
    page.on("response", lambda response: statuses.append(response.status))
    give_key(page, "small")
    expect(page.locator("#models label")).to_have_text(["Base model", "Tenant-7", "Tenant-8"])
    ask(page, "Once upon", 200)
    answers(page, 3)
    assert 429 in statuses


def test_a_browser_checks_that_each_file_is_current(tiny):
    for path in ("/", "/page/main.js"):
        assert tiny.http.get(path).headers["cache-control"] == "no-cache"
