"""One server with tenants, on a tiny model whose template shows all that it is given."""

import shutil

import pytest

from tests.server.openai.responses.helpers import STORE_BYTES
from tests.server.rig import rigged

TEMPLATE = """{{ reasoning_effort }}{{ tools | tojson if tools }}
{%- for m in messages %}[{{ m.role }} {{ m.tool_call_id }}|{{ m.reasoning }}|{{ m.content }}
{%- for call in m.tool_calls %}|{{ call.id }} {{ call.function | tojson }}{% endfor %}]
{%- endfor %}"""
TENANTS = """tenants:
  acme: {keys: [none, spare], adapters: [a]}
  rival: {keys: [rival]}
"""


@pytest.fixture(scope="session")
def responses_rig(tiny_model, make_adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("responses")
    model = shutil.copytree(tiny_model, folder / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tenants.yaml").write_text(TENANTS)
    flags = [
        *("--tenants", folder / "tenants.yaml", "--lora-modules", f"a={make_adapter(model)}"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--reasoning-parser", "qwen3"),
        *("--response-store-bytes", STORE_BYTES),
    ]
    with rigged(model, *flags) as rig:
        rig.http.headers["Authorization"] = "Bearer none"
        yield rig


@pytest.fixture
def rig(responses_rig):
    yield responses_rig
    assert "Traceback" not in responses_rig.server.log.read_text()


@pytest.fixture(scope="session")
def client(responses_rig):
    with responses_rig.server.client() as client:
        yield client
