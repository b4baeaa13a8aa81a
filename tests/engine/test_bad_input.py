"""Bad input fails alone, with an error that names the cause."""

import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from multigraft import LLM, LoRARequest, SamplingParams
from multigraft.errors import AdapterError, GenerationError, InvalidRequestError, ModelError

VOCAB = 49152
GREEDY = SamplingParams(temperature=0, max_tokens=6)
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with LLM(tiny_model, max_model_len=64, max_cpu_loras=1, max_lora_rank=16) as llm:
        yield llm


@pytest.fixture
def fails_alone(tiny):
    """Sends a bad request between two good ones, with each `on_error`."""

    def check(kind, named, prompt="Hi", params=GREEDY, adapter=None):
        [wanted] = tiny.generate("Hello", GREEDY, use_tqdm=False)
        call = {
            "prompts": ["Hello", prompt, "Hello"],
            "sampling_params": [GREEDY, params, GREEDY],
            "lora_request": [None, adapter, None],
            "use_tqdm": False,
        }
        held = tiny.stats().adapter_bytes_used
        with pytest.raises(kind, match=named) as raised:
            tiny.generate(**call)
        assert str(raised.value).endswith("(the prompt at index 1)")
        stats = tiny.stats()
        assert stats.num_running == stats.num_waiting == stats.kv_blocks_used == 0

        before, bad, after = tiny.generate(**call, on_error="return")
        assert isinstance(bad.error, kind)
        assert (bad.finished, bad.outputs[0].finish_reason) == (True, "error")
        assert len(str(bad.error)) < 500
        assert before.outputs == after.outputs == wanted.outputs
        assert before.error is after.error is None
        assert tiny.stats().kv_blocks_used == 0
        assert tiny.stats().adapter_bytes_used <= held

    return check


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        ("", "prompt is empty"),
        ({"prompt_token_ids": []}, "prompt is empty"),
        ({"prompt_token_ids": [5, -1]}, r"prompt_token_ids\[1\] is -1"),
        ({"prompt_token_ids": [VOCAB]}, "prompt_token_ids.*49152.*0 to 49151"),
        ({"prompt_token_ids": [1.5]}, "prompt_token_ids"),
        ({"prompt_token_ids": "12"}, "prompt_token_ids"),
        ({"prompt_token_ids": [5] * 64}, "max_model_len.*has 64 tokens"),
        pytest.param("word " * 100, "max_model_len.*101 tokens", id="long"),
        pytest.param("x" * 10**7, "max_model_len.*10,000,000 characters", id="huge"),
        ("a\ud800", "surrogate"),
        (None, "prompt is None"),
        (b"Hi", "prompt is b'Hi'"),
        ({"prompt": 5}, "prompt is 5"),
        ({"prompt": "Hi", "cache_salt": 5}, "cache_salt"),
        ({"prompt": "Hi", "multi_modal_data": {"audio": 1}}, "multi_modal_data"),
    ],
    ids=ascii,
)
def test_prompts(fails_alone, prompt, named):
    fails_alone(InvalidRequestError, named, prompt)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (math.nan, math.inf, -1, "1", True)),
        *(("top_p", value) for value in (0, 1.1, math.nan)),
        *(("n", value) for value in (0, 1.5, 10**9)),
        *((name, [-1]) for name in ("stop_token_ids", "allowed_token_ids")),
        *((name, [VOCAB]) for name in ("stop_token_ids", "allowed_token_ids")),
        *(("logit_bias", value) for value in ({-1: 1}, {VOCAB: 1}, {"a": 1}, {1: math.nan}, [1])),
        *((name, VOCAB + 1) for name in ("logprobs", "prompt_logprobs")),
        *(("stop", value) for value in ("", [5], "x" * 10**5, ["x"] * 2000)),
        *(("bad_words", value) for value in ([""], [" "], ["x" * 10**5], ["\ud800"])),
        ("seed", 2**64),
        ("best_of", 2),
        ("top_k", -2),
        ("min_p", 2),
        ("presence_penalty", 3),
        ("frequency_penalty", -math.inf),
        ("repetition_penalty", 0),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("allowed_token_ids", []),
        ("ignore_eos", "no"),
        ("output_kind", "delta"),
        ("structured_outputs", {"json": "{"}),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_fields_changed_after_the_params_were_made(fails_alone, name, value):
    params = SamplingParams()
    setattr(params, name, value)
    fails_alone(InvalidRequestError, rf"\b{name}\b", params=params)


def test_fields_that_conflict(fails_alone):
    with pytest.raises(ValueError, match="detokenize"):
        SamplingParams(stop="x", detokenize=False)
    fails_alone(InvalidRequestError, "sampling_params", params={"temperature": 0})
    fails_alone(InvalidRequestError, "logprobs.*lower", params=SamplingParams(n=99, logprobs=-1))
    nothing = SamplingParams(allowed_token_ids=[7], stop_token_ids=[7], min_tokens=1)
    fails_alone(GenerationError, "allowed_token_ids", params=nothing)


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 1e300, "repetition_penalty": 1e300},
        {"temperature": 1e-300, "repetition_penalty": 1e-300},
        {"temperature": 1e-5, "repetition_penalty": 1e-300},
        {"top_p": 1e-300, "min_p": 1e-300, "top_k": 2**63 - 1},
        {"min_p": 1, "seed": 2**64 - 1, "logit_bias": {9: 1e300}},
        {"seed": np.int64(-(2**63)), "temperature": np.float32(0.5), "stop": ("\ud800",)},
    ],
    ids=ascii,
)
def test_extreme_values_that_are_allowed(tiny, values):
    params = SamplingParams(max_tokens=4, logprobs=1, ignore_eos=True, **values)
    [sample] = tiny.generate("Hi", params, use_tqdm=False)[0].outputs
    assert len(sample.token_ids) == 4
    assert math.isfinite(sample.cumulative_logprob)


