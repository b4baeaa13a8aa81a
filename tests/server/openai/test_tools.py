"""Tool calls and reasoning on the tiny model, which a grammar holds to a script."""

import json
import re
import shutil

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from multigraft.text.tool_calls.open_call import is_json
from tests.server.rig import rigged

QUESTION = [{"role": "user", "content": "Hi <think> [THINK]"}]
# Special tokens, in place of those that the tokenizer has at these ids.
CALLS, ARGS, THINK, END, OTHER = 3, 4, 5, 6, 7
RENAMED = {
    "<repo_name>": "[TOOL_CALLS]",
    "<reponame>": "[ARGS]",
    "<file_sep>": "[THINK]",
    "<filename>": "[/THINK]",
}
TEMPLATE = """{% for tool in tools or () %}{{ tool.function.name }} {% endfor -%}
{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{{ m.tool_call_id }}
{%- for call in m.tool_calls %}{{ call.function.arguments.a }} {{ call.id }} {% endfor %}
{%- endfor %}{{ ending | default(":") }}{# picks the parser: [TOOL_CALLS] #}"""


def tool(name, values):
    """All call their definition by one name."""
    schema = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": values}}}
    schema |= {"type": "object", "required": ["a"], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [tool("one", [1, 2]), tool("two", ["x", 'é"']), {"function": {"name": "now"}}]
NAMED = {"type": "function", "function": {"name": "two"}}
TWO_CALLS = ("Well.", OTHER, CALLS, "one", ARGS, '{"a": 1}', CALLS, "now", ARGS, "{}")


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.fixture(scope="module")
def rig(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("tools") / "model")
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text()
        for old, new in RENAMED.items():
            text = text.replace(old, new)
        path.write_text(text)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with rigged(folder, "--reasoning-parser", "mistral") as rig:
        yield rig
        assert "Traceback" not in rig.server.log.read_text()


@pytest.fixture(scope="module")
def client(rig):
    with rig.server.client() as client:
        yield client


def script(*parts):
    words = (f"<[{part}]>" if isinstance(part, int) else json.dumps(part) for part in parts)
    return {"grammar": "start: " + " ".join(words), "reasoning_end": ""}


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    calls = [call for call in calls if is_json(call[1])]  # A stream cannot take a bad one back.
    reasoning = getattr(message, "reasoning", None) or ""
    assert reasoning == (getattr(message, "reasoning_content", None) or "")
    return reasoning, message.content or "", calls, choice.finish_reason


def ask(client, messages=QUESTION, **fields):
    """The whole answer, once the client has put the same together from a stream."""
    fields = {"tools": TOOLS, "seed": 0, "max_tokens": 200, "logprobs": True} | fields
    request = {"model": "base", "messages": messages, "extra_body": fields}
    whole, state = client.chat.completions.create(**request), ChatCompletionStreamState()
    ChatCompletion.model_validate(whole.to_dict())
    for chunk in client.chat.completions.create(stream=True, **request):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    joined = state.current_completion_snapshot.choices
    assert [*map(summary, joined)] == [*map(summary, whole.choices)]
    assert [each.logprobs.content for each in joined] == [c.logprobs.content for c in whole.choices]
    assert sum(len(each.logprobs.content) for each in joined) == whole.usage.completion_tokens
    calls = [call for each in whole.choices for call in each.message.tool_calls or ()]
    assert all(is_json(call.function.arguments) for call in calls)
    ids = [call.id for each in joined + whole.choices for call in each.message.tool_calls or ()]
    assert len({each for each in ids if re.fullmatch("[A-Za-z0-9]{9}", each)}) == len(ids)
    return whole


def test_each_choice_gets_its_calls_token_by_token(rig, client):
    with rig.pulled("slow"):
        answer = ask(client, n=2, structured_outputs=script(THINK, "Hm.", END, *TWO_CALLS))
    wanted = ("Hm.", "Well.", [("one", '{"a": 1}'), ("now", "{}")], "tool_calls")
    assert [*map(summary, answer.choices)] == [wanted] * 2


@pytest.mark.parametrize(
    ("parts", "fields", "wanted"),
    [
        (TWO_CALLS, {"parallel_tool_calls": False}, ("Well.", [("one", '{"a": 1}')], "tool_calls")),
        (TWO_CALLS, {"tool_choice": "none"}, ('Well.one{"a": 1}now{}', [], "stop")),
        (TWO_CALLS, {"stop": "1}"}, ('Well.[TOOL_CALLS]one[ARGS]{"a": ', [], "length")),
        ((CALLS, '[{"name": "now", "arguments": {}}]'), {}, ("", [("now", "{}")], "tool_calls")),
        ((CALLS, "three", ARGS, "{}"), {}, ("[TOOL_CALLS]three[ARGS]{}", [], "stop")),
        (("a", OTHER), {"skip_special_tokens": False}, ("a<gh_stars>", [], "stop")),
    ],
)
def test_scripted_answers(client, parts, fields, wanted):
    [choice] = ask(client, structured_outputs=script(*parts), **fields).choices
    assert summary(choice)[1:] == wanted
    assert choice.message.content != ""


def test_a_call_that_is_cut_off_is_content(client):
    fields = {"structured_outputs": script(*TWO_CALLS)}
    limit = ask(client, **fields).usage.completion_tokens - 2
    _, content, calls, reason = summary(ask(client, max_tokens=limit, **fields).choices[0])
    assert content.startswith("Well.[TOOL_CALLS]now")
    assert (calls, reason) == ([("one", '{"a": 1}')], "length")
    [choice] = ask(client, tool_choice=NAMED, max_tokens=3).choices
    assert (choice.message.content[0], *summary(choice)[2:]) == ("{", [], "length")


@pytest.mark.parametrize(
    ("fields", "names", "reason"),
    [
        ({"tool_choice": NAMED, "response_format": {"type": "json_object"}}, {"two"}, "stop"),
        (
            {"tool_choice": allowed("required", "now"), "parallel_tool_calls": False},
            {"now"},
            "tool_calls",
        ),
        ({"tool_choice": "required"}, {"one", "two", "now"}, "tool_calls"),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"one", "two", "now"},
            "tool_calls",
        ),
    ],
)
def test_forced_calls_keep_to_their_schemas(client, fields, names, reason):
    choices = ask(
        client, n=16, temperature=5, max_tokens=900, logit_bias={THINK: -100}, **fields
    ).choices
    schemas = {t["function"]["name"]: t["function"].get("parameters", {"const": {}}) for t in TOOLS}
    assert {(each.message.content, each.finish_reason) for each in choices} == {(None, reason)}
    calls = [call for each in choices for call in summary(each)[2]]
    assert {name for name, _ in calls} == names
    assert (len(calls) > 16) == (fields == {"tool_choice": "required"})
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), schemas[name])


