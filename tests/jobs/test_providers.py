"""Lines as other providers' batch APIs take them."""

import copy
import json
import random
from pathlib import Path

import jsonschema
import pytest

from multigraft.jobs.lines import parse
from tests.jobs.fixed_files import write_base
from tests.jobs.rig import batch, read, write

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Café"}]
SAMPLING = {"max_tokens": 6, "temperature": 0, "top_p": 0.5, "stop": ["zz"]}
OPENAI = {"messages": CHAT} | SAMPLING
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [{"role": "user", "content": [{"type": "text", "text": "Café"}]}],
    "max_tokens": 6,
    "temperature": 0,
    "top_p": 0.5,
    "stop_sequences": ["zz"],
}
CONFIG = {"temperature": 0, "topP": 0.5, "stopSequences": ["zz"]}
GEMINI = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "contents": [{"parts": [{"text": "Café"}]}],
    "generationConfig": CONFIG | {"maxOutputTokens": 6},
}
CHATS = [
    {"custom_id": "openai", "method": "POST", "url": "/v1/chat/completions", "body": OPENAI},
    {"custom_id": "azure", "method": "POST", "url": "/chat/completions", "body": OPENAI},
    {"custom_id": "zhipu", "method": "POST", "url": "/v4/chat/completions", "body": OPENAI},
    {"custom_id": "typed", "url": "v1/Chat/Completions/", "body": OPENAI},
    {"custom_id": "mistral, together and fireworks", "body": OPENAI},
    {"custom_id": "anthropic", "params": ANTHROPIC},
    {"custom_id": "by its system", "body": ANTHROPIC},
    {"custom_id": "vertex", "request": ANTHROPIC | {"anthropic_version": "vertex-2023-10-16"}},
    {"recordId": "bedrock", "modelInput": ANTHROPIC | {"anthropic_version": "bedrock-2023-05-31"}},
    {"recordId": "bedrock's open models", "modelInput": OPENAI},
    {
        "recordId": "nova",
        "modelInput": {
            "schemaVersion": "messages-v1",
            "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
            "messages": [{"role": "user", "content": [{"text": "Café"}]}],
            "inferenceConfig": CONFIG | {"maxTokens": 6},
        },
    },
    {"key": "gemini", "request": GEMINI},
    {
        "request": {
            "system_instruction": {"parts": {"text": "Be brief."}},
            "contents": {"role": "user", "parts": {"text": "Café"}},
            "generation_config": {"temperature": 0}
            | {"top_p": 0.5, "stop_sequences": ["zz"], "max_output_tokens": 6},
            "labels": {"team": "a"},
        }
    },
]
PROMPTS = [
    {"custom_id": "prompt", "url": "/completions", "body": {"prompt": "Café"} | SAMPLING},
    {"custom_id": 0, "body": {"prompt": "Café"} | SAMPLING},
    {"recordId": "llama", "modelInput": {"prompt": "Café", "max_gen_len": 6} | CONFIG},
    {
        "recordId": "titan",
        "modelInput": {"inputText": "Café", "textGenerationConfig": CONFIG | {"maxTokenCount": 6}},
    },
]

SCHEMA = {
    "type": "object",
    "properties": {"cityName": {"type": "string"}},
    "additionalProperties": False,
}
CALL = {"name": "f", "arguments": '{"cityName": "Bern"}'}
WITH_TOOLS = {
    "messages": [
        {
            "role": "assistant",
            "content": "Wait.",
            "reasoning": "Hm.",
            "tool_calls": [{"id": "c1", "type": "function", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": '{"degrees": 9}'},
        {"role": "user", "content": "Again."},
    ],
    "tools": [
        {"type": "function", "function": {"name": "f", "description": "F", "parameters": SCHEMA}}
    ],
    "tool_choice": "required",
}
ARGUMENTS, RESULT = {"cityName": "Bern"}, {"degrees": 9}
TOOL_BODIES = {
    "anthropic": {
        "messages": [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "c1", "name": "f", "input": ARGUMENTS},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c1", "content": json.dumps(RESULT)},
                    {"type": "text", "text": "Again."},
                ],
            },
        ],
        "tools": [{"name": "f", "description": "F", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
    },
    "converse": {
        "messages": [
            {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
                    {"text": "Wait."},
                    {"toolUse": {"toolUseId": "c1", "name": "f", "input": ARGUMENTS}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"toolResult": {"toolUseId": "c1", "content": [{"json": RESULT}]}},
                    {"text": "Again."},
                ],
            },
        ],
        "toolConfig": {
            "tools": [
                {"toolSpec": {"name": "f", "description": "F", "inputSchema": {"json": SCHEMA}}}
            ],
            "toolChoice": {"any": {}},
        },
    },
    "gemini": {
        "contents": [
            {
                "role": "model",
                "parts": [
                    {"text": "Hm.", "thought": True},
                    {"text": "Wait."},
                    {"functionCall": {"id": "c1", "name": "f", "args": ARGUMENTS}},
                ],
            },
            {"parts": [{"functionResponse": {"id": "c1", "name": "f", "response": RESULT}}]},
            {"parts": [{"text": "Again."}]},
        ],
        "tools": {
            "functionDeclarations": [
                {
                    "name": "f",
                    "description": "F",
                    "parameters": {
                        "type": "OBJECT",
                        "properties": {"cityName": {"type": "STRING"}},
                    },
                },
                {"name": "left out"},
            ]
        },
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["f"]}},
    },
    "openai": WITH_TOOLS,
}
GEMINI_SCHEMA = {
    "type": "OBJECT",
    "properties": {
        "a_b": {"type": "ARRAY", "items": {"ref": "#/defs/B"}, "minItems": "1", "max_items": "2"},
        "type": {"any_of": [{"type": "STRING", "enum": ["X"]}], "nullable": True},
    },
    "defs": {"B": {"type": "BOOLEAN"}},
    "propertyOrdering": ["type", "a_b"],
    "required": ["type", "a_b"],
}
STANDARD_SCHEMA = {
    "type": "object",
    "properties": {
        "type": {"anyOf": [{"anyOf": [{"type": "string", "enum": ["X"]}]}, {"type": "null"}]},
        "a_b": {"type": "array", "items": {"$ref": "#/$defs/B"}, "minItems": 1, "maxItems": 2},
    },
    "$defs": {"B": {"type": "boolean"}},
    "required": ["type", "a_b"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "response", "schema": STANDARD_SCHEMA}}
