"""The page at `/`, in Chromium, against real servers."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.pooling.making import classifier
from tests.server.page.using import KEY, MARKUP
from tests.server.rig import rigged
from tests.server.running import serving

TENANTS = f"""
tenants:
  large: {{keys: [{KEY}], adapters: ["*"]}}
  small: {{keys: [small], adapters: [Tenant-7, Tenant-8], max_concurrent_requests: 1}}
"""


@pytest.fixture(scope="session")
def adapter_dir(tiny_model, make_adapter, tmp_path_factory):
    """Seven writers, a classifier that sorts before them, and a folder that is no adapter."""
    folder = tmp_path_factory.mktemp("page")
    for seed, name in enumerate(["b", "c", "cafe\u0301 cre\u0300me", "d", "e", "f", "g"]):
        make_adapter(tiny_model, seed=seed, path=folder / name)
    classifier(tiny_model, folder / "a-router", ["billing", MARKUP, "sales"])
    (folder / "__pycache__").mkdir()
    (folder / "__pycache__" / "train.pyc").touch()
    return folder


@pytest.fixture(scope="session")
def tiny_rig(tiny_model, adapter_dir):
    with rigged(tiny_model, "--adapter-dir", adapter_dir) as rig:
        yield rig


@pytest.fixture
def tiny(tiny_rig):
    yield tiny_rig.server
    tiny_rig.until_idle()


@pytest.fixture(scope="session")
def crowded(tiny_model, make_adapter, tmp_path_factory):
    """It has tenants, no chat template and 1,000 adapters.

    The one named in markup is broken, and Tenant-998 has a template of its own.
    """
    folder = tmp_path_factory.mktemp("crowded")
    model = shutil.copytree(tiny_model, folder / "model")
    make_adapter(tiny_model, path=folder / "adapters" / f"Z{MARKUP}", peft_type="IA3")
    chatting = make_adapter(tiny_model, path=folder / "adapters" / "Tenant-998")
    shutil.move(model / "chat_template.jinja", chatting)
    adapter = make_adapter(tiny_model)
    for number in range(998):
        (folder / "adapters" / f"Tenant-{number}").symlink_to(adapter)
    (file := folder / "tenants.yaml").write_bytes(TENANTS.encode())
    with serving(model, "--adapter-dir", folder / "adapters", "--tenants", file) as running:
        running.http.headers.update({b"Authorization": f"Bearer {KEY}".encode()})
        yield running


@pytest.fixture(scope="module")  # Playwright's event loop must not outlast these tests.
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH; `make chromium` installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tiny):  # The tabs close before `tiny` waits for their requests to end.
    """Opens a tab. No visit may leave the origin, throw or go against the page's policy."""
    context, problems = browser.new_context(viewport={"width": 1280, "height": 800}), []

    def visit(server, fragment=""):
        page, origin = context.new_page(), f"{server.url}/"
        page.on("request", lambda sent: sent.url.startswith(origin) or problems.append(sent.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        page.goto(origin + fragment)
        return page

    yield visit
    context.close()
    assert not problems
