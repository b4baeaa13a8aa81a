"""Chats of models that write reasoning between special tokens, as gpt-oss and Gemma 4 do."""

import pytest

from multigraft.api.sampling_params import SamplingParams
from multigraft.engine.sampling_rules import compile_rules
from multigraft.errors import InvalidRequestError
from multigraft.text.chat.turn_end import turn_end
from multigraft.text.detokenizer import Detokenizer, TextRules
from multigraft.text.grammar.compiler import GrammarCompiler
from multigraft.text.grammar.matcher import GrammarConstraint
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.tool_calls.formats import REASONING_FORMATS
from multigraft.text.vocabulary import Vocabulary
from multigraft.utils.deferred import run
from tests.text.small_tokenizer import EOS, small_tokenizer
from tests.text.test_thinking import written
from tests.text.tool_calls.test_parser import parse

THOUGHT, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
# It has the habits of gpt-oss's template, in few words.
CHANNELS = """
{%- for tool in tools or () %}{{ tool.function.name + ":" + tool.function.description }};
{%- endfor %}
{%- set last = namespace() %}
{%- for m in messages %}
  {%- if m.tool_calls %}
    {{- raise_exception("both") if m.content and m.thinking }}
    {%- set answers = messages[loop.index:] | selectattr("role", "eq", "assistant") %}
    {%- if (m.content or m.thinking) and not answers | rejectattr("tool_calls") | list %}
      {{- "<|channel|>analysis<|message|>" + (m.content or m.thinking) }}
    {%- endif %}
    {%- set last.name = m.tool_calls[0].function.name %}[{{ last.name }}]
  {%- elif m.role == "tool" %}({{ last.name + "=" + m.content }})
  {%- elif m.role != "system" or loop.first %}
    {{- raise_exception("tags") if "<|channel|>" in m.content and m.role == "assistant" }}
    {%- set last.name = none %}<|start|>{{ m.content }}<|end|>
  {%- endif %}
{%- endfor %}"""
TURNS = """
{%- for m in messages %}<|turn>
  {%- if m.tool_calls %}<|channel>thought{{ m.reasoning }}<channel|>{{ m.tool_calls }}{% endif %}
  {{- m.content.split("<channel|>")[-1].split("<|channel>")[0] }}<turn|>
{%- endfor %}"""
MODELS = {
    "openai_gptoss": (CHANNELS, "<|start|> <|end|> <|channel|> <|message|>"),
    "gemma4": (TURNS, "<|turn> <turn|> <|channel> <channel|>"),
    "mistral": ("{{ messages[-1].content }}", "[THINK] [/THINK]"),
}
REASONED = {
    "openai_gptoss": f"{THOUGHT}Hm{NEXT}{FINAL}Yes",
    "gemma4": "<|channel>thought\nHm<channel|>Yes",
    "mistral": "[THINK]Hm[/THINK]Yes",
}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    found = {}
    for name, (template, special) in MODELS.items():
        hf, folder = small_tokenizer(), tmp_path_factory.mktemp(name)
        hf.add_tokens(special.split(), special_tokens=True)
        hf.chat_template = template
        hf.save_pretrained(folder)
        found[name] = Tokenizer(folder)
    return found


def say(role, content="", **more):
    return {"role": role, "content": content} | more


def calls(*names, **more):
    made = [{"id": name, "function": {"name": name}} for name in names]
    return say("assistant", tool_calls=made, **more)


def result(name):
    return say("tool", name.upper(), tool_call_id=name)


@pytest.mark.parametrize("name", MODELS)
def test_skipping_special_tokens_keeps_reasoning_apart(tokenizers, name):
    tokenizer = tokenizers[name]
    detokenizer = Detokenizer(TextRules(tokenizer, skip_special_tokens=True), ())
    text = "".join(map(detokenizer.push, tokenizer.encode(REASONED[name] + EOS)))
    assert text == REASONED[name]
    assert parse(text, None, name) == ("Hm", "Yes", [])


def test_an_end_token_of_another_model_is_still_skipped(tmp_path):
    hf = small_tokenizer()
    hf.add_tokens(["<|end|>"], special_tokens=True)
    hf.save_pretrained(tmp_path)
    rules = TextRules(Tokenizer(tmp_path), skip_special_tokens=True)
    assert hf.convert_tokens_to_ids("<|end|>") in rules.skipped_ids


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{FINAL}Yes", "", "Yes"),
        (f"{THOUGHT}Cut", "Cut", ""),
        (f"{THOUGHT}Hm{NEXT}<|channel|>commentary", "Hm", "<|channel|>commentary"),
        ("Yes", "", "Yes"),
    ],
)
def test_channels_in_other_orders(text, reasoning, content):
    assert parse(text, None, "openai_gptoss") == (reasoning, content, [])


