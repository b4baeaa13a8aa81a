"""The page at `/`, in Chromium, against real servers."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import SMOLLM
from tests.pooling.making import classifier
from tests.server.running import serving

EXAMPLES = Path(__file__).parents[2] / "examples" / "adapters"
KEY = "sésame"
TENANTS = f"""
tenants:
  large: {{keys: [{KEY}], adapters: ["*"]}}
  small: {{keys: [small], adapters: [Tenant-7, Tenant-8], max_concurrent_requests: 1}}
"""
MARKUP = "<img src=x onerror=alert(1)>"
ENDED = re.compile("Done|Cut off")

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server():
    copies = [f"--lora-modules=copy-{n}={EXAMPLES / 'pirate'}" for n in range(3)]
    with serving(SMOLLM, "--adapter-dir", EXAMPLES, *copies) as running:
        yield running


@pytest.fixture(scope="module")
def crowded(tiny_model, make_adapter, tmp_path_factory):
    """It has tenants, no chat template and 1,000 adapters. The one named in markup is broken."""
    folder = tmp_path_factory.mktemp("page")
    model = shutil.copytree(tiny_model, folder / "model")
    (model / "chat_template.jinja").unlink()
    make_adapter(tiny_model, path=folder / "adapters" / f"Z{MARKUP}", peft_type="IA3")
    adapter = make_adapter(tiny_model)
    for number in range(999):
        (folder / "adapters" / f"Tenant-{number}").symlink_to(adapter)
    (file := folder / "tenants.yaml").write_bytes(TENANTS.encode())
    with serving(model, "--adapter-dir", folder / "adapters", "--tenants", file) as running:
        running.http.headers.update({b"Authorization": f"Bearer {KEY}".encode()})
        yield running


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH; `make chromium` installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens the page. No visit may leave the origin, throw or go against the page's policy."""
    page, problems = browser.new_page(), []

    def visit(server):
        origin = f"{server.url}/"
        page.on("request", lambda sent: sent.url.startswith(origin) or problems.append(sent.url))
        page.goto(origin)
        return page

    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
    yield visit
    page.close()
    assert not problems


def give_key(page, key=KEY):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(f"{key}\n")


def pick(page, name):
    page.get_by_label("Search adapters").fill(name)
    page.keyboard.press("Enter")


def ask(page, prompt, max_tokens):
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Run").click()


def completion(server, prompt, max_tokens, model=None):
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]


def test_a_classifier_is_not_picked_at_first(tiny_model, make_adapter, tmp_path, visit):
    classifier(tiny_model, tmp_path / "router")
    make_adapter(tiny_model, path=tmp_path / "writer")
    with serving(tiny_model, "--adapter-dir", tmp_path) as server:
        page = visit(server)
        expect(page.locator("article h2")).to_have_text(["Base model", "writer"])
        expect(page.get_by_title("router")).to_contain_text("classify")


def test_answers_stand_side_by_side_and_stack_on_a_phone(server, visit):
    page, question = visit(server), "Who wrote The Hobbit?"
    ask(page, question, 8)
    expect(page.locator(".state")).to_have_text([ENDED] * 4)

    options = {"messages": [{"role": "user", "content": question}], "max_tokens": 8}
    create = server.client().chat.completions.create
    answers = [
        create(model=model, temperature=0, **options).choices[0].message.content
        for model in (SMOLLM, "json", "pirate", "sql")
    ]
    assert len(set(answers)) == 4
    assert page.locator(".text").all_text_contents() == answers
    expect(page.locator("article h2")).to_have_text(["Base model", "json", "pirate", "sql"])

    columns = page.get_by_role("article").all()
    assert len({column.bounding_box()["y"] for column in columns}) == 1
    page.set_viewport_size({"width": 320, "height": 640})
    assert len({column.bounding_box()["x"] for column in columns}) == 1
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_figures_stay_live_beside_more_columns_than_connections_until_stop(server, visit):
    page = visit(server)
    expect(page.get_by_role("article")).to_have_count(4)
    for number in range(3):
        pick(page, f"copy-{number}")
    page.get_by_label("Chat template").uncheck()
    ask(page, "la " * 24 + "la", 4000)
    states = page.locator(".state")
    expect(states).to_contain_text(["Writing"] * 5 + ["Queued"] * 2)
    expect(page.locator("#running")).to_have_text("5")
    expect(page.locator("#rate")).to_have_text(re.compile(r"^[1-9][\d,]*$"))

    page.get_by_role("button", name="Remove json").click()
    expect(states).to_contain_text(["Writing"] * 5 + ["Queued"])
    page.get_by_role("button", name="Stop").click()
    expect(states).to_have_text(["Stopped"] * 6)
    expect(page.locator("#running")).to_have_text("0")


