"""The metrics, the log line and `usage` give the same tokens, however a request ends."""

import ast
import json
import re
import socket
import time
from collections import Counter
from contextlib import contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from multigraft.engine.token_counts import TokenCounts
from multigraft.server.billing import Bill
from multigraft.server.telemetry.metrics.families import MAX_ADAPTERS
from multigraft.server.telemetry.metrics.ledger import Ledger
from tests.server.rig import LONG, body, events, refusal, rigged, until

TENANTS = """
tenants:
  acme: {keys: [acme], adapters: ["*"], max_concurrent_requests: 1}
  bolt: {keys: [bolt], adapters: ["*"]}
  staff: {keys: [staff], adapters: ["*"], admin: true}
"""
QUEUE = 16
ALIKE = ["x\x1b", "x\\x1b", "(other)", "\\x28other)", "a b", "a  b", "a' tenant='acme"]
KINDS = {"prompt": "prompt", "cached": "cached", "generation": "completion"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model, make_adapter):
    folder, adapter = tmp_path_factory.mktemp("adapters"), make_adapter(tiny_model)
    for name in ("sql", "json"):
        (folder / name).symlink_to(adapter)
    return folder


@pytest.fixture(scope="module")
def rig(tiny_model, folder, tmp_path_factory):
    (tenants := tmp_path_factory.mktemp("billing") / "tenants.yaml").write_text(TENANTS)
    flags = "--adapter-dir", folder, "--tenants", tenants, "--scheduling-policy", "priority"
    flags += "--max-num-queued-reqs", QUEUE
    flags += "--lora-modules", *(json.dumps({"name": e, "path": f"{folder}/sql"}) for e in ALIKE)
    with rigged(tiny_model, *flags) as rig:
        rig.http.headers.update(key("staff"))
        yield rig


def key(tenant):
    return {"Authorization": f"Bearer {tenant}"}


def ask(rig, tenant, *arguments, headers=(), **fields):
    headers = key(tenant) | dict(headers)
    return rig.http.post("/v1/completions", json=body(*arguments, **fields), headers=headers)


@contextmanager
def abandoned(rig, tenant, **fields):
    """A request whose client leaves at the end of the block."""
    text, address = json.dumps(body(**fields)), rig.http.base_url
    head = f"Host: localhost\r\nAuthorization: Bearer {tenant}\r\nContent-Type: application/json"
    with socket.create_connection((address.host, address.port)) as connection:
        head += f"\r\nContent-Length: {len(text)}"
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{text}".encode())
        yield


def measured(rig, owner="tenant", **labels):
    families = text_string_to_metric_families(rig.http.get("/metrics").text)
    counts = Counter()
    for sample in (sample for family in families for sample in family.samples):
        found = re.fullmatch(rf"multigraft:{owner}_(\w+)_tokens_total", sample.name)
        if found and sample.labels.items() >= labels.items():
            counts[KINDS[found[1]]] += sample.value
    return counts


def request_lines(rig):
    return re.findall(r"POST '/v1/completions' .*\n", rig.server.log.read_text())


@contextmanager
def billed(rig, tenant, *statuses):
    """Yields the tokens of the block's requests, once their lines are seen to match the metrics."""
    rig.http.get(mark := f"/{time.time()}")
    until(lambda: mark in rig.server.log.read_text())
    start, before, counts = len(request_lines(rig)), measured(rig, tenant=tenant), Counter()
    yield counts
    until(lambda: len(request_lines(rig)) == start + len(statuses))
    for line, status in zip(request_lines(rig)[start:], statuses, strict=True):
        assert re.match(rf"\S+ \S+ {status} \S+ tenant='{tenant}'", line)
        counts.update({kind: int(n) for kind, n in re.findall(r" (\w+)_tokens=(\d+)", line)})
    rig.until_idle()
    assert measured(rig, tenant=tenant) - before == counts


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 5])
def test_usage_is_what_is_billed(rig, stream, max_tokens):
    fields = {"prompt": [[7] * 40, [8] * 3], "n": 2, "echo": True, "stream": stream}
    fields |= {"stream_options": {"include_usage": True}} if stream else {}
    ask(rig, "bolt", "sql", prompt=[7] * 40)
    before, total = measured(rig, "adapter", adapter="sql", tenant="bolt"), vllm_totals(rig)
    with billed(rig, "bolt", 200) as counts:
        response = ask(rig, "bolt", "sql", max_tokens, **fields)
    usage = (events(response)[-1] if stream else response.json())["usage"]
    assert counts == {"prompt": 43, "cached": 32, "completion": 4 * max_tokens}
    assert counts == {
        "prompt": usage["prompt_tokens"],
        "cached": usage["prompt_tokens_details"]["cached_tokens"],
        "completion": usage["completion_tokens"],
    }
    assert measured(rig, "adapter", adapter="sql", tenant="bolt") - before == counts
    assert vllm_totals(rig) - total == counts


