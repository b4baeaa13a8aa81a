"""Bad and huge requests: each is refused by name, and harms no other."""

import gc
import json
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
import pytest

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VOCAB_SIZE = 49152
HI = {"prompt": "Hi", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}


def post(api, body, path=COMPLETIONS):
    content = json.dumps(HI | body) if isinstance(body, dict) else body
    return api.http.post(path, content=content, headers={"Content-Type": "application/json"})


def refusal(response, status=400):
    assert response.status_code == status, response.text[:300]
    error = response.json()["error"]
    assert (error.keys(), error["code"]) == ({"message", "type", "param", "code"}, status)
    assert len(error["message"]) < 500
    return error["message"]


def nested(depth):
    return [nested(depth - 1)] if depth else 0


BAD = [
    *(
        each
        for token in (-1, VOCAB_SIZE, 2**64)
        for each in (
            {"prompt": [token]},
            {"prompt": [[1], [1, token]]},
            {"stop_token_ids": [token]},
            {"allowed_token_ids": [token]},
            {"logit_bias": {token: 1}},
        )
    ),
    *({"temperature": value} for value in (math.nan, math.inf, -1, "hot", 10**400)),
    *({"prompt": value} for value in ("", [], [[]], ["Hi", ""], "\ud800", None)),
    {"seed": 2**64},
    {"logprobs": VOCAB_SIZE + 1},
    {"logit_bias": {"word": 1}},
    {"max_tokens": -1},
    {"top_p": -1},
    {"best_of": 2},
    {"suffix": "end"},
    {"use_beam_search": True},
    {"truncation_side": "middle"},
    {"lora_weights": {"a": 1}, "model": "b"},
    {"lora_weights": {"a": math.nan}},
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_named(api, bystander, stream):
    for fields in BAD:
        assert next(iter(fields)) in refusal(post(api, fields | {"stream": stream})), fields
    assert "'c'" in refusal(post(api, {"model": "c", "stream": stream}), 404)


def test_a_bad_prompt_in_a_list_is_named(api, bystander):
    for prompts in (["Hi", "Ho", ""], [[1], [2], [VOCAB_SIZE]], ["Hi", "Ho", "word " * 5000]):
        assert refusal(post(api, {"prompt": prompts})).endswith("(the prompt at index 2)")
    assert "index" not in refusal(post(api, {"prompt": ""}))


def test_a_request_id_may_be_used_twice(api, bystander):
    with ThreadPoolExecutor(2) as pool:
        responses = pool.map(post, [api] * 2, [{"request_id": "x", "max_tokens": 32}] * 2)
        first, second = (response.json() for response in responses)
    assert (first["id"], second["id"]) == ("cmpl-x", "cmpl-x")
    assert first["choices"][0]["finish_reason"] and second["choices"][0]["finish_reason"]


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (COMPLETIONS, {"prompt": 5}, "prompt", "a string, a list of token ids"),
        (COMPLETIONS, {"prompt": ["1", 2]}, "prompt", "a string, a list of token ids"),
        (COMPLETIONS, {"prompt": [True]}, "prompt", "a string, a list of token ids"),
        (COMPLETIONS, {"stop": ["a", 1]}, "stop", "a string or a list of strings"),
        (COMPLETIONS, {"logit_bias": {"1": "x", "2": "y"}}, "logit_bias.1", "number"),
        (COMPLETIONS, {"stream_options": {"include_usage": 7}}, "stream_options.include_usage", ""),
        (CHAT, {"tool_choice": "any"}, "tool_choice", "none, auto, required"),
        (CHAT, {"messages": ["Hi"]}, "messages.0", "dictionary"),
        ("/tokenize", b'{"prompt": 5}', "prompt", "string"),
        ("/tokenize", b'{"messages": 5}', "messages", "list"),
        ("/tokenize", b"[]", "body", "dictionary"),
        (COMPLETIONS, b"{}", "prompt", "required"),
        (COMPLETIONS, b"", "body", "required"),
        (COMPLETIONS, b'{"prompt": }', "body", "at character 11"),
        (COMPLETIONS, b'{"prompt": "caf\xe9"}', "body", "utf-8"),
    ],
)
def test_a_wrong_type_names_its_field_once(api, path, body, param, words):
    response = post(api, body, path)
    message = refusal(response)
    assert response.json()["error"]["param"] == param
    assert message.startswith(f"{param}: ")
    assert message.count(param.partition(".")[0]) == 1
    assert words in message


def test_a_body_as_people_save_it(api):
    text = json.dumps(HI, indent=1).replace("\n", "\r\n")
    assert post(api, text.encode("utf-8-sig")).status_code == 200
    assert "utf-16" in refusal(post(api, text.encode("utf-16")))
    assert "Content-Type" in refusal(api.http.post(COMPLETIONS, data=HI))


