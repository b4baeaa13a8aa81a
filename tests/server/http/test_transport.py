"""One server with TLS, clients' certificates, a prefix, CORS and request ids."""

import json
import socket
import ssl
from contextlib import ExitStack, suppress

import pytest

import multigraft
from multigraft.errors import InvalidRequestError, ServerError
from tests.server.http.certificates import Authority
from tests.server.rig import LONG, body, events, refusal, rigged, tokens, until

MOST = 16
SITE = "https://app.example.com"
CIPHER = "ECDHE-ECDSA-AES256-GCM-SHA384"
TENANTS = """\
tenants:
  staff: {keys: [key-staff], adapters: ["*"], admin: true}
  small: {keys: [key-small], max_concurrent_requests: 1}
"""
NOBODY, SMALL = {"Authorization": ""}, {"Authorization": "Bearer key-small"}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def shared(tiny_model, authority, tmp_path_factory):
    certificate, key, _ = authority.issue("server")
    (tenants := authority.path.with_name("tenants.yaml")).write_text(TENANTS)
    flags = [
        *("--ssl-certfile", certificate, "--ssl-keyfile", key, "--enable-ssl-refresh"),
        *("--ssl-ca-certs", authority.path, "--ssl-cert-reqs", 2, "--ssl-ciphers", CIPHER),
        *("--tenants", tenants, "--adapter-dir", tmp_path_factory.mktemp("adapters")),
        *("--root-path", "/llm", "--enable-request-id-headers", "--allow-adapter-updates"),
        *("--allowed-origins", json.dumps([SITE]), "--allowed-methods", '["POST"]'),
        "--allow-credentials",
    ]
    client = {
        "verify": authority.client_context("client"),
        "headers": {"Authorization": "Bearer key-staff"},
    }
    with rigged(tiny_model, *flags, client=client, MAX_ARRIVING=str(MOST), LAG_SECONDS="1") as rig:
        yield rig


def connect(rig, context=None):
    plain = socket.create_connection(("127.0.0.1", rig.http.base_url.port), timeout=20)
    return context.wrap_socket(plain, server_hostname="127.0.0.1") if context else plain


def read_to_end(connection):
    """This times out unless the server closes the connection."""
    data = bytearray()
    with suppress(ConnectionResetError, ssl.SSLError):
        while chunk := connection.recv(1 << 16):
            data += chunk
    return data


def test_only_a_client_with_a_certificate_is_answered(rig, authority, tmp_path):
    stranger = authority.client_context()
    stranger.load_cert_chain(Authority(tmp_path).issue("stranger")[2])
    old = authority.client_context("client")
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    for context in (None, authority.client_context(), stranger, old):
        with connect(rig, context) as connection:
            assert context is not old or connection.cipher()[0] == CIPHER
            with suppress(OSError):
                connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert read_to_end(connection).startswith(b"HTTP/1.1 200") == (context is old)


@pytest.mark.parametrize("data", [b"", b"\x16\x03\x01\x02\x00\x01"], ids=["nothing", "hello"])
def test_the_oldest_unfinished_handshakes_make_way(rig, data):
    with ExitStack() as stack:
        connections = []
        for _ in range(2 * MOST):
            connections.append(stack.enter_context(connect(rig)))
            connections[-1].sendall(data)
        for connection in connections[:MOST]:
            read_to_end(connection)
        assert tokens(rig.ask(stream=True))


def test_a_long_response_comes_whole_unless_its_client_stops_reading(rig, authority):
    text = json.dumps({"tokens": [*range(100, 200)] * 2000})
    assert len(whole := rig.http.post("/detokenize", json=json.loads(text)).content) > 200_000
    head = (
        "POST /detokenize HTTP/1.1\r\nAuthorization: Bearer key-staff\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n"
    )
    context = authority.client_context("client")
    with connect(rig, context) as connection:
        connection.sendall((head + text).encode())
        assert read_to_end(connection).endswith(whole)
    with connect(rig, context) as connection:
        request = b"GET /openapi.json HTTP/1.1\r\nAuthorization: Bearer key-staff\r\n\r\n"
        connection.sendall(request * 500)  # The responses are more than the sockets hold.
        with pytest.raises((ConnectionError, ssl.SSLEOFError)):
            until(lambda: not connection.send(b"\r\n"))  # which fails once the server has closed


def test_a_renewed_certificate_is_used_and_a_broken_one_is_not(rig, authority):
    context = authority.client_context("client")

    def served():
        with connect(rig, context) as connection:
            return connection.getpeercert()["serialNumber"]

    before = served()
    authority.path.with_name("server.key").write_bytes(authority.issue("other")[1].read_bytes())
    until(lambda: "certificates in use are kept" in rig.server.log.read_text())
    assert served() == before
    authority.issue("server")
    until(lambda: served() != before)