def vllm_totals(rig):
    names = {"prompt": "prompt_tokens", "cached": "prefix_cache_hits"}
    names["completion"] = "generation_tokens"
    return Counter({kind: rig.metric(f"vllm:{name}_total") for kind, name in names.items()})


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_and_one_that_is_refused(rig, stream):
    before = measured(rig, tenant="acme")["completion"]
    with (
        billed(rig, "acme", 429, 499) as counts,
        rig.pulled("slow"),
        abandoned(rig, "acme", prompt=[5] * 9, max_tokens=LONG, stream=stream),
    ):
        until(lambda: measured(rig, tenant="acme")["completion"] >= before + 3)
        refusal(ask(rig, "acme"), 429)
    assert counts["prompt"] == 9
    assert 3 <= counts["completion"] < LONG


def test_a_prompt_that_has_started_counts_without_any_output(rig):
    with billed(rig, "bolt", 499) as counts, rig.pulled("stall"):
        before = len(request_lines(rig))
        with abandoned(rig, "bolt", prompt=[9] * 400):
            rig.reach("stall")
        until(lambda: len(request_lines(rig)) > before)
    assert counts == {"prompt": 400, "cached": 0, "completion": 0}


def test_a_failed_prompt_counts_and_a_refused_one_does_not(rig):
    with billed(rig, "bolt", 400, 500) as counts:
        refusal(ask(rig, "bolt", prompt=[3] * 5, temperature=-1), 400)
        refusal(ask(rig, "bolt", prompt=[3] * 6, lora_weights={"sql": 3e38}), 500)
    assert counts == {"prompt": 6, "cached": 0, "completion": 0}


def test_a_blend_counts_once_for_its_tenant_and_for_each_adapter(rig):
    with billed(rig, "bolt", 200) as counts:
        ask(rig, "bolt", prompt=[3] * 5, lora_weights={"sql": 0.5, "json": 0.5})
    assert +counts == measured(rig, "adapter", adapter="json") == Counter(prompt=5, completion=8)
    assert " lora_weights='sql','json' digest=" in request_lines(rig)[-1]


def test_names_stay_apart(rig):
    def labels():
        return {
            s.labels["adapter"] for s in rig.server.samples("multigraft:adapter_requests_total")
        }

    before = labels() | {"(other)"}
    with billed(rig, "bolt", *[200] * len(ALIKE)):
        for name in ALIKE:
            ask(rig, "bolt", name, 1)
    assert len(labels() - before) == len(ALIKE)
    lines = request_lines(rig)[-len(ALIKE) :]
    assert [ast.literal_eval(re.search("model=(.*) prompt_", e)[1]) for e in lines] == ALIKE
    assert [line.count(" tenant=") for line in lines] == [1] * len(ALIKE)


@pytest.mark.parametrize("tenant", ["bolt", "nobody"])
def test_only_an_admin_reads_names(rig, tenant):
    ask(rig, "bolt", "sql")
    assert {"bolt", "sql"} <= {*re.findall('="(.*?)"', rig.http.get("/metrics").text)}
    text = rig.http.get("/metrics", headers=key(tenant)).text
    assert {*re.findall(r'\b(?:tenant|adapter)="(.*?)"', text)} == {"(other)"}
    assert not re.search("acme|bolt|staff|sql", text)


def test_a_full_queue_s_refusal_names_its_tenant(rig):
    with (
        billed(rig, "bolt", 503, 499),
        rig.pulled("slow"),
        abandoned(rig, "bolt", max_tokens=LONG, n=QUEUE),
    ):
        until(lambda: rig.load()[0])
        refusal(ask(rig, "bolt"), 503)


def test_the_priority_header_overrides_the_body(rig):
    assert "priority" in refusal(ask(rig, "bolt", priority="high"), 400)
    assert ask(rig, "bolt", priority="high", headers={"X-Vllm-Priority": "-1"}).status_code == 200
    assert ask(rig, "bolt", priority=1, headers={"X-Vllm-Priority": "high"}).status_code == 200


def test_each_tenant_has_its_own_limit_on_adapters_and_none_is_folded():
    ledger = Ledger()
    wanted = [("a", str(n)) for n in range(MAX_ADAPTERS + 2)]
    wanted += [(f"tenant {n}", "own") for n in range(MAX_ADAPTERS + 2)]
    for tenant, adapter in wanted:
        with ledger.counting(Bill("id", adapter), tenant, [adapter], TokenCounts(prompt=3)):
            pass
    by_tenant, by_adapter = ledger.totals()
    assert {tenant for tenant, _ in by_tenant} == {tenant for tenant, _ in wanted}
    assert {tenant for tenant, adapter, _ in by_adapter if adapter is None} == {"a"}
    assert by_adapter["a", None, "prompt"] == 6
    assert by_tenant["a", "prompt"] == 3 * (MAX_ADAPTERS + 2)