def test_other_refusals_have_the_envelope(api):
    refusal(api.http.get("/v1/nothing"), 404)
    refusal(api.http.get(COMPLETIONS), 405)
    assert "tokens[0]" in refusal(post(api, {"tokens": [VOCAB_SIZE]}, "/detokenize"))


@pytest.mark.parametrize(
    ("path", "make", "limit", "name"),
    [
        (COMPLETIONS, lambda size: {"unknown": nested(size - 1)}, 128, "nests"),
        (COMPLETIONS, lambda size: {"prompt": [[1]] * size}, 2048, "prompts"),
        (COMPLETIONS, lambda size: {"n": size}, 4096, "n: "),
        (COMPLETIONS, lambda size: {"stop": ["ab"] * size}, 1024, "stop"),
        (COMPLETIONS, lambda size: {"stop": "a" * size}, 65536, "stop"),
        (COMPLETIONS, lambda size: {"logprobs": size}, 256, "logprobs"),
        (COMPLETIONS, lambda size: {"prompt_logprobs": size}, 256, "prompt_logprobs"),
        (CHAT, lambda size: {"logprobs": True, "top_logprobs": size}, 256, "top_logprobs"),
        ("/detokenize", lambda size: {"tokens": [40] * size}, 2**20, "tokens"),
    ],
)
def test_a_limit_is_served_and_one_more_is_refused(api, path, make, limit, name):
    assert post(api, make(limit), path).status_code == 200
    message = refusal(post(api, make(limit + 1), path))
    assert name in message
    assert str(limit) in message.replace(",", "")


def test_limits_on_a_whole_request(api, bystander):
    assert "4,096 choices" in refusal(post(api, {"prompt": ["Hi"] * 64, "n": 65}))
    scored = {"prompt": [1] * 1000, "echo": True, "logprobs": 20}
    for fields in (
        scored | {"n": 500},
        scored | {"prompt": [[1] * 1000] * 500},
        {"prompt": ["Hi"] * 500, "logprobs": 20, "max_tokens": None},
    ):
        assert "8,388,608" in refusal(post(api, fields))


def test_limits_on_a_body(api, bystander):
    full = json.dumps(HI).encode().ljust(16 << 20)
    assert post(api, full).status_code == 200
    for body in (full + b" ", iter([full, b" "])):  # The second has no Content-Length.
        assert "16,777,216 bytes" in refusal(post(api, body), 413)
    assert "2,097,152 values" in refusal(post(api, {"prompt": [1] * 2**21}), 413)
    for many in ([[]] * 2**18, dict.fromkeys(range(2**18), 0)):
        assert "262,144 arrays" in refusal(post(api, {"unknown": many}), 413)
    assert "128 levels" in refusal(post(api, b"[" * 100_000))


def test_a_text_too_long_to_tokenize_is_refused(api):
    text = "🦜" * 2**20 + "!"
    body = {"prompt": text, "messages": [{"role": "user", "content": text}]}
    for path in (COMPLETIONS, CHAT, "/tokenize"):
        content = json.dumps(body | {"truncate_prompt_tokens": 9}, ensure_ascii=False)
        assert "limit is 4,194,304" in refusal(post(api, content, path))


def test_punctuation_in_a_string_is_not_structure(api):
    text = '\\"' + "[{:," * 2**19 + "\\"
    assert post(api, {"user": text}).status_code == 200
    assert "128 levels" in refusal(post(api, {"user": text, "unknown": nested(128)}))


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/tokenize", {"prompt": "some words " * 100_000}, 200),
        (COMPLETIONS, {"prompt": "some words " * 100_000, "truncate_prompt_tokens": 9}, 200),
        (COMPLETIONS, {"logit_bias": dict.fromkeys(range(100_000), 1)}, 400),
        (COMPLETIONS, {"prompt": [1] * 100, "n": 64, "echo": True, "logprobs": 100}, 200),
    ],
    ids=["tokenize", "truncate", "check", "answer"],
)
def test_others_are_served_during_a_huge_request(api, path, body, status):
    """Held up, one small request would last about as long as the huge one, on any machine."""
    server = psutil.Process(api.process.pid)

    def cpu_seconds():
        """This clock stops while the server is kept waiting for a core."""
        used = server.cpu_times()
        return used.user + used.system

    gc.disable()  # A collection in this process would pass for a slow answer.
    content, times = json.dumps(HI | body), [cpu_seconds()]
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(post, api, content, path)
        while not huge.done():
            assert post(api, {"stream": True}).text.endswith("[DONE]\n\n")
            times.append(cpu_seconds())
    assert huge.result().status_code == status
    assert max(b - a for a, b in pairwise(times)) < (times[-1] - times[0]) / 3
