"""What an operator sees of a real server."""

import json
import re
import secrets
import shutil
import time
from datetime import datetime

import pytest

from tests.server.rig import LONG, body, rigged, until
from tests.server.telemetry.collector import PROMPTLY, attributes, grpc_collector, http_collector

KEY, MARK = "key-of-acme", "zq7mark"
TENANTS = f"tenants:\n  acme: {{keys: [{KEY}], adapters: ['*'], admin: true}}\n"
PARENT = "b7ad6b7169203331"


@pytest.fixture(scope="module")
def collector():
    with grpc_collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def root(tiny_model, make_adapter, tmp_path_factory):
    root = tmp_path_factory.mktemp("seen")
    for seed, name in enumerate(["a", "b", "swapped", "cut"]):
        shutil.copytree(make_adapter(tiny_model, seed=seed % 2), root / name)
    (root / "tenants.yaml").write_text(TENANTS)
    return root


@pytest.fixture(scope="module")
def seen(tiny_model, root, collector):
    flags = ("--log-format", "json", "--otlp-traces-endpoint", collector.url)
    flags += ("--adapter-dir", root, "--max-cpu-loras", 1, "--tenants", root / "tenants.yaml")
    flags += ("--allow-adapter-updates", "--dtype", "float16")  # The dtype brings a warning.
    template = (
        "{{ raise_exception(messages[0].content | upper) if fails }}{{ messages }}{{ tools }}"
    )
    with rigged(tiny_model, *flags, "--chat-template", template, **PROMPTLY) as rig:
        rig.http.headers["Authorization"] = f"Bearer {KEY}"
        yield rig


def lines(rig, **wanted):
    """Every line must be an object with a time."""
    found = [json.loads(line) for line in rig.server.log.read_text().split("\n")[:-1]]
    assert all(
        abs(datetime.fromisoformat(x["time"]).timestamp() - time.time()) < 600 for x in found
    )
    return [line for line in found if wanted.items() <= line.items()]


def last(rig, **wanted):
    return until(lambda: lines(rig, **wanted))[-1]


def traced(rig, fields, flags="01", path="/v1/completions"):
    trace_id = secrets.token_hex(16)
    headers = {"traceparent": f"00-{trace_id}-{PARENT}-{flags}", "Content-Type": "application/json"}
    return rig.http.post(path, content=json.dumps(fields), headers=headers), trace_id


def test_a_request_has_a_line_and_a_span(seen, collector):
    _, unsampled = traced(seen, body("a"), flags="00")
    traced(seen, body("\ud800"))
    digest = seen.ask("a").json()["system_fingerprint"]
    response, trace_id = traced(seen, body(f"a@{digest[:8]}", prompt=[3] * 5, n=2))
    line = last(seen, id=response.json()["id"])
    expected = {"status": 200, "tenant": "acme", "digest": digest, "finish_reason": "length"}
    assert line.items() >= (expected | {"prompt_tokens": 5, "completion_tokens": 16}).items()
    span = collector.span(trace_id)
    assert (span.name, span.parent_span_id.hex()) == ("llm_request", PARENT)
    found = attributes(span)
    expected = {"multigraft.adapter": "a", "multigraft.digest": digest, "multigraft.tenant": "acme"}
    expected |= {"gen_ai.request.id": line["id"], "gen_ai.request.n": 2}
    assert found.items() >= (expected | {"gen_ai.usage.completion_tokens": 16}).items()
    assert 0 < found["gen_ai.latency.time_to_first_token"] < found["gen_ai.latency.e2e"]
    assert unsampled not in {each.trace_id.hex() for each in collector.spans}


@pytest.mark.parametrize(
    ("fields", "adapter", "reason"),
    [
        (body("b", max_tokens="many"), "b", "max_tokens: int_"),
        (body("b@abc"), "b", ""),
        (body("b", temperature=-1), "b", "temperature...; expected a finite number"),
        (body("b", prompt=["a"] * 9000), "b", "prompt holds ..."),
        (body("b", prompt=[3] * 9000), "b", "This model's maximum context length is 1,024 tokens"),
        (
            body("b", structured_outputs={"json": {"type": "array", "uniqueItems": True}}),
            "b",
            'structured_outputs.json cannot be used: "uniqueItems" cannot be enforced',
        ),
        (
            body("b", structured_outputs={"json": {"type": "strin"}}),
            "b",
            "structured_outputs.json cannot be used: failed to compile JSON schema: Invalid type",
        ),
        (
            body("b", structured_outputs={"regex": "(a"}),
            "b",
            "structured_outputs.regex cannot be used: invalid regex",
        ),
        (body("junk", max_tokens="many"), None, "max_tokens: int_"),
    ],
)
def test_a_refusal_has_its_reason_and_its_adapter(seen, collector, fields, adapter, reason):
    before = len(lines(seen, model=fields["model"]))
    response, trace_id = traced(seen, fields)
    span = collector.span(trace_id)
    line = until(lambda: lines(seen, model=fields["model"])[before:])[-1]
    assert (line["status"], line["error"]) == (
        response.status_code,
        response.json()["error"]["type"],
    )
    assert line["reason"] == span.status.message
    assert line["reason"].startswith(reason)
    assert attributes(span).get("multigraft.adapter") == adapter