def test_a_push_reaches_it_and_its_pin_has_a_card(
    rig, authority, tiny_model, make_adapter, monkeypatch
):
    def push():
        return multigraft.push(folder, "team/a", f"{rig.server.url}/llm", "key-staff")

    folder = make_adapter(tiny_model)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    with pytest.raises(InvalidRequestError, match="SSL_CERT_FILE cannot be used"):
        push()
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
    with pytest.raises(ServerError, match="SSL_CLIENT_CERT"):
        push()
    monkeypatch.setenv("SSL_CLIENT_CERT", str(authority.issue("client")[2]))
    pinned = push().model
    assert rig.http.get("/v1/models/team/a").json() == rig.cards()["team/a"]
    card = rig.http.get(f"/v1/models/{pinned.replace('/', '%2F')}").json()
    assert (card["id"], card["root"]) == (pinned, "team/a")
    refusal(rig.http.get(f"/v1/models/team/a@{'0' * 12}"), 404)


@pytest.mark.parametrize("prefix", ["", "/llm"], ids=["stripped", "kept"])
def test_routes_and_checks_hold_under_a_prefix(rig, prefix):
    assert tokens(rig.http.post(f"{prefix}/v1/completions", json=body())) == tokens(rig.ask())
    refusal(rig.http.post(f"{prefix}/v1/completions", json=body(), headers=NOBODY), 401)
    refusal(rig.http.post(f"{prefix}/v1/unload_lora_adapter", json={}, headers=SMALL), 403)
    for path in ("/", "/page/main.js", "/health"):
        assert rig.http.get(prefix + path, headers=NOBODY).status_code == 200
    assert rig.http.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/llm"}]
    assert rig.http.get(f"{prefix}/version/?a=b").headers["location"] == "/llm/version?a=b"


def test_a_prefix_is_removed_once_and_whole(rig):
    for prefix in ("/llm/llm", "/llm/", "/llmx"):
        refusal(rig.http.post(f"{prefix}/v1/unload_lora_adapter", json={}, headers=SMALL), 404)
    assert rig.http.get("/llm", headers=NOBODY).headers["location"] == "/llm/"


def test_a_preflight_needs_no_key(rig):
    def preflight(origin, method="POST"):
        asked = {"Origin": origin, "Access-Control-Request-Method": method}
        asked["Access-Control-Request-Headers"] = "authorization, x-api-key"
        return rig.http.options("/llm/v1/completions", headers=NOBODY | asked)

    allowed = preflight(SITE).raise_for_status().headers
    assert allowed["access-control-allow-origin"] == SITE
    assert allowed["access-control-allow-headers"] == "authorization, x-api-key"
    assert allowed["access-control-allow-credentials"] == "true"
    assert "access-control-allow-origin" not in preflight(f"{SITE}.example.org").headers
    assert preflight(SITE, "PUT").status_code == 400
    refusal(rig.http.options("/v1/completions", headers=NOBODY | {"Origin": SITE}), 401)


def test_a_page_can_read_refusals_and_a_full_tenant_can_ping(rig):
    def ask(headers, **fields):
        return "POST", "/invocations", body(**fields), headers | {"Origin": SITE}

    def status(method, path, fields, headers):
        response = rig.http.request(method, path, json=fields, headers=headers)
        assert response.headers["access-control-allow-origin"] == SITE
        assert "Retry-After" in response.headers["access-control-expose-headers"]
        assert response.headers["x-request-id"]
        return response.status_code

    fields = body(max_tokens=LONG, stream=True)
    with rig.pulled("slow"), rig.http.stream("POST", "/invocations", json=fields, headers=SMALL):
        assert rig.http.get("/load").json() == {"server_load": 1}
        assert [status(*ask(NOBODY)), status(*ask(SMALL))] == [401, 429]
        assert rig.http.post("/ping", headers=SMALL).status_code == 200
    assert [status(*ask({}, stream=True)), status(*ask({}, model="none"))] == [200, 404]
    rig.until_admitted(0)


def test_a_request_id_is_answered_and_logged_as_text(rig):
    def ask(header, **fields):
        return rig.http.post("/v1/completions", json=body(**fields), headers=header)

    response = ask({"X-Request-Id": "from-header"}, request_id="from-body", stream=True)
    assert response.headers["x-request-id"] == "from-header"
    assert {event["id"] for event in events(response)} == {"cmpl-from-header"}
    response = ask({"X-Request-Id": "a" * 5000})
    assert response.headers["x-request-id"] == response.json()["id"][5:] == "a" * 256
    response = ask({}, request_id="x\r\nforged tenant=other")
    assert response.json()["id"] == "cmpl-x\r\nforged tenant=other"
    made = ask({}).headers["x-request-id"]
    assert made != response.headers["x-request-id"]
    for logged in ("from-header", r"x\r\nforged\x20tenant=other", made):
        until(lambda: f"request_id='{logged}'" in rig.server.log.read_text())  # noqa: B023


def test_requests_with_one_id_stay_apart(rig):
    usual = tokens(rig.ask(max_tokens=300))
    leaving = body(max_tokens=LONG, stream=True, request_id="same")
    with rig.pulled("slow"), rig.http.stream("POST", "/v1/completions", json=leaving):
        staying = rig.start(max_tokens=300, request_id="same")
        rig.until_load(2)
    assert tokens(staying.result()) == usual