def _truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def _poison(path):
    tensors = load_file(path)
    tensors["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"][3, 1] = np.nan
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda folder: _truncate(folder / WEIGHTS), WEIGHTS),
        (lambda folder: _truncate(folder / CONFIG), CONFIG),
        (lambda folder: (folder / CONFIG).unlink(), CONFIG),
        (lambda folder: _poison(folder / WEIGHTS), "layers.1.mlp.up_proj.lora_B"),
        (shutil.rmtree, "broken"),
    ],
    ids=["truncated", "half a config", "no config", "NaN", "no folder"],
)
def test_damaged_adapters(fails_alone, tiny_model, make_adapter, tmp_path, damage, named):
    folder = make_adapter(tiny_model, path=tmp_path / "broken")
    damage(folder)
    fails_alone(AdapterError, named, adapter=LoRARequest("broken", 1, str(folder)))


def test_adapters_that_do_not_fit(fails_alone, tiny_model, make_adapter):
    foreign = make_adapter("HuggingFaceTB/SmolLM2-135M-Instruct", targets=["q_proj"])
    fails_alone(AdapterError, "q_proj", adapter=foreign)
    fails_alone(AdapterError, "max_lora_rank", adapter=make_adapter(tiny_model, rank=17))
    pair = {make_adapter(tiny_model, seed=seed): 1 for seed in (1, 2)}
    fails_alone(AdapterError, "max_cpu_loras", adapter=pair)
    fails_alone(InvalidRequestError, "strength", adapter={make_adapter(tiny_model): math.nan})
    fails_alone(InvalidRequestError, "lora_request", adapter=5)


def test_a_folder_deleted_after_eviction(tiny, fails_alone, tiny_model, make_adapter):
    gone, other = make_adapter(tiny_model, rank=16), make_adapter(tiny_model, rank=2)
    tiny.load_adapter("gone", gone)
    tiny.generate("Hi", GREEDY, lora_request="gone", use_tqdm=False)
    held = tiny.stats().adapter_bytes_used
    tiny.generate("Hi", GREEDY, lora_request=other, use_tqdm=False)
    assert 0 < tiny.stats().adapter_bytes_used < held
    shutil.rmtree(gone)
    fails_alone(AdapterError, gone.name, adapter="gone")


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda llm: llm.generate("Hi", on_error="ignore"), "on_error.*raise, return"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "sampling_params has 1 entries for 2"),
        (lambda llm: llm.generate("a", lora_request=[None] * 2), "lora_request has 2"),
        (lambda llm: llm.generate(None), "prompts is None"),
        (lambda llm: llm.stream(""), "prompt is empty"),
        (lambda llm: llm.chat("Hi"), "messages"),
        (lambda llm: llm.chat([]), "messages"),
        (lambda llm: llm.chat([{"content": "Hi"}]), r"messages\[0\].role"),
        (lambda llm: llm.chat([{"role": "user"}], chat_template="{% if"), "chat_template"),
        (lambda llm: llm.unload_adapter("unknown"), "unknown"),
    ],
)
def test_calls(tiny, call, named):
    before = tiny.stats().num_steps
    with pytest.raises(InvalidRequestError, match=named):
        call(tiny)
    assert tiny.stats().num_steps == before
    assert tiny.generate("Hi", GREEDY, use_tqdm=False)[0].outputs[0].text


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_modle_len": 8}, "max_modle_len.*nearest is 'max_model_len'"),
        ({"dtype": "int3"}, "dtype.*float32"),
        ({"max_model_len": 1025}, "max_model_len is 1025.*1024"),
        ({"max_model_len": 1000, "kv_cache_memory_bytes": 2**16}, "kv_cache_memory_bytes"),
        ({"kv_cache_memory_bytes": 1}, "kv_cache_memory_bytes"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"num_threads": "2"}, "num_threads"),
        ({"gpu_memory_utilization": 85}, "gpu_memory_utilization"),
    ],
    ids=str,
)
def test_options(tiny_model, options, named):
    with pytest.raises(InvalidRequestError, match=named):
        LLM(tiny_model, **options)


def test_harmless_options_of_vllm_are_accepted(tiny, tiny_model):
    options = {"enable_lora": True, "enforce_eager": True, "swap_space": 4, "max_loras": None}
    with LLM(tiny_model, trust_remote_code=True, tensor_parallel_size=0, **options) as llm:
        found, wanted = (each.generate("Hi", GREEDY, use_tqdm=False)[0] for each in (llm, tiny))
    assert found.outputs == wanted.outputs


def test_a_missing_model_or_tokenizer(tiny_model, tmp_path):
    with pytest.raises(ModelError, match=r"absent.*not a folder"):
        LLM(tmp_path / "absent")
    with pytest.raises(ModelError, match=r"config\.json"):
        LLM(tmp_path)
    with pytest.raises(ModelError, match="no usable tokenizer"):
        LLM(tiny_model, tokenizer=str(tmp_path))