PREFILL = {"continue_final_message": True, "add_generation_prompt": False}
BEGUN = [CHAT[1], {"role": "assistant", "content": "It"}]
PREFIXED = [CHAT[1], BEGUN[1] | {"prefix": True}]
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}
FIELDS = [
    ({"messages": BEGUN}, {"messages": BEGUN} | PREFILL),
    ({"generationConfig": {"responseSchema": GEMINI_SCHEMA}}, {"response_format": FORMAT}),
    ({"generationConfig": {"responseJsonSchema": STANDARD_SCHEMA}}, {"response_format": FORMAT}),
    (
        {"output_config": {"format": {"type": "json_schema", "schema": STANDARD_SCHEMA}}},
        {"response_format": FORMAT},
    ),
    ({"responseMimeType": "application/json"}, {"response_format": {"type": "json_object"}}),
    (
        {"responseMimeType": "text/x.enum", "responseSchema": {"type": "STRING", "enum": ["a"]}},
        {"structured_outputs": {"choice": ["a"]}},
    ),
    (
        {"thinking": {"type": "enabled", "budget_tokens": 9}},
        {"thinking_token_budget": 9} | THINKS,
    ),
    ({"thinking": {"type": "adaptive"}}, THINKS),
    ({"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}}, {"reasoning_effort": "none"}),
    ({"thinkingConfig": {"thinkingLevel": "LOW"}}, {"reasoning_effort": "low"}),
    ({"responseLogprobs": True, "logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
    ({"additionalModelRequestFields": {"inferenceConfig": {"topK": 3}}}, {"top_k": 3}),
    (
        {"tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True}},
        {"tool_choice": {"type": "function", "function": {"name": "f"}}}
        | {"parallel_tool_calls": False},
    ),
    (
        {"prompt": "<s>[INST]"},
        {"prompt": "<s>[INST]", "max_tokens": None, "add_special_tokens": False},
    ),
]


def parsed(line):
    return parse(1, json.dumps(line).encode())


@pytest.mark.parametrize(
    "line", CHATS + PROMPTS, ids=lambda line: str(next(iter(line.values())))[:9]
)
def test_each_spelling_is_one_request(line):
    is_chat = line in CHATS
    assert parsed(line).url == ("/v1/chat/completions" if is_chat else "/v1/completions")
    assert parsed(line).body == (OPENAI if is_chat else PROMPTS[0]["body"])


@pytest.mark.parametrize("provider", TOOL_BODIES)
def test_tools_and_their_history(provider):
    body = parsed({"request": TOOL_BODIES[provider]}).body
    assert body["messages"][1].pop("name", "f") == "f"
    assert body == WITH_TOOLS


@pytest.mark.parametrize(("given", "wanted"), FIELDS, ids=lambda value: next(iter(value)))
def test_a_field_is_translated(given, wanted):
    body = parsed({"request": given}).body
    assert body == wanted
    assert json.dumps(body.get("response_format")) == json.dumps(wanted.get("response_format"))


@pytest.mark.parametrize("url", [None, "/v1/chat/completions"])
def test_mistrals_own_fields(url):
    given = {"messages": PREFIXED, "random_seed": 0, "tool_choice": "any", "safe_prompt": False}
    wanted = {"messages": PREFIXED, "seed": 0, "tool_choice": "required", "echo": True} | PREFILL
    assert parsed({"custom_id": "a", "url": url, "body": given}).body == wanted
    assert "safe_prompt" in parsed({"custom_id": "a", "body": {"safe_prompt": True}}).problem


def test_a_field_beside_the_body_is_not_lost():
    line = {"custom_id": "a", "model": "sql", "metadata": {"row": 1}}
    assert "model has no effect beside body" in parsed(line | {"body": OPENAI}).problem
    assert parsed(line | {"body": OPENAI | {"model": "sql"}}).model == "sql"
    line = {"key": "a", "request": {"contents": "Hi"}, "generation_config": CONFIG}
    assert "generation_config has no effect beside request" in parsed(line).problem


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"contents": [{"parts": [{"fileData": {"fileUri": "a.png"}}]}]}, "fileData"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ({"contents": [{"parts": [{"inlineData": {"mimeType": "audio/wav"}}]}]}, "audio/wav"),
        ({"messages": [{"content": [{"video": {"format": "mp4"}}]}]}, "video is not"),
        ({"messages": [{"content": [{"image": {"source": {"s3Location": {}}}}]}]}, "s3Location"),
        ({"messages": CHAT, "system": [{"guardContent": {}}]}, "guardContent"),
        ({"prompt": "Hi", "system": "Be brief."}, "'system' is not supported"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "cannot run"),
        ({"tools": [{"functionDeclarations": [], "googleSearch": {}}]}, "cannot run"),
        ({"cachedContent": "cachedContents/1"}, "'cached_content' is not supported"),
        ({"generationConfig": {"responseModalities": ["IMAGE"]}}, "only be TEXT"),
        ({"thinking": {"type": "enabled"}}, "with a budget"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(given, said):
    assert said in parsed({"key": "a", "request": given}).problem


def test_no_shape_of_a_line_stops_the_job():
    def places(value):
        for key in [*value] if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    bodies = [*TOOL_BODIES.values(), *(given for given, _ in FIELDS)]
    samples, generator = CHATS + [{"request": body} for body in bodies], random.Random(0)
    for _ in range(3000):
        line = copy.deepcopy(generator.choice(samples))
        owner, key = generator.choice([*places(line)])
        owner[key] = generator.choice([None, 1, True, "", "a", [], [[]], [None], {}, {"a": {}}])
        assert bool((found := parsed(line)).problem) != bool(found.url)


def test_they_are_answered_alike_and_a_second_run_keeps_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_base(Path("base"), max_position_embeddings=1024)
    config = {"responseSchema": GEMINI_SCHEMA, "temperature": 0}
    held = {"key": "held", "request": GEMINI | {"generationConfig": config}}
    prefilled = {"custom_id": "prefilled", "params": ANTHROPIC | {"messages": BEGUN}}
    write(Path("in"), [*CHATS, *PROMPTS, prefilled, held])
    assert batch("-i", "in", "-o", "out", "--model", "base") == 0
    lines = read(Path("out"))
    *choices, _, last = (line["response"]["body"]["choices"][0] for line in lines)
    assert choices == [choices[0]] * len(CHATS) + [choices[-1]] * len(PROMPTS)
    jsonschema.validate(json.loads(last["message"]["content"]), STANDARD_SCHEMA)
    ids = [line["custom_id"] for line in lines[len(CHATS) - 3 : len(CHATS) + 2]]
    assert ids == ["nova", "gemini", f"line-{len(CHATS)}", "prompt", 0]
    assert (batch("-i", "in", "-o", "out", "--model", "base"), read(Path("out"))) == (0, lines)


def test_a_line_for_the_messages_route_gets_a_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_base(Path("base"), max_position_embeddings=1024)
    line = {"custom_id": "a", "url": "/v1/messages", "body": ANTHROPIC | {"model": "base"}}
    twin = {"custom_id": "b", "params": line["body"]}
    assert parsed(line).digest == parsed(twin).digest  # So an answer stored as a chat's is kept.
    long = line | {"custom_id": "c", "body": ANTHROPIC | {"max_tokens": 200, "ignore_eos": True}}
    write(Path("in"), [line, twin, long])
    flags = "-i", "in", "-o", "out", "--model", "base"
    assert batch(*flags, "--max-model-len", 128) == 0
    message, chat, cut = (each["response"]["body"] for each in read(Path("out")))
    assert message["content"] == [
        {"type": "text", "text": chat["choices"][0]["message"]["content"]}
    ]
    assert cut["stop_reason"] == "model_context_window_exceeded"
    assert batch(*flags) == 0
    kept, _, redone = (each["response"]["body"] for each in read(Path("out")))
    assert (kept, redone["stop_reason"]) == (message, "max_tokens")
