"""A real server under `--tenants`: who may call what, and how many requests at once."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from multigraft.server.client import key_digest
from multigraft.server.pooling.paths import RERANK_PATHS, SCORE_PATHS
from tests.server.rig import LONG, body, refusal, rigged, tokens, until

HEX_KEY = "0f" * 32
FILE = f"""\
tenants:
  acme: {{keys: [key-one, key-spare], adapters: ["acme-*"], weight: 3}}
  rival: {{keys: ["sha256:{key_digest(b"key-two")}"], adapters: ["rival-*", "rival/*"]}}
  staff: {{keys: [key-staff], adapters: ["*"], admin: true}}
  small: {{keys: [key-small, {HEX_KEY}], max_concurrent_requests: 1}}
"""
ACME, RIVAL, STAFF, SMALL = "key-one", "key-two", "key-staff", "key-small"
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
OPEN = {"/health", "/ping", "/metrics"}
NAMELESS = {"/version", "/v1/models", "/v1/models/{model}", "/load"}
STORED = {"/v1/responses/resp_{key}", "/v1/responses/resp_{key}/input_items"}
ADMIN = {"/v1/load_lora_adapter", "/v1/unload_lora_adapter"}
ROLLOUTS = {"/v1/push_lora_adapter", "/v1/lora_adapter_versions", "/v1/rollback_lora_adapter"}
WITH_MODEL = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": CHAT | {"max_tokens": 1},
    "/invocations": CHAT | {"max_tokens": 1},
    "/v1/messages": CHAT | {"max_tokens": 1},
    "/v1/messages/count_tokens": CHAT,
    "/generate": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [5]},
    **{path: {"input": "Hi"} for path in ("/v1/embeddings", "/classify", "/pooling")},
    **{path: {"text_1": "Hi", "text_2": "Ho"} for path in SCORE_PATHS},
    **{path: {"query": "Hi", "documents": ["Ho"]} for path in RERANK_PATHS},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model, make_adapter):
    folder = tmp_path_factory.mktemp("tenants")
    for seed, name in enumerate(["acme-a", "acme-b/run-1", "rival-a", "rival/run-1"]):
        make_adapter(tiny_model, seed=seed, path=folder / "adapters" / name)
    for name in ("acme-broken", "rival-broken"):
        make_adapter(tiny_model, path=folder / "adapters" / name, peft_type="IA3")
    make_adapter(tiny_model, seed=9, path=folder / "elsewhere")
    (folder / "tenants.yaml").write_text(FILE)
    return folder


@pytest.fixture(scope="module")
def shared(tiny_model, folder):
    flags = [
        *("--tenants", folder / "tenants.yaml", "--adapter-dir", folder / "adapters"),
        *("--lora-modules", f"rival-loaded={folder / 'elsewhere'}"),
        *("--allow-adapter-updates", "--generate-route"),
    ]
    with rigged(tiny_model, *flags) as rig:
        yield rig


@pytest.fixture
def rig(shared, folder):
    yield shared
    (folder / "tenants.yaml").write_text(FILE)
    assert tokens(ask(shared, ACME))
    shared.until_idle()
    assert not any(word in shared.server.log.read_text() for word in ("Traceback", "key-", HEX_KEY))


def bearer(key):
    return {} if key is None else {"Authorization": f"Bearer {key}".strip()}


def post(rig, key, path, **fields):
    return rig.http.post(path, json=fields, headers=bearer(key))


def ask(rig, key, *arguments, **fields):
    return post(rig, key, "/v1/completions", **body(*arguments, **fields))


def listed(rig, key):
    response = rig.http.get("/v1/models", headers=bearer(key))
    return [card["id"] for card in response.json()["data"]] if response.is_success else 401


def routes(rig):
    paths = rig.http.get("/openapi.json", headers=bearer(STAFF)).json()["paths"]
    return [(method, path) for path, methods in paths.items() for method in methods]


@contextmanager
def opened(rig, key, fields, num_missing=0):
    """A request whose client leaves at the end of the block, perhaps with its body unsent."""
    text = json.dumps(fields)
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        "Expect: 100-continue\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(text) + num_missing}\r\n\r\n"
    )
    with socket.create_connection((rig.http.base_url.host, rig.http.base_url.port)) as connection:
        connection.sendall(head.encode())
        assert connection.recv(99).startswith(b"HTTP/1.1 100")  # It has its place.
        connection.sendall(text.encode())
        yield


def test_every_route_is_covered_here(rig):
    assert {
        path for _, path in routes(rig)
    } == OPEN | NAMELESS | ADMIN | ROLLOUTS | STORED | WITH_MODEL.keys()


@pytest.mark.parametrize("key", [None, "", "key-on", "KEY-ONE", key_digest(b"key-two"), "acme"])
def test_every_route_needs_a_key(rig, key):
    for method, path in [*routes(rig), ("get", "/openapi.json"), ("get", "/unknown")]:
        response = rig.http.request(method, path, json=WITH_MODEL.get(path), headers=bearer(key))
        assert response.status_code == (200 if path in OPEN else 401), path
    for path in ("/", "/page/main.js"):
        assert rig.http.get(path, headers=bearer(key)).status_code == 200


def test_a_key_may_come_in_either_header(rig):
    def adapter(**headers):
        response = rig.http.get("/v1/models", headers=headers)
        return response.json()["data"][1]["id"] if response.is_success else 401

    other = {"x-api-key": ACME}
    assert adapter(**other) == adapter(**other, **bearer("placeholder")) == "acme-a"
    assert adapter(**other, **bearer(RIVAL)) == "rival-a"
    assert adapter(**{"x-api-key": "key-on"}) == 401
    assert post(rig, None, "/v1/messages").json()["error"]["type"] == "authentication_error"


def test_a_key_that_reads_as_a_digest_is_told_so(rig):
    assert "text:KEY" in refusal(ask(rig, HEX_KEY), 401)
    assert "line 5: 64 hex digits" in rig.server.log.read_text()


def test_a_tenant_lists_only_its_own(rig):
    assert listed(rig, ACME) == ["base", "acme-a", "acme-b/run-1", "acme-broken"]
    assert listed(rig, RIVAL) == ["base", "rival-a", "rival-broken", "rival/run-1", "rival-loaded"]
    assert listed(rig, SMALL) == ["base"]
    assert {*listed(rig, STAFF)} == {*listed(rig, ACME), *listed(rig, RIVAL)}


@pytest.mark.parametrize("path", WITH_MODEL)
def test_anothers_adapter_looks_like_one_that_does_not_exist(rig, path):
    usual, status = WITH_MODEL[path], 400 if path == "/classify" else 200  # None has a head.
    for key, name in ((RIVAL, "rival-a"), (RIVAL, "rival-loaded"), (ACME, "acme-a"), (SMALL, None)):
        assert post(rig, key, path, **usual, model=name).status_code == status

    def answers(name):
        requests = [
            {"model": name} | fault
            for fault in (
                *({}, {"stream": True}, {"temperature": -1}, {"logit_bias": {"99999999": 1}}),
                *({"messages": [{"role": "user"}]}, {"chat_template": "{"}, {"tokens": [-1]}),
                {"lora_weights": {"acme-a": 1}},
            )
        ]
        if usual.keys() & {"max_tokens", "max_output_tokens"}:
            requests += [
                {"lora_weights": blend}
                for other in ({"acme-a": 1}, {"acme-broken": 1}, {"acme-x": 1}, {"acme-a": 1e39})
                for blend in ({name: 0.5} | other, other | {name: 0})
            ]
        responses = [post(rig, ACME, path, **usual | each) for each in requests]
        return [(r.status_code, [*r.headers], r.text.replace(name, "NAME")) for r in responses]

    missing = answers("acme-missing")
    assert missing[0][0] == 404
    assert all(status in (400, 404) for status, _, _ in missing)
    for name in ("rival-a", "rival-loaded", "rival-broken", "rival-missing"):
        assert answers(name) == missing


def test_anothers_card_looks_like_one_that_does_not_exist(rig):
    def card(key, name):
        response = rig.http.get(f"/v1/models/{name}", headers=bearer(key))
        return response.status_code, response.text.replace(name, "NAME")

    assert tokens(ask(rig, RIVAL, "rival-a"))
    pin = rig.http.get("/v1/models/rival-a", headers=bearer(RIVAL)).json()["digest"][:12]
    assert (missing := card(ACME, "acme-missing"))[0] == 404
    for name in ("rival-a", "rival/run-1", "rival-loaded", "rival-broken", f"rival-a@{pin}"):
        assert card(RIVAL, name)[0] == 200
        assert card(ACME, name) == missing
    header = {"X-Amzn-SageMaker-Adapter-Identifier": "rival-a"}
    refusal(rig.http.post("/invocations", json=CHAT, headers=bearer(ACME) | header), 404)


def test_no_other_spelling_reaches_anothers_adapter(rig, folder):
    for name in (
        *("acme-a/../rival-a", "acme-a/./../rival-a/", "acme-a\\..\\rival-a", "./rival-a"),
        *("rival-a/", "RIVAL-A", "ACME-A", "rival/run-1", "acme-*", f"{folder}/adapters/rival-a"),
    ):
        assert "does not exist" in refusal(ask(rig, ACME, name), 404)


def test_no_route_shows_a_path_or_anothers_name(rig, folder, tiny_model):
    assert tokens(ask(rig, RIVAL, "rival-a"))
    refusal(ask(rig, RIVAL, "rival-broken"), 400)
    texts = [refusal(ask(rig, ACME, "acme-broken"), 400)]
    texts += [rig.http.get(path, headers=bearer(ACME)).text for path in OPEN | NAMELESS]
    texts += [rig.http.get(path).text for path in OPEN]
    for secret in (str(folder), str(tiny_model), "rival"):
        assert not [text for text in texts if secret in text]
    assert "rival-a" in rig.http.get("/metrics", headers=bearer(STAFF)).text


def test_only_an_admin_loads_and_unloads(rig, folder):
    fields = {"lora_name": "acme-new", "lora_path": str(folder / "elsewhere")}
    for path in ADMIN:
        for spelling in (path, f"{path}%0A", f"{path}?a=b", path.replace("_", "%5F")):
            refusal(post(rig, ACME, spelling, **fields), 403)
        refusal(rig.http.post(path, content=b"[" * 999, headers=bearer(ACME)), 403)
    assert post(rig, STAFF, "/v1/load_lora_adapter", **fields).status_code == 200
    assert tokens(ask(rig, ACME, "acme-new")) == tokens(ask(rig, RIVAL, "rival-loaded"))
    assert post(rig, STAFF, "/v1/unload_lora_adapter", lora_name="acme-new").status_code == 200
    refusal(ask(rig, ACME, "acme-new"), 404)


def test_only_an_admin_pushes_lists_and_rolls_back(rig):
    for method, path in routes(rig):
        for spelling in (path, f"{path}%0A", path.replace("_", "%5F")) if path in ROLLOUTS else ():
            fields = {"lora_name": "acme-a"}
            sent = rig.http.request(
                method, spelling, params=fields, json=fields, headers=bearer(ACME)
            )
            assert "admin" in refusal(sent, 403)


def test_tenants_share_no_cached_prefix_though_a_key_changes_hands(rig, folder):
    def cached(key, **fields):
        usage = ask(rig, key, prompt=[*range(100, 150)], **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in (ACME, RIVAL, ACME, RIVAL)] == [0, 0, 48, 48]
    assert cached(STAFF, cache_salt=key_digest(ACME.encode())) == 0
    (folder / "tenants.yaml").write_text(FILE.replace("acme:", "successor:"))
    assert cached(ACME) == 0


def test_past_its_limit_a_tenant_gets_429_and_no_other_does(rig, folder):
    with rig.pulled("slow"), opened(rig, SMALL, body(max_tokens=LONG, stream=True)):
        rig.until_load(1)
        for path, fields in WITH_MODEL.items():
            response = post(rig, SMALL, path, **fields)
            assert "max_concurrent_requests is 1" in refusal(response, 429)
            assert response.headers["retry-after"] == "1"
        assert listed(rig, SMALL) == ["base"]
        assert tokens(ask(rig, ACME, max_tokens=1))
        (folder / "tenants.yaml").write_text(FILE.replace(SMALL, "key-next"))
        refusal(ask(rig, "key-next"), 429)
    until(lambda: ask(rig, "key-next").is_success)


def test_every_way_out_gives_the_place_back(rig):
    for status, fields in [
        *((200, {}), (200, {"stream": True}), (404, {"model": "none"}), (400, {"n": 0})),
        *((400, {"prompt": []}), (400, {"stop": json.loads("[" * 200 + "]" * 200)})),
    ] * 2:
        assert ask(rig, SMALL, **fields).status_code == status
    for num_missing in (0, 1):
        with rig.pulled("slow"), opened(rig, SMALL, body(max_tokens=LONG), num_missing):
            refusal(ask(rig, SMALL), 429)
        until(lambda: ask(rig, SMALL).is_success)


def test_a_change_holds_from_the_next_request_and_ends_none_that_runs(rig, folder):
    path, usual = folder / "tenants.yaml", tokens(ask(rig, ACME, "acme-a", 100))
    with ThreadPoolExecutor(1) as pool, rig.pulled("slow"):
        running = pool.submit(ask, rig, ACME, "acme-a", 100)
        rig.until_load(1)
        before = path.stat()
        path.write_text(FILE.replace(ACME, "key-new"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert listed(rig, ACME) == 401
        assert "acme-a" in listed(rig, "key-new")
    assert tokens(running.result()) == usual
    path.write_text("tenants: {}")
    assert [listed(rig, key) for key in (None, ACME, STAFF)] == [401] * 3


def test_a_bad_version_is_logged_unasked_and_keeps_the_old(rig, folder):
    (folder / "tenants.yaml").write_text(FILE.replace("admin:", "admn:"))
    until(lambda: "line 4, column 47: a tenant has no such field" in rig.server.log.read_text())
    assert (listed(rig, SMALL), listed(rig, None)) == (["base"], 401)
