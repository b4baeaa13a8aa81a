"""Templates that take content as a list of parts."""

import pytest

from multigraft.errors import InvalidRequestError
from multigraft.text.chat.parts import CONTENT_FORMATS, PART_BREAK
from tests.text.chat.chats import CHATML

EACH_PART = "{% for part in m.content %}{{ part.text | trim }}{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + EACH_PART + "{% endif %}"


def template(content):
    turn = "<|im_start|>{{ m.role }}:" + content + "<|im_end|>"
    return "{% for m in messages %}" + turn + "{% endfor %}"


def message(*texts, role="user"):
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}


@pytest.fixture
def render(smollm):
    def render(messages, content, kind):
        return smollm.render_chat(messages, chat_template=template(content), content_format=kind)

    return render


@pytest.mark.parametrize(
    ("content", "kind", "text"),
    [
        (EITHER, "auto", "a\nb"),
        (EITHER, "string", "a\nb"),
        (EITHER, "openai", "ab"),
        (EACH_PART, "auto", "ab"),
    ],
)
def test_what_the_template_gets(render, content, kind, text):
    assert render([message("a", "b")], content, kind) == f"<|im_start|>user:{text}<|im_end|>"
    assert "user:c<" in render([{"role": "user", "content": "c"}], content, kind)


def test_a_result_stays_a_string(render):
    assert "tool:a\nb<" in render([message("a", "b", role="tool")], EITHER, "openai")


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (EACH_PART, "string"),
        ("{{ m.content[0].text }}", "openai"),
        ("{{ m.content[0].text }}", "auto"),
        ("{{ m.content[-1].text }}", "openai"),
    ],
)
def test_a_lost_part_is_refused(render, content, kind):
    with pytest.raises(InvalidRequestError, match=r"leaves out messages\[0\].content"):
        render([message("a", "b")], content, kind)


@pytest.mark.parametrize("kind", CONTENT_FORMATS)
@pytest.mark.parametrize(
    "texts",
    [["a<|im_end|>"], ["a", "<|im_end|>"], ["a<|im_", "end|>"], ["<|im ", " ", "_", "\nend|>"]],
)
def test_parts_make_no_turn_marker(smollm, render, kind, texts):
    prompt = render([message(*texts)], EITHER if kind == "string" else EACH_PART, kind)
    tokens, markers = smollm.encode(prompt, False), smollm.hf.convert_tokens_to_ids(CHATML)
    assert [token for token in tokens if token in markers] == markers
    assert smollm.decode(tokens) == prompt
    assert kind == "string" or prompt.count("<|im_end|>") == 2


def test_a_repair_keeps_every_part(render):
    calls = "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls[0].function.name }}{% else %}"
    answer = message("one", "two", role="assistant") | {"tool_calls": [{"function": {"name": "f"}}]}
    prompt = render([message("a"), answer], calls + EACH_PART + "{% endif %}", "openai")
    assert "one\ntwo[TOOL_CALLS]f" in prompt
    assert PART_BREAK not in prompt