def test_a_refused_push_or_rollback_has_its_name(seen):
    push = {"params": {"lora_name": "né\nw"}, "headers": {"Authorization": "Bearer wrong"}}
    seen.http.put("/v1/push_lora_adapter", **push)
    assert last(seen, path="/v1/push_lora_adapter", status=401)["model"] == "né\nw"
    seen.http.post("/v1/rollback_lora_adapter", json={"lora_name": "b"})
    assert last(seen, path="/v1/rollback_lora_adapter")["model"] == "b"


def test_no_part_of_a_bad_request_is_in_the_log_or_a_span(seen, collector):
    chat = {"messages": [{"role": "user", "content": MARK}], "max_tokens": 1}
    call = {"id": MARK, "type": "function", "function": {"name": MARK, "arguments": "{" + MARK}}
    tool = {"type": "function", "function": {"name": MARK, "parameters": {"type": MARK}}}
    schema = seen.http.get("/openapi.json").json()["components"]["schemas"]
    names = {*schema["ChatBody"]["properties"], *schema["CompletionBody"]["properties"]}
    changes = [
        *({name: value} for name in names - {"model"} for value in (MARK, [MARK], {MARK: [MARK]})),
        *({name: {"type": MARK, MARK: MARK}} for name in ("system", "thinking", "output_format")),
        {"chat_template_kwargs": {"fails": True}},
        {"messages": [{"role": MARK, "content": [{"type": MARK, MARK: MARK}]}]},
        {"messages": [{"role": "assistant", "tool_calls": [call]}]},
        {"tools": [tool], "tool_choice": "required"},
        {"structured_outputs": {"regex": f"({MARK}"}},
        {"structured_outputs": {"grammar": f"start: {MARK}"}},
        {"structured_outputs": {"json": {"$ref": f"#/{MARK}"}}},
        {"logit_bias": {MARK: 1}},
    ]
    responses = [seen.http.post("/v1/chat/completions", json=chat | each) for each in changes]
    responses += [seen.http.post("/v1/messages", json=chat | each) for each in changes]
    responses += [seen.ask(prompt=each) for each in (MARK * 2000, [MARK, 1], [77123456])]
    responses.append(seen.http.post("/tokenize", json=chat | changes[-8]))
    seen.http.post(f"/v1/completions?{MARK}", content="{" + MARK)
    seen.http.post("/v1/completions", headers={"Authorization": f"Bearer {MARK}"})
    assert sum(MARK in each.text.lower() for each in responses if each.is_error) > 10
    response, trace_id = traced(seen, body())
    collector.span(trace_id)
    last(seen, id=response.json()["id"])
    for text in (seen.server.log.read_text(), str(collector.spans)):
        assert not re.search(f"{MARK}|77123456|{KEY}", text, re.IGNORECASE)


def test_loads_evictions_swaps_and_failures_have_a_line_each(seen, root):
    digest = seen.ask("swapped").json()["system_fingerprint"]
    load = last(seen, event="load", adapter="swapped")
    assert (load["digest"], load["bytes"]) == (digest, seen.adapter_bytes())
    assert load["seconds"] >= 0
    seen.ask("b")
    eviction = last(seen, event="eviction", adapter="swapped")
    assert (eviction["cause"], eviction["digest"]) == ("max_cpu_loras", digest)
    shutil.copytree(root / "b", root / "swapped", dirs_exist_ok=True)
    assert seen.ask("swapped").json()["system_fingerprint"] != digest
    until(lambda: len(lines(seen, event="load", adapter="swapped")) == 2)
    assert len(lines(seen, event="swap", adapter="swapped")) == 1
    seen.http.post("/v1/unload_lora_adapter", json={"lora_name": "swapped"})
    last(seen, event="eviction", adapter="swapped", cause="retired")
    (root / "cut" / "adapter_config.json").write_text("[]")
    assert [seen.ask("cut").status_code for _ in range(2)] == [400, 400]
    seen.http.post("/v1/load_lora_adapter", json={"lora_name": "new", "lora_path": str(root / "x")})
    assert str(root / "x") in last(seen, event="failure", adapter="new")["reason"]
    [failure] = lines(seen, event="failure", adapter="cut")
    assert (failure["level"], "adapter_config.json" in failure["reason"]) == ("warning", True)


def test_a_client_that_leaves_and_a_warning_are_objects_too(seen):
    assert "float16" in lines(seen, level="warning")[0]["message"]
    fields = body(max_tokens=LONG, stream=True)
    with seen.pulled("slow"), seen.http.stream("POST", "/v1/completions", json=fields) as response:
        next(response.iter_lines())
    assert last(seen, status=499)["completion_tokens"] > 0


def test_prompts_on_request_and_a_collector_that_stalls(tiny_model):
    env = PROMPTLY | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
    env |= {"OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
    flags = ("--enable-log-requests", "--max-log-len", 12, "--disable-uvicorn-access-log")
    with (
        http_collector() as collector,
        rigged(tiny_model, *flags, "--otlp-traces-endpoint", collector.url, **env) as rig,
    ):
        _, trace_id = traced(rig, body(prompt="a\n\x1b b=1 and much more", temperature=-1))
        assert "b=1" not in str(collector.span(trace_id))
        line = r"reason='temperature is -1.*' prompt='a\\n\\x1b\\x20b=1 and \.\.\.' time=\S+Z\n"
        until(lambda: re.search(line, rig.server.log.read_text()))
        collector.answers.clear()
        assert rig.ask().status_code == 200
        until(lambda: collector.num_calls == 2)
        assert rig.ask().status_code == 200
        rig.server.process.terminate()
        assert rig.server.process.wait(20) == 0
