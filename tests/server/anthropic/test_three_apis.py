"""One chat through chat completions, Responses and Messages has the same tokens and limits."""

import json
import math

import pytest

PATHS = CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"é": {"enum": [1, 2]}}, "required": ["é"]}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA}
CALL = {"name": "f", "arguments": '{"é": 1}'}


def said(text):
    return each(
        lambda key: {key: [{"role": "user", "content": text}]}, "messages", "input", "messages"
    )


def each(make, *values):
    return [make(value) for value in values]


def everywhere(**fields):
    return [fields] * 3


def with_tools(*functions):
    return [
        {"tools": [{"type": "function", "function": one} for one in functions]},
        {"tools": [{"type": "function"} | one for one in functions]},
        {"tools": [{"input_schema": one["parameters"]} | one for one in functions]},
    ]


def with_schema(schema):
    named = {"name": "a", "schema": schema}
    return [
        {"response_format": {"type": "json_schema", "json_schema": named}},
        {"text": {"format": {"type": "json_schema"} | named}},
        {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    ]


def limited(count):
    return each(lambda key: {key: count}, "max_tokens", "max_output_tokens", "max_tokens")


def merged(*parts):
    return [{key: one[key] for one in fields for key in one} for fields in zip(*parts, strict=True)]


def post(shared, *parts):
    bodies = merged(said("Hi"), limited(12), *parts)
    headers = {"Content-Type": "application/json"}
    return [
        shared.http.post(path, content=json.dumps(body), headers=headers)
        for path, body in zip(PATHS, bodies, strict=True)
    ]


TOOL_HISTORY = [
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            HI,
            {
                "role": "assistant",
                "content": "Wait.",
                "tool_calls": [{"id": "c", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "Done."},
        ]
    },
    {
        "instructions": "Be brief.",
        "input": [
            HI,
            {"role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "c"} | CALL,
            {"type": "function_call_output", "call_id": "c", "output": "Done."},
        ],
    },
    {
        "system": "Be brief.",
        "messages": [
            HI,
            {
                "role": "assistant",
                "content": [
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"é": 1}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Done."}],
            },
        ],
    },
]
THOUGHT = {
    "type": "reasoning",
    "summary": [],
    "content": [{"type": "reasoning_text", "text": "Hm."}],
}
BLOCKS = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "text", "text": "So."}]
REASONED = [
    {"messages": [HI, {"role": "assistant", "reasoning": "Hm.", "content": "So."}, HI]}
    | {"reasoning_effort": "low"},
    {"input": [HI, THOUGHT, {"role": "assistant", "content": "So."}, HI]}
    | {"reasoning": {"effort": "low"}},
    {"messages": [HI, {"role": "assistant", "content": BLOCKS}, HI]}
    | {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
]


@pytest.mark.parametrize(
    ("bodies", "words"),
    [
        (said("Hello"), ["Hello"]),
        (merged(TOOL_HISTORY, with_tools(FUNCTION)), ["Does it.", "Be brief.", "é", "Done."]),
        (REASONED, ["<think>Hm.</think>So.", "low]<think>"]),
        (with_schema(SCHEMA), []),
    ],
    ids=["plain", "tools", "reasoning", "schema"],
)
def test_the_same_chat_has_the_same_tokens(shared, bodies, words):
    responses = post(shared, bodies, everywhere(model="a", seed=1, return_token_ids=True))
    chat, *others = (response.raise_for_status().json() for response in responses)
    wanted = chat["prompt_token_ids"], chat["choices"][0]["token_ids"]
    assert [(one["prompt_token_ids"], one["token_ids"]) for one in others] == [wanted] * 2
    prompt = shared.http.post("/detokenize", json={"tokens": wanted[0]}).json()["prompt"]
    assert all(word in prompt for word in words)
    assert len(wanted[1]) > 3


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def stops(value):
    return each(lambda key: {key: value}, "stop", "stop", "stop_sequences")


BAD = {
    "an unknown model": lambda: everywhere(model="nobody"),
    "an empty model": lambda: everywhere(model=""),
    "a blend beside an adapter": lambda: everywhere(model="a", lora_weights={"a": 1}),
    "a strength of NaN": lambda: everywhere(lora_weights={"a": math.nan}),
    "a wrong type": lambda: everywhere(temperature="hot"),
    "a value out of range": lambda: everywhere(top_p=-1),
    "a huge integer": lambda: everywhere(seed=2**64),
    "an unknown token": lambda: everywhere(logit_bias={"49152": 1}),
    "a misspelt field": lambda: everywhere(temprature=0),
    "a refused field": lambda: everywhere(use_beam_search=True),
    "a template": lambda: everywhere(chat_template_kwargs={"chat_template": "a"}),
    "a negative limit": lambda: limited(-1),
    "no message": lambda: each(lambda key: {key: []}, "messages", "input", "messages"),
    "a number for a text": lambda: said(5),
    "a lone surrogate": lambda: said("\ud800"),
    "a prompt past the context": lambda: said("word " * 1024),
    "a text too long to tokenize": lambda: said("a" * (2**22 + 1)),
    "too many stops": lambda: stops(["ab"] * 1025),
    "too long a stop": lambda: stops(["a" * 65537]),
    "a bad schema": lambda: with_schema({"type": "word"}),
    "a bad tool name": lambda: with_tools(FUNCTION | {"name": "a b"}),
    "a tool twice": lambda: with_tools(FUNCTION, FUNCTION),
    "too many tools": lambda: with_tools(*(FUNCTION | {"name": f"f{n}"} for n in range(257))),
    "too large a tool": lambda: with_tools(FUNCTION | {"description": "a" * 2**20}),
    "too many fields": lambda: everywhere(**{f"own{n}": 0 for n in range(1025)}),
    "too deep": lambda: everywhere(unknown=nested(128)),
    "too many arrays": lambda: everywhere(unknown=[[]] * 2**18),
    "too large a body": lambda: said("a" * 2**24),
}


@pytest.mark.parametrize("kind", BAD)
def test_what_chat_refuses_the_others_refuse(shared, kind):
    responses = post(shared, BAD[kind](), everywhere(stream=True))
    assert responses[0].status_code in (400, 404, 413)
    assert [one.status_code for one in responses] == [responses[0].status_code] * 3
    assert all(len(one.json()["error"]["message"]) < 500 for one in responses)
