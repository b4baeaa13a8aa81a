"""A chat template picks its parser, and that parser reads the calls that the template renders."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from multigraft.text.tokenizer import Tokenizer
from multigraft.text.tool_calls.formats import CALL_FORMATS, REASONING_FORMATS, OutputFormats
from multigraft.text.tool_calls.parser import OutputParser
from multigraft.text.tool_calls.templates import calls_of, reasoning_of
from tests.text.small_tokenizer import small_tokenizer
from tests.text.tool_calls.test_parser import parts

ARGUMENTS = {"city": 'Zürich, "old town"\nnorth', "days": 3, "exact": True, "at": {"h": [1, None]}}
TYPES = {"city": "string", "days": "integer", "exact": "boolean", "at": "object"}
SCHEMA = {"type": "object", "properties": {k: {"type": v} for k, v in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}]
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    small_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder)


def published(name):
    folder = Path(snapshot_download(name, allow_patterns=["tokenizer_config.json", "*.jinja"]))
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text()
    return json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]


def rendered_calls(tokenizer, template, num_calls=2):
    """What the picked parser finds in an answer that the template has rendered."""
    answer = {"role": "assistant", "content": "", "tool_calls": [CALL] * num_calls}
    messages = [{"role": "user", "content": "zquestionz"}, answer]
    prompt = tokenizer.render_chat(
        messages, tools=TOOLS, chat_template=template, add_generation_prompt=False
    )
    parser = OutputParser(OutputFormats(calls_of(template)), {"f": SCHEMA})
    _, _, calls = parts(parser.push(prompt.rpartition("zquestionz")[2], True))
    return [json.loads(arguments) for _, arguments in calls]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("ibm-granite/granite-3.3-2b-instruct", "granite"),
        ("ibm-granite/granite-4.0-350m", "granite4"),
        ("HuggingFaceTB/SmolLM3-3B", "hermes"),
    ],
)
def test_published_templates(tokenizer, model, name):
    template = published(model)
    assert calls_of(template) == CALL_FORMATS[name]
    assert rendered_calls(tokenizer, template) == [ARGUMENTS] * 2


@pytest.mark.parametrize(
    "template",
    [
        "<|im_start|>List of tools: {{ tools }}" + TURNS,
        "{{ tools }} functools[...]" + TURNS,
        "{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}" + TURNS,
    ],
)
def test_calls_that_a_template_drops_are_written_in_its_syntax(tokenizer, template):
    assert rendered_calls(tokenizer, template) == [ARGUMENTS] * 2


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("<tool_call><function=f><parameter=a> call.arguments", "qwen3_xml"),
        ("<tool_call>f<arg_key> call.arguments", None),
        ("<|tool_call>call:f", "gemma4"),
        ("<start_function_call>", "functiongemma"),
        ("to=functions.f<|channel|>", "openai"),
        ("<functions></functions><function_calls>", "olmo3"),
        ("<TOOLCALL>", "nemotron_json"),
        ("ipython [func_name1(a=1)]", "pythonic"),
        ('ipython "parameters": ', "llama3_json"),
        ("{{ tools }}", None),
    ],
)
def test_a_template_picks_its_parser(words, name):
    assert calls_of(words) == CALL_FORMATS.get(name)


def test_a_named_template_picks_for_a_chat_with_tools(tokenizer):
    view = tokenizer.with_template({"default": TURNS, "tool_use": "[TOOL_CALLS]"})
    assert calls_of(view.template_source(None, TOOLS)) == CALL_FORMATS["mistral"]
    assert calls_of(view.template_source(None, [])) is None
    assert calls_of(view.template_source("<TOOLCALL>", TOOLS)) == CALL_FORMATS["nemotron_json"]


def test_the_template_or_the_vocabulary_picks_the_reasoning():
    mistral, think = REASONING_FORMATS["mistral"], REASONING_FORMATS["qwen3"]
    assert reasoning_of("[/THINK]", ()) == reasoning_of("", {"[THINK]", "[/THINK]"}) == mistral
    assert reasoning_of("", ()) == reasoning_of("[/THINK]", (), think) == think


@pytest.mark.parametrize("flagged", [None, REASONING_FORMATS["granite"]])
def test_granite_has_tags_or_phrases(flagged):
    phrases = "Here is my thought process:\nHm.Here is my response:\nYes."
    tags = "<think>Hm.</think><response>Yes.</response>"
    for template, text in (
        (published("ibm-granite/granite-3.3-2b-instruct"), tags),
        (phrases,) * 2,
    ):
        parser = OutputParser(OutputFormats(reasoning=reasoning_of(template, (), flagged)), {})
        assert parts(parser.push(text, True)) == ("Hm.", "Yes.", [])
