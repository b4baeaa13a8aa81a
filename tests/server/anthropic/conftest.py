"""A server whose template has tools and reasoning, and allows a system message only at the top."""

import shutil

import anthropic
import pytest

from tests.server.rig import rigged

TEMPLATE = """{% for tool in tools or () %}{{ tool | tojson }}{% endfor -%}
{% for m in messages if m.role != hidden %}
{%- if m.role == "system" and not loop.first %}{{ raise_exception("A late system.") }}{% endif -%}
[{{ m.role }}{{ m.tool_call_id }}]
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}[assistant{{ reasoning_effort }}]
{%- if enable_thinking %}<think>{% endif %}{% endif %}"""


@pytest.fixture(scope="session")
def shared(tiny_model, make_adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("messages")
    model = shutil.copytree(tiny_model, folder / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    make_adapter(model, seed=1, path=folder / "adapters" / "a")
    flags = ["--adapter-dir", folder / "adapters", "--reasoning-parser", "qwen3"]
    with rigged(model, *flags, "--tool-call-parser", "hermes") as rig:
        yield rig
        assert "Traceback" not in rig.server.log.read_text()


@pytest.fixture(scope="session")
def client(shared):
    """It checks each response and event against Anthropic's own types."""
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=shared.server.url, **options) as client:
        yield client