def test_an_answer_goes_on_after_its_reasoning(tokenizers):
    """Some templates close even the last answer with <|end|>."""
    assert turn_end(tokenizers["openai_gptoss"], set()) == set()
    [end] = turn_end(tokenizers["gemma4"], set())
    assert tokenizers["gemma4"].token_name(end) == "<turn|>"


@pytest.mark.parametrize(
    ("name", "marker", "is_end"),
    [
        ("openai_gptoss", "<|call|>", True),
        ("gemma4", "<|tool_response>", True),
        ("mistral", "<|call|>", False),
    ],
)
def test_an_answer_ends_where_a_tool_takes_over(tmp_path, name, marker, is_end):
    """A fine-tune's generation config often lists only the tokenizer's end token."""
    hf = small_tokenizer()
    hf.add_tokens([*MODELS[name][1].split(), marker], special_tokens=True)
    hf.chat_template = MODELS[name][0]
    hf.save_pretrained(tmp_path)
    ends = turn_end(Tokenizer(tmp_path), {hf.eos_token_id})
    assert (hf.convert_tokens_to_ids(marker) in ends) == is_end


@pytest.mark.parametrize("name", ["openai_gptoss", "gemma4"])
def test_a_budget_leads_on_to_the_answer(tokenizers, name):
    marks = REASONING_FORMATS[name]
    prompt = f"{marks.opening}Old{marks.closing}"
    text = written(tokenizers[name], 2, prompt, f"{marks.opening}abcd")
    assert text == f"{marks.opening}ab{marks.end}cd"
    assert written(tokenizers[name], 9, prompt, REASONED[name]) == REASONED[name]


@pytest.mark.parametrize("name", ["openai_gptoss", "gemma4"])
def test_a_constraint_starts_after_markers_of_several_tokens(tokenizers, name):
    tokenizer, marks, compiler = tokenizers[name], REASONING_FORMATS[name], GrammarCompiler()
    form = {"choice": ["Yes"], "reasoning_start": marks.opening, "reasoning_end": marks.end}
    params = SamplingParams(structured_outputs=form)
    vocabulary = Vocabulary(tokenizer, tokenizer.size, frozenset([tokenizer.eos_token_id]))
    grammar = run(compiler.compile(params.constraint, vocabulary))
    compiler.close()
    matcher = GrammarConstraint(grammar, compile_rules(params, vocabulary, 0)).matcher()
    for token in tokenizer.encode(REASONED[name] + EOS):
        assert matcher.token_filter(())[1][token // 8] >> token % 8 & 1
        is_over = matcher.advance(token)
    assert is_over


@pytest.mark.parametrize("name", ["openai_gptoss", "gemma4"])
def test_an_answer_may_come_back_with_its_reasoning(tokenizers, name):
    def prompt(answer):
        return tokenizers[name].render_chat([say("assistant", answer), say("user", "Q")])

    assert prompt(REASONED[name]) == prompt("Yes")
    assert prompt(REASONING_FORMATS[name].opening + "Cut") == prompt("")


def test_a_user_cannot_write_a_channel(tokenizers):
    tokenizer = tokenizers["openai_gptoss"]
    prompt = tokenizer.render_chat([say("user", NEXT + FINAL)])
    tokens = tokenizer.encode(prompt, add_special_tokens=False)
    assert tokenizer.token_bytes.special_ids.isdisjoint(tokens[1:-1])


@pytest.mark.parametrize(
    ("messages", "prompt"),
    [
        ([calls("f", "g"), result("f"), result("g")], "[f](f=F)[g](g=G)"),
        ([calls("f", "g"), result("g"), result("f")], "[g](g=G)[f](f=F)"),
        ([calls("f", "g"), result("f")], "[f](f=F)[g]"),
        ([calls("f", reasoning="Hm"), result("f")], f"{THOUGHT}Hm[f](f=F)"),
        ([calls("f", content="So"), result("f")], f"{THOUGHT}So[f](f=F)"),
        (
            [calls("f", "g", content="So", reasoning="Hm"), result("f"), result("g")],
            f"<|start|>So<|end|>{THOUGHT}Hm[f](f=F)[g](g=G)",
        ),
        (
            [calls("f", content="So"), result("f"), say("assistant", "A")],
            "<|start|>So<|end|>[f](f=F)<|start|>A<|end|>",
        ),
        ([say("system", "S"), say("developer", "D")], "<|start|>S\n\nD<|end|>"),
    ],
)
def test_ordinary_chats_reach_the_prompt(tokenizers, messages, prompt):
    assert tokenizers["openai_gptoss"].render_chat(messages) == prompt


def test_a_tool_needs_no_description(tokenizers):
    render, tools = tokenizers["openai_gptoss"].render_chat, [{"function": {"name": "f"}}]
    assert render([say("user", "Q")], tools=tools) == "f:;<|start|>Q<|end|>"
    with pytest.raises(InvalidRequestError, match="template failed"):
        render([result("f")], tools=tools)