@pytest.mark.parametrize(
    ("ending", "bias", "reasons"),
    [
        ("[THINK]\n", 0, True),
        (":", 100, True),
        (":", -100, False),
        ("[THINK][/THINK]\n", 100, False),
    ],
)
@pytest.mark.parametrize("constraint", [{"tool_choice": NAMED}, {"guided_choice": ["yes"]}])
def test_a_constraint_starts_after_the_reasoning(client, ending, bias, reasons, constraint):
    """A penalty ends the reasoning: the favoured word loses to the marker once it is used."""
    favoured = {1000: 60, END: 40, THINK: bias}
    fields = {"logit_bias": favoured, "frequency_penalty": 2, "temperature": 0}
    [choice] = ask(client, chat_template_kwargs={"ending": ending}, **fields, **constraint).choices
    reasoning, content, calls, reason = summary(choice)
    assert (bool(reasoning), reason) == (reasons, "stop")
    assert (content, len(calls)) == (("yes", 0) if "guided_choice" in constraint else ("", 1))


def test_a_continued_message_may_be_within_its_reasoning(client):
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    fields["structured_outputs"] = script("b", END, "c")
    for begun, wanted in {"[THINK]a": ("b", "c"), "[THINK]a[/THINK]a": ("", "b[/THINK]c")}.items():
        messages = [*QUESTION, {"role": "assistant", "content": begun}]
        assert summary(ask(client, messages, **fields).choices[0])[:2] == wanted


def test_the_history_reaches_the_template_in_its_shape(rig):
    call = {"id": "call_from_elsewhere", "function": {"name": "one", "arguments": '{"a": 2}'}}
    messages = [
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "="},
    ]
    body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
    tokens = rig.http.post("/v1/chat/completions", json=body).json()["prompt_token_ids"]
    assert rig.http.post("/tokenize", json=body).json()["tokens"] == tokens
    prompt = rig.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert re.fullmatch(r"Hm\.2 ([a-z0-9]{9}) =\1:", prompt)


