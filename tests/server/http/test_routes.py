"""The routes for SageMaker and balancers, and what a server does with no flag for the transport."""

import openai
import pytest

from tests.server.rig import body, events, refusal

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def answer(response):
    is_stream = "event-stream" in response.raise_for_status().headers["content-type"]
    chunks = events(response) if is_stream else [response.json()]
    tokens = [token for chunk in chunks for token in chunk["choices"][0].get("token_ids") or ()]
    return chunks[0]["object"], tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_an_invocation_is_the_request_that_its_body_is(api, path, stream):
    fields = body("a", stream=stream)
    if "chat" in path:
        del fields["prompt"]
        fields |= CHAT
    usual = answer(api.http.post(path, json=fields))
    assert len(usual[1]) == 8
    assert answer(api.http.post("/invocations", json=fields)) == usual
    header = {"X-Amzn-SageMaker-Adapter-Identifier": "a"}
    named = api.http.post("/invocations", json=fields | {"model": "b"}, headers=header)
    assert answer(named) == usual
    for fault in ({"n": 0}, {"temprature": 1}, {"model": "none"}, {"stop": 1}):
        expected = api.http.post(path, json=fields | fault).json()
        assert api.http.post("/invocations", json=fields | fault).json() == expected


@pytest.mark.parametrize("fields", [{}, [], "text", {"inputs": "Hi"}])
def test_an_invocation_of_neither_kind_is_refused(api, fields):
    refusal(api.http.post("/invocations", json=fields), 400)


def test_a_client_retrieves_what_it_lists(api_client):
    for card in api_client.models.list():
        assert api_client.models.retrieve(card.id) == card
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        api_client.models.retrieve("some/other")


def test_a_ping_takes_any_host(api):
    for method in ("GET", "POST"):
        assert api.http.request(method, "/ping", headers={"Host": "pod"}).status_code == 200


def test_cors_and_the_id_header_are_off(api):
    headers = {"Origin": "https://a.example", "Access-Control-Request-Method": "POST"}
    chat = api.http.post(
        "/v1/chat/completions",
        json=CHAT | {"max_tokens": 1},
        headers=headers | {"X-Request-Id": "mine"},
    )
    assert chat.json()["id"] == "chatcmpl-mine"
    for response in (chat, api.http.options("/v1/completions", headers=headers)):
        assert not [name for name in response.headers if name.startswith(("access-", "x-"))]