def test_markup_in_an_answer_stays_text(server, visit):
    page, prompt = visit(server), f"{MARKUP}\n" * 4
    page.get_by_label("Chat template").uncheck()
    ask(page, prompt, 14)
    expect(page.locator(".state")).to_have_text([ENDED] * 4)
    assert MARKUP in page.locator(".text").first.text_content()
    expect(page.locator("main img")).to_have_count(0)


def test_a_key_is_asked_for_until_it_is_right(crowded, visit):
    page = visit(crowded)
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("alert")).to_contain_text("key")
    page.get_by_role("button", name="Refresh").click()
    give_key(page, "wrong")
    expect(page.get_by_text("refused that key")).to_be_visible()
    give_key(page)
    expect(page.get_by_role("article")).to_have_count(4)
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_a_tenant_sees_its_own_adapters_and_its_columns_wait_for_its_limit(crowded, visit):
    page, statuses = visit(crowded), []
    page.on("response", lambda response: statuses.append(response.status))
    give_key(page, "small")
    expect(page.locator("#models label")).to_have_text(["Base model", "Tenant-7", "Tenant-8"])
    expect(page.get_by_role("article")).to_have_count(3)
    ask(page, "Once upon", 200)
    expect(page.locator(".state")).to_have_text([ENDED] * 3)
    assert 429 in statuses
    expect(page.locator("#running")).to_have_text("0")


def test_the_keyboard_finds_adapters_among_a_thousand(crowded, visit):
    page = visit(crowded)
    give_key(page)
    expect(page.get_by_role("article")).to_have_count(4)
    expect(page.locator("#count")).to_have_text("First 100 of 1,001")
    expect(page.locator("#models label")).to_have_count(100)

    page.get_by_label("Search adapters").press_sequentially("tenant-99")
    expect(page.locator("#models label")).to_have_text([f"Tenant-99{n}" for n in ["", *range(9)]])
    for key in ("Enter", "ArrowDown", "ArrowDown", "Space"):
        page.keyboard.press(key)
    assert page.locator("article h2").all_text_contents()[4:] == ["Tenant-99", "Tenant-990"]
    page.get_by_role("button", name="Remove Tenant-990").press("Enter")
    expect(page.locator("#models label:has(:checked)")).to_have_text(["Tenant-99"])


def test_a_broken_adapter_named_in_markup_fails_alone_on_a_model_with_no_template(crowded, visit):
    page = visit(crowded)
    give_key(page)
    expect(page.get_by_role("article")).to_have_count(4)
    pick(page, MARKUP)
    ask(page, "Once upon", 6)
    expect(page.locator(".state")).to_have_text([ENDED] * 4 + ["Failed"])
    expect(page.get_by_label("Chat template")).to_be_disabled()

    texts = page.locator(".text").all_text_contents()
    assert texts[0] == completion(crowded, "Once upon", 6)
    assert texts[1] == completion(crowded, "Once upon", 6, "Tenant-0") != texts[0]
    broken = page.get_by_role("article").last
    expect(broken.get_by_role("heading")).to_contain_text(MARKUP)
    expect(broken.get_by_role("alert")).to_contain_text(MARKUP)
    expect(page.locator("#models label")).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)


def test_a_lost_connection_is_shown_and_the_next_run_recovers(crowded, visit):
    page = visit(crowded)
    give_key(page)
    expect(page.get_by_role("article")).to_have_count(4)
    page.context.set_offline(True)
    ask(page, "Once upon", 2)
    expect(page.locator("article .error")).to_contain_text(["No answer from the server"] * 4)
    expect(page.locator("#offline")).to_be_visible()

    page.context.set_offline(False)
    page.get_by_label("Prompt").press("Enter")
    expect(page.locator(".state")).to_have_text([ENDED] * 4)
    expect(page.locator("article .error").first).to_be_hidden()
