"""A Ray that runs the example's config, and commands that join it. The last test kills it."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.cluster.namespace import namespace
from tests.cluster.rig import (
    KEY,
    MEMBER,
    MULTIGRAFT,
    PROMPT,
    STRANGER,
    TOKEN,
    Cluster,
    finished,
    started,
    until,
)

EXAMPLE = Path(__file__).parents[2] / "examples/autoscale.yaml"
JOIN = ("--ray-address", "auto", "--num-threads", 1)
ASK_RAY = """
import os, ray
from ray import serve
from multigraft.cluster.wire import RelayedRequest
ray.init("auto")
for job in ray._private.state.jobs():
    if job["DriverPid"] != os.getpid():
        print("job:", job["Entrypoint"])
running = ray.get(serve.context._get_global_client()._controller._all_running_replicas.remote())
print("ports:", {replica.port for replicas in running.values() for replica in replicas})
handle = serve.get_deployment_handle("Replica", "multigraft")
scope = {"type": "http", "method": "GET", "path": "/v1/models", "query_string": b"", "headers": []}
respond = handle.options(method_name="respond", stream=True)
[chunk] = respond.remote(RelayedRequest(scope, b""))
print("status:", chunk.start["status"])
"""


@pytest.fixture(scope="module")
def cluster(tiny_model, tenants, tmp_path_factory):
    config = yaml.safe_load(EXAMPLE.read_text())
    [app] = config["applications"]
    app["route_prefix"] = "/llm"
    app["args"] |= {"model": str(tiny_model), "adapter_dir": str(tenants), "num_threads": 1}
    app["args"] |= {"api_key": KEY, "allow_adapter_updates": True}
    app["deployments"][1]["autoscaling_config"] |= {
        "max_replicas": 2,
        "target_ongoing_requests": 1,
        "upscale_delay_s": 0,
        "metrics_interval_s": 0.5,
        "look_back_period_s": 1,
    }
    (path := tmp_path_factory.mktemp("config") / "config.json").write_text(json.dumps(config))
    command = [sys.executable, Path(__file__).with_name("deploy.py"), path]
    with namespace() as space, started(space, *command, RAY_AUTH_TOKEN=TOKEN) as running:
        yield Cluster(space, *running, prefix="/llm")


def test_load_adds_a_replica_that_has_the_names_through_either_ingress(cluster, tenants, alone):
    assert cluster.http.get("/health", headers={"Authorization": ""}).status_code == 200
    assert cluster.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401
    assert cluster.http.get("/page/figures.js").status_code == 200
    cluster.post("/v1/load_lora_adapter", lora_name="mine", lora_path=f"{tenants}/t4")
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(cluster.stream(n=32))
        until(lambda: len(cluster.running()) == 2)
    until(lambda: cluster.running() == [0, 0])
    with cluster.everywhere(), ThreadPoolExecutor(32) as pool:
        assert {*pool.map(cluster.text, ["mine"] * 64)} == {alone("t4")}


def test_several_ingresses_store_no_response_and_say_so(cluster):
    body = {"input": "Hi", "max_output_tokens": 1}
    first = cluster.post("/v1/responses", **body).json()
    assert first["store"] is False
    refused = cluster.post("/v1/responses", previous_response_id=first["id"], **body)
    assert refused.status_code == 400
    assert "several ingresses" in refused.json()["error"]["message"]


def test_a_batch_runs_over_replicas_and_removes_them(cluster, tiny_model, tenants, alone, tmp_path):
    names = [f"t{index}" for index in range(12)]
    body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0}
    lines = [{"custom_id": n, "url": "/v1/completions", "body": body | {"model": n}} for n in names]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    before = cluster.replicas()
    flags = ["-i", tmp_path / "in", "-o", tmp_path / "out", "--adapter-dir", tenants]
    command = [*MULTIGRAFT, "batch", *flags, "--model", tiny_model, "--replicas", 2, *JOIN]
    with started(cluster.space, *command, "--hf-token", "hf_secret", **MEMBER) as (process, _):
        until(lambda: len(cluster.replicas() - before) == 2 or process.poll())
        assert cluster.space.processes()[process.pid].strip() == "multigraft batch"
        assert process.wait(200) == 0
    answers = [json.loads(line)["response"]["body"] for line in (tmp_path / "out").open()]
    assert [answer["choices"][0]["text"] for answer in answers] == [*map(alone, names)]
    until(lambda: cluster.replicas() <= before)
    assert cluster.text("t0") == alone("t0")

    # Ray shows no secret of that job, and the config's replicas offer no way round their key.
    status, log = finished(cluster.space, sys.executable, "-c", ASK_RAY, **MEMBER)
    assert status == 0, log
    assert "job: multigraft batch\n" in log
    assert "hf_secret" not in log
    assert "ports: {None}" in log
    assert "status: 401" in log


def test_a_start_up_error_is_one_line(cluster, tiny_model, tmp_path):
    flags = ["--port", 0, "--lora-modules", f"bad={tmp_path}", *JOIN]
    status, log = finished(cluster.space, *MULTIGRAFT, "serve", tiny_model, *flags, **MEMBER)
    assert status == 1
    [line] = log.splitlines()
    assert line.startswith("error: --lora-modules bad: ")
    assert "adapter_config.json" in line


def test_a_command_without_the_token_cannot_join(cluster, tiny_model):
    command = [*MULTIGRAFT, "serve", tiny_model, "--port", 0, *JOIN]
    status, log = finished(cluster.space, *command, **STRANGER, RAY_AUTH_MODE="disabled")
    assert status == 1
    assert "error: cannot join Ray" in log
    assert "token" in log


def test_ray_keeps_to_loopback_and_sigkill_leaves_nothing(cluster):
    assert 8000 in [port for _, port in cluster.space.listeners()]
    cluster.check_loopback()
    cluster.process.kill()
    until(lambda: not cluster.space.processes(), 90)
