"""Going on with an output under other settings, with a real engine."""

import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.jobs import identity
from tests.jobs.fixed_files import write_adapter, write_base
from tests.jobs.rig import batch, essence, read, request, write

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
END = {"logit_bias": {"256": 3.5}, "temperature": 5, "seed": 0, "ignore_eos": False}


def line(custom_id, **given):
    body = {"prompt": "0123456789", "ignore_eos": True, "temperature": 0} | given
    if "messages" in body or "input" in body:
        del body["prompt"]
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    url = "/v1/responses" if "input" in body else url
    return {"custom_id": custom_id, "url": url, "body": body}


# Each byte is a token, and the short context has 32.
CUT = [
    line("no limit", **CHAT),
    line("a null limit", max_tokens=None),
    line("one past the context", max_tokens=23),
    line("the default limit", prompt="x" * 20),
    line("the newer limit", **CHAT, max_tokens=1, max_completion_tokens=40),
    line("one of two prompts", prompt=["x", "x" * 25], max_tokens=10),
    line("some samples", max_tokens=40, n=6, **END),
    line("the prompt", prompt="0123456789" * 5, truncate_prompt_tokens=-1, max_tokens=1),
    line("a response", input="Hi", max_output_tokens=40),
    line("a response's turns", input=CHAT["messages"] * 20, truncation="auto", max_output_tokens=1),
]
WHOLE = [
    line("stopped", logit_bias={"256": 100}, ignore_eos=False, max_tokens=None),
    line("at its limit and the context's", max_tokens=22),
    line("at the default limit"),
    line("a limit as text", **CHAT, max_tokens="5"),
    line("two prompts", prompt=["x" * 20] * 2, max_tokens=10),
    line("some samples at their limit", max_tokens=22, n=6, **END),
    line("an echo", prompt="x" * 31, echo=True, max_tokens=0),
    line("a response at its limit", input="Hi", max_output_tokens=5),
    line("a short prompt", truncate_prompt_tokens=-1, max_tokens=1),
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answer(*flags, output="out"):
    return batch("-i", "in", "-o", output, "--model", "base", *flags)


def changed_by(*flags):
    before = read(Path("out"))
    assert answer(*flags) == 0
    return [new for new, old in zip(read(Path("out")), before, strict=True) if new != old]


@pytest.mark.parametrize(
    "short", [["--max-model-len", 32], ["--kv-cache-memory-bytes", 4096]], ids=lambda f: f[0]
)
def test_a_longer_context_redoes_the_answers_that_the_old_one_cut(short):
    write_base(Path("base"))
    write(Path("in"), CUT + WHOLE)
    assert answer(*short) == 0
    for each in read(Path("out")):
        assert each["multigraft"]["max_model_len"] == 32
        if each["custom_id"].startswith("some samples"):
            reasons = {choice["finish_reason"] for choice in each["response"]["body"]["choices"]}
            assert reasons == {"stop", "length"}
    assert changed_by(*short) == []
    assert [each["custom_id"] for each in changed_by()] == [each["custom_id"] for each in CUT]
    assert changed_by(*short) == []
    assert answer(output="unbroken") == 0
    found, wanted = (essence(Path(name)) for name in ("out", "unbroken"))
    assert [each["response"] for each in found] == [each["response"] for each in wanted]


def test_a_line_cannot_continue_another_response():
    write_base(Path("base"))
    first = line("first", input="Hi", max_output_tokens=1)
    write(Path("in"), [first, line("next", input="Hi", previous_response_id="resp_1")])
    answer()
    answered, refused = read(Path("out"))
    assert answered["response"]["body"]["store"] is False
    assert "the lines of a batch file run in any order" in refused["error"]["message"]


def test_a_job_goes_on_under_another_kind_of_speculation():
    write_base(Path("base"))
    write(Path("in"), WHOLE[:2])
    assert answer("-sc.method", "none") == 0
    begun = read(Path("out"))
    write(Path("in"), WHOLE[:4])
    assert answer("--spec-model", "base", "--spec-tokens", 3) == answer(output="unbroken") == 0
    assert read(Path("out"))[:2] == begun
    assert essence(Path("out")) == essence(Path("unbroken"))


def test_a_job_goes_on_under_other_options_of_scheduling():
    write_base(Path("base"))
    write(Path("in"), lines := [request("a", priority="high"), request("b", priority=2)])
    assert answer() == 0
    begun = read(Path("out"))
    write(Path("in"), [*lines, request("c", priority=1), request("d", priority=-1)])
    flags = "--scheduling-policy", "priority", "--long-prefill-token-threshold", 2
    assert answer(*flags) == answer(output="unbroken") == 0
    assert read(Path("out"))[:2] == begun
    assert essence(Path("out")) == essence(Path("unbroken"))


def test_a_context_that_changes_the_rope_scaling_is_refused():
    factors = {"short_factor": [1] * 8, "long_factor": [4] * 8}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, "factor": 4}
    write_base(Path("base"), rope_scaling=rope | factors)
    write(Path("in"), [request("a")])
    assert answer() == answer("--max-model-len", 20) == 0
    assert "RoPE scaling, has changed from 32 to 64" in answer("--max-model-len", 64)
    Path("out").unlink()
    assert answer("--max-model-len", 64) == answer("--max-model-len", 128) == 0
    assert "RoPE scaling, has changed from 64 to 32" in answer()


