"""`multigraft serve --replicas 2`, on a Ray of its own. The last test stops it."""

import json
import os
import re
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from multigraft import LLM
from tests.cluster.namespace import namespace
from tests.cluster.rig import (
    KEY,
    LONG,
    MEMBER,
    MULTIGRAFT,
    PROMPT,
    TOKEN,
    Cluster,
    finished,
    started,
    until,
)
from tests.pooling.making import classifier

ROOM = 4
CHAT = [{"role": "user", "content": PROMPT}]
ORIGIN = "https://app.example.com"
HITS = "multigraft:adapter_cache_hits_total"
STOP_AN_ENGINE = """
import ray
ray.init("auto")
[found, _] = [a for a in ray.util.list_named_actors(True) if "#Replica#" in a["name"]]
stop = lambda _: ray.serve.get_replica_context().servable_object._service.engine.close()
ray.get(ray.get_actor(**found).__ray_call__.remote(stop))
"""
FIND_THE_TOKEN = """
import ray
from ray import serve
ray.init("auto")
[found, _] = [a for a in ray.util.list_named_actors(True) if "#Replica#" in a["name"]]
read = lambda _: ray.serve.get_replica_context().servable_object._service.engine.config.hf_token
assert ray.get(ray.get_actor(**found).__ray_call__.remote(read)) == "hf_mine"
[app] = serve.status().applications
info, _ = serve.context._get_global_client().get_deployment_info("Replica", app)
assert info.replica_config.init_args[0].hf_token is None
"""
TENANTS = f"""
tenants:
  staff: {{keys: [{KEY}], adapters: ["*"], admin: true}}
  acme: {{keys: [other], adapters: [first, t3], max_concurrent_requests: 2}}
"""


@pytest.fixture(scope="module")
def cluster(tiny_model, tenants):
    (file := tenants / "tenants.yaml").write_text(TENANTS)
    flags = [
        *("--replicas", 2, "--num-threads", 1, "--max-cpu-loras", ROOM, "--seed", 0),
        *("--adapter-dir", tenants, "--lora-modules", f"first={tenants}/t1"),
        *("--tenants", file, "--hf-token", "hf_mine"),
        *("--served-model-name", "base", "--shutdown-timeout", 1, "--dtype", "float16"),
        *("--allow-adapter-updates", "--generate-route"),
        *("--root-path", "/llm", "--allowed-origins", ORIGIN, "--enable-request-id-headers"),
    ]
    command = [*MULTIGRAFT, "serve", tiny_model, *flags]
    with namespace() as space, started(space, *command, RAY_AUTH_TOKEN=TOKEN) as running:
        yield Cluster(space, *running)


@pytest.fixture(autouse=True)
def idle(cluster):
    until(lambda: cluster.running() == [0, 0])


