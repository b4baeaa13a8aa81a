"""The Host header, with which a web page could reach a server on loopback by DNS rebinding."""

import pytest

from multigraft.server.client import key_digest
from multigraft.server.flags import read_settings
from multigraft.server.http.auth import find_client, is_allowed_host, listening_on
from tests.server.rig import refusal


@pytest.mark.parametrize(
    "host",
    [
        "localhost",
        "LocalHost.:80",
        "app.localhost:1",
        "10.0.0.7:8000",
        "[::1]:8000",
        "[::1]",
        "host.docker.internal:8000",
    ],
)
def test_local_names_and_addresses_pass(api, host):
    assert api.http.get("/v1/models", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["example.com:8000", "localhost.example.com", "127.0.0.1.example.com", "notlocalhost"]
)
def test_another_sites_name_reaches_only_health(api, host):
    headers = {"Host": host, "X-Forwarded-Host": "localhost"}
    for path in ("/v1/models", "/metrics", "/", "/page/main.js"):
        assert "--allowed-hosts" in refusal(api.http.get(path, headers=headers), 403)
    refusal(api.http.post("/v1/completions", json={"prompt": "Hi"}, headers=headers), 403)
    assert api.http.get("/health", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("listener", "flags", "is_allowed"),
    [
        ("localhost", {}, False),
        ("::1", {}, False),
        ("0.0.0.0", {}, True),
        ("", {}, True),
        ("127.0.0.1", {"api_key": ["key"]}, True),
        ("127.0.0.1", {"allowed_hosts": ["LLM.example.com"]}, True),
        ("127.0.0.1", {"allowed_hosts": ["*.example.com"]}, True),
        ("127.0.0.1", {"allowed_hosts": ["*"]}, True),
        ("0.0.0.0", {"allowed_hosts": ["example.com"], "api_key": ["key"]}, False),
    ],
)
def test_which_servers_take_a_proxys_name(listener, flags, is_allowed):
    settings = listening_on(read_settings(**flags), listener)
    assert is_allowed_host("llm.example.com:443", settings.allowed_hosts) == is_allowed


def test_either_header_may_hold_the_key():
    digests = [key_digest(b"right")]
    for bearer, other in (("right", "wrong"), ("wrong", "right"), ("", "right"), ("wrong", "")):
        client = find_client({"authorization": f"Bearer {bearer}", "x-api-key": other}, digests)
        assert bool(client) == ("right" in (bearer, other))
