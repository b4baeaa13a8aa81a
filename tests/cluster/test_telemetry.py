"""The log and the traces of a server with replicas."""

import json
import sys
from pathlib import Path

from tests.cluster.namespace import namespace
from tests.cluster.rig import MULTIGRAFT, PROMPT, Cluster, started, until
from tests.server.telemetry.collector import PROMPTLY

COLLECT = """
import json, time
from tests.server.telemetry.collector import attributes, grpc_collector
with grpc_collector() as collector:
    print(collector.url, flush=True)
    while True:
        time.sleep(0.05)
        while collector.spans:
            print(json.dumps(attributes(collector.spans.pop(0)), default=str), flush=True)
"""


def test_every_line_is_an_object_and_each_request_has_one_span(tiny_model, tenants):
    root = str(Path(__file__).parents[2])
    with (
        namespace() as space,
        started(space, sys.executable, "-c", COLLECT, PYTHONPATH=root) as (_, spans),
    ):
        flags = ["--replicas", 1, "--num-threads", 1, "--adapter-dir", tenants]
        flags += ["--log-format", "json", "--otlp-traces-endpoint", until(spans.read_text).strip()]
        with started(space, *MULTIGRAFT, "serve", tiny_model, *flags, **PROMPTLY) as running:
            cluster = Cluster(space, *running)
            digest = cluster.post(model="t1", prompt=PROMPT).json()["system_fingerprint"]
            cluster.post(model="t2", prompt="a secret", max_tokens="a secret")
            until(
                lambda: spans.read_text().count("\n") == 3 and '"load"' in cluster.log.read_text()
            )
            cluster.process.terminate()
            cluster.process.wait(100)
            log = cluster.log.read_text()
        good, bad = map(json.loads, spans.read_text().splitlines()[1:])
    assert (good["multigraft.digest"], bad["multigraft.adapter"]) == (digest, "t2")
    assert good["gen_ai.latency.time_to_first_token"] > 0
    lines = [*map(json.loads, log.splitlines())]
    [load] = [line for line in lines if line.get("event") == "load"]
    assert (load["adapter"], load["digest"], load["replica"]) == ("t1", digest, 0)
    requests = [line for line in lines if line.get("event") == "request"]
    assert [(line["model"], line["status"]) for line in requests] == [("t1", 200), ("t2", 400)]
    assert "secret" not in log