def test_the_tool_parser_may_change_until_a_line_with_tools_is_answered():
    def under(parser):
        flags = ["--enable-auto-tool-choice", "--tool-call-parser", parser] if parser else []
        return answer("--chat-template", template, *flags)

    template = "{% if tools %}{{ tools | tojson }}{% endif %}{{ messages[0].content }}"
    tools = [{"type": "function", "function": {"name": "f"}}]
    write_base(Path("base"))
    write(Path("in"), lines := [line("plain", **CHAT, max_tokens=1)])
    assert under("mistral") == 0
    write(Path("in"), [*lines, line("tools", **CHAT, max_tokens=1, tools=tools)])
    assert under("hermes") == under("hermes") == 0
    assert "tool_call_parser has changed from hermes to mistral" in under("mistral")
    assert "tool_call_parser has changed from hermes to auto" in under(None)
    Path("out").unlink()
    template += '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    assert under(None) == under(None) == 0
    assert "tool_call_parser has changed from auto to mistral" in under("mistral")
    Path("out").unlink()
    body = {"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "auto"}}
    body |= {"messages": CHAT["messages"], "max_tokens": 1}
    write(Path("in"), [{"custom_id": "a", "url": "/v1/messages", "body": body}])
    assert under(None) == 0
    assert "tool_call_parser has changed from auto to mistral" in under("mistral")


@pytest.mark.parametrize("choice", [{"model": "run/last"}, {"lora_weights": {"run/last": 1}}])
def test_a_nested_adapter_is_known_by_its_content(choice):
    write_base(Path("base"))
    write_adapter(folder := Path("adapters/run/last"))
    write(Path("in"), [request("a", **choice)])
    assert answer("--adapter-dir", "adapters") == answer("--adapter-dir", "adapters") == 0
    shutil.rmtree(folder)
    write_adapter(folder, lora_alpha=8)
    assert "the adapter 'run/last' has changed" in answer("--adapter-dir", "adapters")


def test_only_lines_that_pool_depend_on_the_pooler():
    write_base(Path("base"))
    mean = "--pooler-config", '{"pooling_type": "MEAN"}'
    write(Path("in"), [line("a")])
    assert answer() == 0
    embedding = {"custom_id": "b", "url": "/v1/embeddings", "body": {"input": "0123"}}
    write(Path("in"), [line("a"), embedding])
    assert answer(*mean) == 0
    assert "the pooler has changed" in answer()


def test_every_option_is_recorded_or_known_to_leave_answers_alone():
    """A new option that changes answers must go into each line's metadata."""
    by_content = "model tokenizer revision tokenizer_revision max_model_len hf_config_path"
    by_effect = """quantization quantization_config load_format hf_overrides rope_scaling rope_theta
        override_generation_config runner convert task pooler_config override_pooler_config"""
    limits = """max_logprobs max_lora_rank allow_base_mismatch language_model_only
        limit_mm_per_prompt allowed_media_domains allowed_local_media_path"""
    places = "download_dir hf_token device tensor_parallel_size enforce_eager num_threads"
    sizes = """max_num_seqs max_num_batched_tokens block_size kv_cache_memory_bytes max_loras
        adapter_memory_bytes enable_prefix_caching gpu_memory_utilization max_cpu_loras
        request_memory_bytes long_prefill_token_threshold scheduling_policy
        adapter_cache_dir adapter_cache_bytes mm_processor_cache_gb"""
    drafts = """speculative_config spec_method spec_model spec_tokens speculative_model
        num_speculative_tokens"""
    others = f"{by_content} {by_effect} {limits} {places} {sizes} {drafts}".split()
    assert {option.name for option in fields(EngineConfig)} == {
        *identity._OPTIONS,
        *identity._IMAGE_OPTIONS,
        *others,
    }