def at_once(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return [*pool.map(work, items)]


def test_answers_equal_one_engines(cluster, alone):
    names = [None, *(f"t{index}" for index in range(12))]
    with cluster.everywhere():
        assert at_once(cluster.text, names) == [*map(alone, names)]
    assert len({*map(alone, names)}) == len(names)
    options = {"max_tokens": 200, "temperature": 0, "extra_body": {"ignore_eos": True}}
    chunks = cluster.openai.completions.create(model="t3", prompt=PROMPT, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == alone("t3", 200)
    until(lambda: "model='t3' prompt_tokens=4 completion_tokens=200" in cluster.log.read_text())


def test_classes_and_embeddings_equal_one_engines(cluster, tiny_model, tenants, tmp_path):
    path = classifier(tiny_model, tmp_path / "router", ["billing", "bug"]).path
    with LLM(tiny_model, num_threads=1) as llm:
        [classified] = llm.classify(PROMPT, lora_request=path, use_tqdm=False)
        [embedded] = llm.embed(PROMPT, lora_request=tenants / "t3", use_tqdm=False)

    def probs(model):
        return cluster.post("/classify", model=model, input=PROMPT).json()["data"][0]["probs"]

    cluster.post("/v1/load_lora_adapter", lora_name="router", lora_path=str(path))
    try:
        assert at_once(probs, ["router"] * 24) == [classified.outputs.probs] * 24
        assert cluster.text("router") == 400
    finally:
        cluster.post("/v1/unload_lora_adapter", lora_name="router")
    answer = cluster.openai.embeddings.create(model="t3", input=[PROMPT] * 512)  # in many pieces
    assert [each.embedding for each in answer.data] == [embedded.outputs.embedding] * 512
    until(lambda: "model='t3' prompt_tokens=2048 completion_tokens=0" in cluster.log.read_text())


def test_the_ingress_serves_proxies_and_browsers(cluster, alone):
    fields = {"prompt": PROMPT, "max_tokens": 200, "temperature": 0, "ignore_eos": True}
    headers = {"Origin": ORIGIN, "X-Amzn-SageMaker-Adapter-Identifier": "t3"}
    response = cluster.http.post(
        "/llm/invocations", json=fields | {"request_id": "mine"}, headers=headers
    )
    assert response.json()["choices"][0]["text"] == alone("t3", 200)
    assert response.json()["id"] == "cmpl-mine"
    assert response.headers.get_list("access-control-allow-origin") == [ORIGIN]
    assert len(response.headers.get_list("x-request-id")) == 1
    until(lambda: "request_id='mine' model='t3'" in cluster.log.read_text())
    assert cluster.http.get("/llm/llm/v1/models").status_code == 404
    assert cluster.openai.models.retrieve("t3").parent == "base"
    assert cluster.http.post("/ping", headers={"Authorization": ""}).status_code == 200
    until(lambda: cluster.http.get("/load").json() == {"server_load": 0})


def test_routes_and_errors_are_the_servers(cluster):
    until(lambda: "float16 runs as bfloat16" in cluster.log.read_text())
    assert len(cluster.openai.models.list().data) == 14
    assert cluster.post("/tokenize", prompt=PROMPT).json()["count"] == 4
    assert "default-src" in cluster.http.get("/").headers["content-security-policy"]
    assert "watchFigures" in cluster.http.get("/page/figures.js").text
    assert cluster.http.get("/health").status_code == 200
    json_type = {"Content-Type": "application/json"}
    for response, status, text in [
        (cluster.http.get("/v1/models", headers={"Authorization": "Bearer x"}), 401, "key"),
        (cluster.http.get("/nothing"), 404, "Not Found"),
        (cluster.post("/health"), 405, "Not Allowed"),
        (cluster.post(model="none", prompt="a"), 404, "does not exist"),
        (cluster.post(model=["t1"], prompt="a"), 400, "model"),
        (cluster.post(prompt="a " * 200_000, stream=True), 400, "1,024"),
        (cluster.http.post("/v1/completions", content=b"{", headers=json_type), 400, "JSON"),
        (cluster.http.post("/tokenize", content=rb'{"model": "\ud800"}'), 400, "JSON"),
    ]:
        assert response.status_code == status
        assert text in response.json()["error"]["message"]


def test_requests_go_where_their_adapter_is_loaded(cluster):
    """The adapters fit only if no replica has one that the other has, and others had to leave."""
    names = [f"t{index}" for index in range(2 * ROOM)]

    def all_hit():
        before = sum(cluster.metric(HITS).values())
        for name in names:
            cluster.text(name)
        return sum(cluster.metric(HITS).values()) - before == len(names)

    until(lambda: all_hit() and all_hit() and all_hit(), 30)


def test_a_hot_adapter_spreads_and_clients_that_leave_abort(cluster):
    with ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(cluster.stream(model="t0", n=32))
        until(lambda: sum(cluster.running()) == 6 * 32)
        assert min(cluster.running()) >= 2 * 32
    until(lambda: cluster.running() == [0, 0])
    with pytest.raises(Exception, match="timed out"):
        cluster.http.post("/v1/completions", json=LONG, timeout=1)
    until(lambda: " 499 " in re.findall("POST .*", cluster.log.read_text())[-1])
    until(lambda: cluster.running() == [0, 0])
    samples = cluster.http.get("/metrics").text.splitlines()
    aborted = [float(line.split()[-1]) for line in samples if "total{" in line and "abort" in line]
    assert sum(aborted) >= 6 * 32


def test_keys_share_no_cached_prefix_and_strangers_see_no_names(cluster):
    def cached(key):
        body = {"model": "first", "prompt": [*range(100, 150)], "max_tokens": 1}
        headers = {"Authorization": f"Bearer {key}"}
        usage = cluster.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with cluster.everywhere():
        at_once(cached, [KEY] * 16)
    assert (cached(KEY), cached("other")) == (48, 0)
    assert 'adapter="first"' in cluster.http.get("/metrics").text
    unnamed = cluster.http.get("/metrics", headers={"Authorization": ""}).text
    assert 'adapter="(other)"' in unnamed
    assert '"first"' not in unnamed


def test_the_ingress_counts_each_response_once(cluster):
    def counts():
        found = Counter()
        for family in text_string_to_metric_families(cluster.http.get("/metrics").text):
            if family.name in ("multigraft:responses", "multigraft:adapter_errors"):
                for _, labels, value, *_ in family.samples:
                    found[labels.get("adapter"), labels["status"]] += value
        return found

    before = counts()
    cluster.http.post("/v1/completions", json={}, headers={"Authorization": ""})
    cluster.post(model="first", prompt="a", max_tokens=1)
    cluster.post(model="first", prompt="a", max_tokens="many")
    until(lambda: (counts() - before)["first", "400"])
    wanted = [(None, "401"), (None, "200"), (None, "400"), ("first", "400")]
    assert counts() - before == Counter(wanted)


def test_the_ingress_holds_a_tenant_to_the_file_on_every_replica(cluster, tenants, alone):
    acme = {"Authorization": "Bearer other", "Caller": "staff"}

    def post(path="/v1/completions", **body):
        return cluster.http.post(path, json=body, headers=acme)

    cards = cluster.http.get("/v1/models", headers=acme).json()["data"]
    assert {card["id"] for card in cards} == {"base", "first", "t3"}
    answer = post(model="t3", prompt=PROMPT, max_tokens=8, temperature=0).json()
    assert answer["choices"][0]["text"] == alone("t3")
    hidden, missing = post(model="t4", prompt="a"), cluster.post(model="t44", prompt="a")
    assert (hidden.status_code, hidden.text) == (404, missing.text.replace("t44", "t4"))
    assert post("/v1/unload_lora_adapter", lora_name="first").status_code == 403
    assert '"t3"' in cluster.http.get("/metrics").text
    assert '"t3"' not in cluster.http.get("/metrics", headers=acme).text

    with ExitStack() as stack:
        for _ in range(2):
            body = LONG | {"stream": True}
            stack.enter_context(
                cluster.http.stream("POST", "/v1/completions", json=body, headers=acme)
            )
        until(lambda: cluster.running() == [128, 128])
        assert post(prompt="a").status_code == 429
    until(lambda: post(prompt="a").is_success)

    # A client that leaves before any answer is still billed in the log.
    with pytest.raises(Exception, match="timed out"):
        cluster.http.post("/v1/completions", json=LONG | {"model": "t3"}, headers=acme, timeout=2)
    line = r" 499 .* tenant='acme' .* model='t3' prompt_tokens=4 completion_tokens=[1-9]"
    until(lambda: re.search(line, cluster.log.read_text()), 20)

    (tenants / "tenants.yaml").write_text(TENANTS.replace("other", "newer"))
    assert post(prompt="a").status_code == 401
    (tenants / "tenants.yaml").write_text(TENANTS)


def test_a_stored_response_goes_on_at_any_replica_and_only_for_its_tenant(cluster):
    responses = cluster.openai.responses
    fields = {"model": "t2", "max_output_tokens": 8, "temperature": 0}
    *_, last = responses.create(input="Hi", stream=True, **fields)
    first, question = last.response, {"role": "user", "content": "Hi"}
    assert responses.retrieve(first.id) == first
    sent = responses.create(input=[question, *first.output, question], store=False, **fields)

    def go_on(number):
        items = [question, {"id": first.output[0].id}, question]
        own = {"input": "Hi", "previous_response_id": first.id} if number % 2 else {"input": items}
        answer = responses.create(**own, **fields)
        return answer.output_text, answer.usage.input_tokens

    with cluster.everywhere():
        assert {*at_once(go_on, range(24))} == {(sent.output_text, sent.usage.input_tokens)}
    again = {"input": "Hi", "previous_response_id": first.id}
    assert responses.input_tokens.count(model="t2", **again).input_tokens == sent.usage.input_tokens
    until(lambda: f"id={first.id} " in cluster.log.read_text(), 20)

    acme = {"Authorization": "Bearer other"}
    assert cluster.http.post("/v1/responses", json=again, headers=acme).status_code == 400
    assert cluster.http.get(f"/v1/responses/{first.id}", headers=acme).status_code == 404
    assert cluster.http.get(f"/v1/responses/{sent.id}").status_code == 404
    responses.delete(first.id)
    assert "was deleted" in cluster.post("/v1/responses", **again).json()["error"]["message"]


def test_replicas_with_a_seed_draw_different_samples(cluster):
    body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 2}
    texts = at_once(lambda _: cluster.post(**body).json()["choices"][0]["text"], range(32))
    assert len({*texts}) == 32


def test_one_of_several_loads_of_a_name_wins_on_every_replica(cluster, tenants, alone):
    def load(index, **more):
        path = f"{tenants}/t{index}"
        return cluster.post("/v1/load_lora_adapter", lora_name="mine", lora_path=path, **more)

    statuses = [response.status_code for response in at_once(load, range(6))]
    assert sorted(statuses) == [200] + [400] * 5
    with cluster.everywhere():
        assert {*at_once(cluster.text, ["mine"] * 24)} == {alone(f"t{statuses.index(200)}")}
    assert load(99, load_inplace=True).status_code == 400
    assert load(11, load_inplace=True).status_code == 200
    assert {*at_once(cluster.text, ["mine"] * 24)} == {alone("t11")}
    assert cluster.text("first") == alone("t1")
    assert cluster.post("/v1/unload_lora_adapter", lora_name="first").status_code == 200
    assert cluster.post("/v1/unload_lora_adapter", lora_name="first").status_code == 404
    assert {*at_once(cluster.text, ["first"] * 24)} == {404}


def test_a_killed_replica_hangs_no_client_and_its_successor_has_the_names(cluster, tenants, alone):
    cluster.post("/v1/load_lora_adapter", lora_name="kept", lora_path=f"{tenants}/t5")
    cluster.post("/v1/unload_lora_adapter", lora_name="first")
    body = {"prompt": PROMPT, "max_tokens": 300, "temperature": 0, "ignore_eos": True}
    with ThreadPoolExecutor(4) as pool, ExitStack() as stack:
        streams = [stack.enter_context(cluster.stream()) for _ in range(2)]
        endings = [pool.submit(lambda s: [*filter(None, s.iter_lines())][-2:], s) for s in streams]
        wholes = [pool.submit(cluster.post, **body) for _ in range(2)]
        until(lambda: cluster.running() == [129, 129])
        os.kill(victim := min(cluster.replicas()), signal.SIGKILL)

        [broken] = until(lambda: [each for each in endings if each.done()])
        error, done = broken.result()
        assert json.loads(error.removeprefix("data: "))["error"]["code"] == 503
        assert done == "data: [DONE]"
        assert cluster.http.get("/health").status_code == 200
        texts = [whole.result().json()["choices"][0]["text"] for whole in wholes]
        assert texts == [alone(None, 300)] * 2
    until(lambda: cluster.running() == [0, 0])
    assert victim not in cluster.replicas()
    with cluster.everywhere():
        assert {*at_once(cluster.text, ["kept"] * 24)} == {alone("t5")}
    assert {*at_once(cluster.text, ["first"] * 24)} == {404}


def test_a_push_and_a_rollback_reach_every_replica(cluster, tenants, alone):
    def push(source, names=("adapter_config.json", "adapter_model.safetensors"), **options):
        files = [("file", (name, (tenants / source / name).read_bytes())) for name in names]
        return cluster.http.put("/v1/push_lora_adapter?lora_name=pushed", files=files, **options)

    def everyones(model):
        with cluster.everywhere():
            return {*at_once(cluster.text, [model] * 24)}

    assert push("t6").status_code == 200
    assert everyones("pushed") == {alone("t6")}
    newer = push("t7").json()["model"]
    assert everyones("pushed") == {alone("t7")}
    assert cluster.post("/v1/rollback_lora_adapter", lora_name="pushed").status_code == 200
    assert push("t8", headers={"Authorization": "Bearer other"}).status_code == 403
    assert "no weights" in push("t8", ["adapter_config.json"]).text
    assert everyones("pushed") == {alone("t6")}
    assert everyones(newer) == {alone("t7")}
    listed = cluster.http.get("/v1/lora_adapter_versions?lora_name=pushed").json()["versions"]
    assert [each["is_current"] for each in listed] == [False, True]
    until(lambda: not [*tenants.glob(".versions/.uploads/*")])


def test_anthropics_client_gets_a_chats_answer_and_its_own_errors(cluster):
    transport = httpx2.HTTPTransport(uds=str(cluster.space.folder / "8000"))
    client = anthropic.Anthropic(
        base_url="http://localhost",
        api_key="other",
        http_client=httpx2.Client(transport=transport),
        max_retries=0,
    )
    fields = {"model": "t3", "messages": CHAT, "max_tokens": 8, "extra_body": {"seed": 0}}
    chat = cluster.openai.chat.completions.create(**fields)
    with client.messages.stream(**fields) as stream:
        assert stream.get_final_text() == chat.choices[0].message.content
    count = client.messages.count_tokens(model="t3", messages=CHAT)
    assert count.input_tokens == chat.usage.prompt_tokens
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(**fields | {"model": "t4"})  # another tenant's
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.create(**fields)
    until(lambda: re.search("'/v1/messages' 404.*NotFoundError", cluster.log.read_text()))


def test_an_unhealthy_replica_is_passed_over_and_replaced(cluster, alone):
    before = cluster.replicas()
    status, _ = finished(cluster.space, sys.executable, "-c", STOP_AN_ENGINE, **MEMBER)
    assert status == 0
    assert {*at_once(cluster.text, ["t2"] * 16)} == {alone("t2")}
    until(lambda: len(cluster.replicas() - before) == 1 and cluster.running() == [0, 0])
    assert len(cluster.replicas() & before) == 1


def test_the_hub_token_reaches_replicas_outside_their_arguments(cluster):
    status, log = finished(cluster.space, sys.executable, "-c", FIND_THE_TOKEN, **MEMBER)
    assert status == 0, log


def test_ray_keeps_to_loopback(cluster):
    cluster.check_loopback()


def test_sigterm_ends_requests_and_leaves_nothing(cluster):
    with (
        cluster.stream("/generate", n=64) as stream,
        cluster.stream("/generate", n=64),  # so that neither replica is fast
        cluster.stream("/v1/messages", messages=CHAT, n=1) as message,
    ):
        cluster.process.terminate()
        *_, last = stream.iter_lines()
        *_, name, data = filter(None, message.iter_lines())
    assert (name, '"type":"overloaded_error"' in data) == ("event: error", True)
    assert "closed before" in json.loads(last)["error"]["message"]
    assert cluster.process.wait(60) == 0
    until(lambda: not cluster.space.processes(), 30)
    assert not [*cluster.space.folder.glob("multigraft-*")]
    assert "Traceback" not in cluster.log.read_text()
