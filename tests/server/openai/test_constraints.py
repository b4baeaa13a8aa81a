import json
import re

import pytest

from tests.server.rig import events, refusal

PATHS = ["/v1/completions", "/v1/chat/completions"]
BODY = {"model": "a", "prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}], "seed": 0}
SCHEMA = {"properties": {"a": {"type": "boolean"}}, "required": ["a"]}
SCHEMA |= {"type": "object", "additionalProperties": False}
BRACES = [107, 109, 2]  # and the end token
OBJECT = r'\{\s*"a"\s*:\s*(true|false)\s*\}'


def response_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (response_format(SCHEMA), OBJECT),
        (
            response_format(SCHEMA) | {"structured_outputs": {"whitespace_pattern": " "}},
            r"[^\n\t\r]+",
        ),
        ({"response_format": {"type": "json_object"}, "allowed_token_ids": BRACES}, r"\{\s*\}"),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, OBJECT),
        ({"guided_json": json.dumps(SCHEMA), "response_format": {"type": "text"}}, OBJECT),
        ({"guided_regex": "[0-9]{3}-é"}, "[0-9]{3}-é"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'start: "a" ("b" | "c")'}, "a[bc]"),
    ],
)
def test_each_field_gives_the_output_its_form(api, path, fields, pattern):
    response = api.http.post(path, json=BODY | {"n": 2, "max_tokens": 200} | fields)
    assert response.status_code == 200, response.text
    for choice in response.json()["choices"]:
        assert re.fullmatch(pattern, choice.get("text") or choice["message"]["content"])
        assert choice["finish_reason"] == "stop"


def test_a_named_call_needs_no_flag(api):
    function = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    fields = {"tools": [function], "tool_choice": function, "stream": True}
    chunks = events(api.http.post(PATHS[1], json=BODY | fields))
    parts = [c for each in chunks for c in each["choices"][0]["delta"].get("tool_calls", ())]
    assert {part["index"] for part in parts} == {0}
    assert re.fullmatch(OBJECT, "".join(part["function"].get("arguments", "") for part in parts))


@pytest.mark.parametrize("path", PATHS)
def test_a_bad_form_is_refused_by_name_before_the_stream(api, path, bystander):
    for fields, named in [
        (response_format({"type": "no such type"}), "^response_format"),
        (
            response_format({"enum": [f"{n:0100}" for n in range(50_000)]}),
            "^response_format.*limit",
        ),
        ({"response_format": {"type": "json_schema"}}, "^response_format.json_schema"),
        ({"response_format": {"type": "structural_tag"}}, "^response_format.type"),
        ({"structured_outputs": {"type": "object"}}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "^structured_outputs.grammar"),
        ({"guided_json": "{"}, "^guided_json"),
        ({"guided_regex": "("}, "^guided_regex"),
        ({"guided_choice": []}, "^guided_choice"),
        ({"guided_json": {}} | response_format({}), "^response_format and guided_json"),
    ]:
        response = api.http.post(path, json=BODY | {"stream": True} | fields)
        assert re.search(named, refusal(response, 400))
