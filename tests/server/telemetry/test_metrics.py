"""`/metrics`, as Prometheus's own parser reads it."""

import json
import shutil
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.rig import LONG, body, rigged, until

# As vllm/v1/metrics/loggers.py and vllm/v1/spec_decode/metrics.py declare them.
VLLM_TYPES = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc gpu_cache_usage_perc "
    "cache_config_info lora_requests_info lora_adapter_loaded num_gpu_loaded_lora_adapters",
    "counter": "prompt_tokens generation_tokens prefix_cache_queries prefix_cache_hits "
    "mm_cache_queries mm_cache_hits "
    "num_preemptions request_success spec_decode_num_drafts spec_decode_num_draft_tokens "
    "spec_decode_num_accepted_tokens spec_decode_num_accepted_tokens_per_pos",
    "histogram": "time_to_first_token_seconds inter_token_latency_seconds "
    "request_time_per_output_token_seconds e2e_request_latency_seconds request_queue_time_seconds "
    "request_inference_time_seconds request_prefill_time_seconds request_decode_time_seconds "
    "request_prompt_tokens request_generation_tokens request_max_num_generation_tokens "
    "request_params_n request_params_max_tokens",
}
ODD = 'a,"b"\n\r\x1b[2J\u202e'


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model, make_adapter):
    folder, adapter = tmp_path_factory.mktemp("adapters"), make_adapter(tiny_model)
    for name in range(4):
        (folder / str(name)).symlink_to(adapter)
    for name in "abc":
        shutil.copytree(adapter, folder / name)
    return folder


@pytest.fixture(scope="module")
def rig(tiny_model, folder):
    flags = "--adapter-dir", folder, "--max-num-seqs", 2, "--max-cpu-loras", 2
    with rigged(tiny_model, *flags) as rig:
        yield rig


def families(rig):
    return [*text_string_to_metric_families(rig.http.get("/metrics").text)]


def totals(rig):
    samples = [sample for family in families(rig) for sample in family.samples]
    return {
        s.name.removeprefix("vllm:") + s.labels.get("finished_reason", ""): s.value for s in samples
    }


def test_names_types_and_labels_are_vllms(rig):
    ours = [f for f in families(rig) if f.name.startswith("vllm:") and "_created" not in f.name]
    assert {family.name: family.type for family in ours} == {
        f"vllm:{name}": kind for kind, names in VLLM_TYPES.items() for name in names.split()
    }
    for family in ours:
        if not family.name.endswith(("_info", "_loaded")):
            assert family.samples[0].labels.items() >= {("model_name", "base"), ("engine", "0")}


def test_counts_match_the_answers(rig):
    before = totals(rig)
    for stream in (False, True):
        assert rig.ask(prompt=[7] * 40, n=2, max_tokens=5, stream=stream).status_code == 200
    change = {name: value - before.get(name, 0) for name, value in totals(rig).items()}
    wanted = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 20,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "request_success_totallength": 4,
        "request_success_totalabort": 0,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 20,
        "request_generation_tokens_count": 4,
        "request_max_num_generation_tokens_sum": 10,
        "request_params_n_sum": 4,
        "request_params_max_tokens_sum": 10,
        "time_to_first_token_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
    }
    assert {name: change[name] for name in wanted} == wanted
    parts = sum(
        change[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode")
    )
    assert 0 < parts == pytest.approx(change["e2e_request_latency_seconds_sum"])


def test_routers_see_which_adapters_run_and_wait(rig, folder):
    def adapters():
        [sample] = rig.server.samples("vllm:lora_requests_info")
        assert sample.labels["max_lora"] == "2"
        assert sample.value == pytest.approx(time.time(), abs=60)
        return [sample.labels[f"{kind}_lora_adapters"] for kind in ("running", "waiting")]

    (folder / ODD).symlink_to(folder / "0")
    running = r'1,a%2C"b"\n\r\x1b[2J\u202e'
    with rig.pulled("slow"), rig.abandoned("1", LONG), rig.abandoned(ODD, LONG):
        until(lambda: adapters() == [running, ""])
        with rig.pulled("stall"):  # or the newcomer would get a seat at once
            rig.reach("stall")
            with rig.abandoned("2"):
                until(lambda: adapters() == [running, "2"])
                assert rig.metric("vllm:kv_cache_usage_perc") > 0
    rig.until_idle()
    assert adapters() == ["", ""]


def test_an_adapter_in_prefill_runs(rig):
    with rig.pulled("stall"), rig.abandoned("1", prompt=[9] * 400):
        rig.reach("stall")
        [sample] = rig.server.samples("vllm:lora_requests_info")
    assert [sample.labels[f"{kind}_lora_adapters"] for kind in ("running", "waiting")] == ["1", ""]
    rig.until_idle()


def test_routers_see_idle_adapters_until_they_are_evicted(rig):
    def ask(*names):
        assert {rig.ask(name).status_code for name in names} == {200}
        return [rig.metric(f"multigraft:adapter_{kind}_total") for kind in ("loads", "evictions")]

    loads, evictions = ask("a", "b")
    assert ask("a", "c") == [loads + 1, evictions + 1]
    shared = {"model_name": "base", "engine": "0", "level": "gpu", "pinned": "false"}
    assert [(s.labels, s.value) for s in rig.server.samples("vllm:lora_adapter_loaded")] == [
        (shared | {"adapter_name": name}, 1) for name in "ac"
    ]
    assert rig.metric("vllm:num_gpu_loaded_lora_adapters") == 2
    assert 0 < rig.adapter_bytes() < rig.metric("multigraft:adapter_memory_limit_bytes")


def test_a_name_that_is_not_utf8_does_not_fail_the_scrape(rig, folder):
    try:
        (folder / "caf\udce9").symlink_to(folder / "0")
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    text = json.dumps(body("caf\udce9"))
    headers = {"Content-Type": "application/json"}
    assert rig.http.post("/v1/completions", content=text, headers=headers).status_code == 200
    samples = rig.server.samples("multigraft:adapter_requests_total")
    assert "caf\\udce9" in {sample.labels["adapter"] for sample in samples}


def test_only_served_names_become_labels_and_no_tenant_shows(rig):
    assert rig.ask("unknown").status_code == 404
    assert rig.ask("3", 4, prompt=[7] * 5, priority="high").status_code == 200
    samples = [sample for family in families(rig) for sample in family.samples]
    assert not [each for each in samples if "tenant" in each.name or "tenant" in each.labels]
    assert "unknown" not in {each.labels.get("adapter") for each in samples}
    assert {each.name: each.value for each in samples if each.labels.get("adapter") == "3"} == {
        "multigraft:adapter_requests_total": 1,
        "multigraft:adapter_prompt_tokens_total": 5,
        "multigraft:adapter_cached_tokens_total": 0,
        "multigraft:adapter_generation_tokens_total": 4,
        "multigraft:finished_samples_total": 1,
    }