def having(**function):
    return {"tools": [TOOLS[0], {"type": "function", "function": {"name": "f"} | function}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": []}, "there are no tools"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        ({"tool_choice": allowed("any", "one")}, "allowed_tools.mode"),
        ({"tool_choice": allowed("auto", "three")}, r"allowed_tools.tools\[0\]"),
        ({"tool_choice": allowed("required")}, "at least one tool"),
        ({"tool_choice": NAMED, "tools": TOOLS[:1]}, "tool_choice.function.name"),
        ({"tools": [{"type": "custom"}]}, r"tools\[0\].type"),
        ({"tools": [{}]}, r"tools\[0\].function"),
        ({"tools": [tool(f"f{n}", [1]) for n in range(257)]}, "limit is 256"),
        (having(description="a" * 2**20), "limit is 1,048,576"),
        (having(name='a"b'), r"tools\[1\].function.name"),
        (having(name="one"), "a name of its own"),
        (having(parameters={"type": "array"}), r"tools\[1\].function.parameters"),
        (having(parameters={"properties": {"a": {"$ref": "#/$defs/A"}}}), "tools cannot be used"),
    ],
)
def test_bad_tools_are_refused_before_the_stream(client, fields, named):
    body = {"tools": TOOLS, "tool_choice": "required"} | fields
    with pytest.raises(openai.BadRequestError, match=named):
        client.chat.completions.create(model="base", messages=QUESTION, stream=True, **body)


STRICT = [{"type": "function", "function": each["function"] | {"strict": True}} for each in TOOLS]


@pytest.mark.parametrize("fields", [{}, {"response_format": {"type": "json_object"}}])
def test_strict_tools_keep_to_their_schemas_under_auto(client, fields):
    """The model is made to open a call, and a penalty then turns it to the end token."""
    pull = {"logit_bias": {CALLS: 100, 2: 99, THINK: -100}}
    pull |= {"frequency_penalty": 2, "n": 4}
    pull |= {"allowed_token_ids": [*range(111)]}  # no whitespace, which it would write for ever
    schemas = {t["function"]["name"]: t["function"].get("parameters", {"const": {}}) for t in TOOLS}
    for choice in ask(client, tools=STRICT, **pull, **fields).choices:
        _, content, calls, reason = summary(choice)
        assert reason == "tool_calls" and "[TOOL_CALLS]" not in content
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[name])


@pytest.mark.parametrize("choice", ["auto", "required", NAMED])
def test_arguments_come_in_pieces(rig, client, choice):
    call = script(CALLS, "two", ARGS, '{"a": "x"}') if choice == "auto" else None
    fields = {"structured_outputs": call, "logit_bias": {THINK: -100}, "parallel_tool_calls": False}
    fields["seed"] = 0
    request = {"model": "base", "messages": QUESTION, "tools": TOOLS[1:2], "extra_body": fields}
    with rig.pulled("slow"):
        chunks = [*client.chat.completions.create(tool_choice=choice, stream=True, **request)]
    first, *rest = (call for each in chunks for call in each.choices[0].delta.tool_calls or ())
    assert first.function.name == "two" and len(rest) > 1
    assert {(call.index, call.id, call.function.name) for call in rest} == {(0, None, None)}
    assert json.loads("".join(c.function.arguments for c in (first, *rest)))["a"] in ("x", 'é"')


def test_a_json_answer_that_quotes_a_call_is_content(client):
    answer = "[TOOL_CALLS]one[ARGS]{}"
    constraint = {"json": {"const": answer}, "reasoning_end": ""}
    [choice] = ask(client, structured_outputs=constraint, logit_bias={18: 100}).choices  # a quote
    assert summary(choice)[1:] == (json.dumps(answer), [], "stop")


def test_a_strict_tool_that_cannot_be_enforced_is_refused_unless_it_is_lenient(client):
    schema = {"properties": {"a": {"not": {"const": 1}}}}
    with pytest.raises(openai.BadRequestError, match=r"tools cannot be used.*\bnot\b"):
        ask(client, **having(parameters=schema, strict=True))
    lenient = having(parameters=schema | {"x-guidance": {"lenient": True}}, strict=True)
    for choice in ("auto", "required"):
        assert ask(client, tool_choice=choice, max_tokens=2, **lenient).usage.completion_tokens == 2


def test_reasoning_effort_none_leaves_a_form_no_room_to_reason(rig):
    body = {"messages": QUESTION, "logit_bias": {THINK: 100}, "max_tokens": 4}
    body |= {"guided_choice": ["yes"], "return_token_ids": True}

    def post(**fields):
        return rig.http.post("/v1/chat/completions", json=body | fields).json()

    assert post()["choices"][0]["token_ids"][0] == THINK
    assert post(reasoning_effort="none")["choices"][0]["message"]["content"] == "yes"
    opened = post(reasoning_effort="none", chat_template_kwargs={"ending": "[THINK]"})
    assert opened["error"]["message"].startswith("reasoning_effort")
