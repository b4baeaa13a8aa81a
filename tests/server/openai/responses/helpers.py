import json

STORE_BYTES = 2 << 20
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
SCHEMA["additionalProperties"] = False
TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("one", "two")]


def call(name, a=1):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'a': a}})}\n</tool_call>"


def scripted(text):
    """The fields that make the model write this text."""
    return {"structured_outputs": {"choice": [text], "reasoning_end": ""}, "seed": 0}


def post(rig, key="none", path="/v1/responses", **fields):
    body = {"input": "Hi", "max_output_tokens": 1} | fields
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    return rig.http.post(path, content=json.dumps(body), headers=headers)


def prompt_of(rig, **fields):
    response = post(rig, return_token_ids=True, **fields)
    assert response.status_code == 200, response.text
    tokens = response.json()["prompt_token_ids"]
    return rig.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
