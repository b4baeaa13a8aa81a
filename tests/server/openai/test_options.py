"""The flags that shape every chat and every response."""

import pytest
from starlette.testclient import TestClient

from multigraft.errors import InvalidRequestError
from multigraft.server.app import build_app
from multigraft.server.flags import read_settings
from multigraft.server.openai.bodies import MAX_TEMPLATE_CHARS
from multigraft.server.service import GenerationService
from tests.server.rig import events, refusal

COMPLETIONS, CHAT = PATHS = ["/v1/completions", "/v1/chat/completions"]
HI = [{"role": "user", "content": "Hi"}]
BODY = {"prompt": "Hi", "messages": HI, "max_tokens": 2, "ignore_eos": True}
TOOLS = [{"type": "function", "function": {"name": "find"}}]
TEMPLATE = (
    "{{ mood }};{{ enable_thinking }};{{ tools[0].function.name if tools }};"
    "{{ messages[0].content }}"
)


@pytest.fixture
def serve(twin):
    def serve(**flags):
        return TestClient(build_app(GenerationService(twin.engine, read_settings(**flags))))

    return serve


def prompt(http, **fields):
    """The text of a chat's prompt, which is the same on /tokenize."""
    answer = http.post(CHAT, json=BODY | fields | {"return_token_ids": True})
    assert answer.status_code == 200, answer.text
    tokens = answer.json()["prompt_token_ids"]
    assert http.post("/tokenize", json={"messages": HI} | fields).json()["tokens"] == tokens
    return http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_a_request_overrides_the_default_variables(serve):
    defaults = '{"mood": "calm", "enable_thinking": false}'
    http = serve(chat_template=TEMPLATE, default_chat_template_kwargs=defaults)
    assert prompt(http) == prompt(http, chat_template_kwargs={"mood": None}) == "calm;False;;Hi"
    assert prompt(http, chat_template_kwargs={"mood": "sad"}) == "sad;False;;Hi"
    assert prompt(http, reasoning_effort="low") == "calm;True;;Hi"


@pytest.mark.parametrize(
    ("path", "body"), [("/v1/responses", {"input": "Hi"}), ("/v1/messages", {"messages": HI})]
)
def test_the_other_protocols_get_the_same_prompt(serve, path, body):
    template = "{{ mood }};{{ messages[0].content[0].text }};{{ messages[0].content is string }}"
    options = {"chat_template": template, "chat_template_content_format": "openai"}
    http = serve(default_chat_template_kwargs={"mood": "calm"}, **options)
    limit = {"max_output_tokens" if "input" in body else "max_tokens": 1}
    answer = http.post(path, json=body | limit | {"return_token_ids": True}).json()
    text = http.post("/detokenize", json={"tokens": answer["prompt_token_ids"]}).json()["prompt"]
    assert text == "calm;Hi;False"


def test_tools_leave_the_prompt_only_by_flag_and_choice(serve):
    usual = serve(chat_template=TEMPLATE)
    assert prompt(usual, tools=TOOLS, tool_choice="none") == ";;find;Hi"
    http = serve(chat_template=TEMPLATE, exclude_tools_when_tool_choice_none=True)
    assert prompt(http, tools=TOOLS, tool_choice="none") == ";;;Hi"
    assert prompt(http, tools=TOOLS, tool_choice="required") == ";;find;Hi"


def test_the_content_format_reaches_the_template(serve):
    template = "{{ messages[0].content if messages[0].content is string else 'parts: ' ~ "
    template += "messages[0].content[0].text }}"
    assert prompt(serve(chat_template=template)) == "Hi"
    http = serve(chat_template=template, chat_template_content_format="openai")
    assert prompt(http) == "parts: Hi"


def test_a_request_brings_a_template_only_if_trusted(serve):
    own = {"chat_template": "own {{ messages[0].content }}"}
    http = serve(chat_template=TEMPLATE, trust_request_chat_template=True)
    for fields in (own, {"chat_template_kwargs": own}):
        assert prompt(http, **fields) == "own Hi"
        for path in (CHAT, "/tokenize"):
            refused = serve().post(path, json={"messages": HI} | fields)
            assert "--trust-request-chat-template" in refusal(refused, 400)
    for template, problem in [
        ("{{ messages.__class__.__base__.__subclasses__() }}", "SecurityError"),
        ("{{ 'a' * 2**40 }}", "was stopped"),
        ("{% if", "TemplateSyntaxError"),
        ("/etc/hostname", "leaves out messages"),
        ("a" * (MAX_TEMPLATE_CHARS + 1), "131,072"),
    ]:
        assert problem in refusal(http.post(CHAT, json=BODY | {"chat_template": template}), 400)
    assert prompt(http) == ";;;Hi"


def test_tokenizer_info_is_served_only_by_flag(serve, twin, api_model):
    assert serve().get("/tokenizer_info").status_code == 404
    response, hf = (
        serve(enable_tokenizer_info_endpoint=True).get("/tokenizer_info"),
        twin.get_tokenizer(),
    )
    for key in ("chat_template", "eos_token", "bos_token", "model_max_length"):
        assert response.json()[key] == getattr(hf, key)
    assert str(api_model) not in response.text
    http = serve(enable_tokenizer_info_endpoint=True, chat_template=TEMPLATE)
    assert http.get("/tokenizer_info").json()["chat_template"] == TEMPLATE


def test_the_response_role(serve):
    http = serve(response_role="model")
    assert http.post(CHAT, json=BODY).json()["choices"][0]["message"]["role"] == "model"
    first, *_ = events(http.post(CHAT, json=BODY | {"stream": True}))
    assert first["choices"][0]["delta"]["role"] == "model"


@pytest.mark.parametrize("path", PATHS)
def test_tokens_as_ids_and_forced_usage(serve, path):
    http = serve(return_tokens_as_token_ids=True, enable_force_include_usage=True)
    body = BODY | {"logprobs": 1}
    assert "token_id:" in http.post(path, json=body).text
    assert (
        "token_id:" not in http.post(path, json=body | {"return_tokens_as_token_ids": False}).text
    )
    *chunks, last = events(http.post(path, json=BODY | {"stream": True}))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2)
    assert all(chunk["usage"]["prompt_tokens"] for chunk in chunks)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("default_chat_template_kwargs", "{enable_thinking: false}"),
        ("default_chat_template_kwargs", "[]"),
        ("default_chat_template_kwargs", {"tokenize": True}),
        ("chat_template_content_format", "parts"),
        ("response_role", ""),
        ("trust_request_chat_template", "false"),
    ],
)
def test_a_bad_value_is_refused_at_the_start(name, value):
    with pytest.raises(InvalidRequestError, match="--" + name.replace("_", "-")):
        read_settings(**{name: value})
