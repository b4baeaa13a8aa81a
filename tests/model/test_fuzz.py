"""Any config.json gives a model that runs, or a ModelError, and takes little memory to refuse."""

import json
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import event, given
from hypothesis import strategies as st

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cpu.backend import CpuBackend
from multigraft.backends.interface import SampleSpec, Sampling, SequenceInput
from multigraft.errors import ModelError
from multigraft.model.cache import cache_layout
from multigraft.model.families import FAMILIES
from multigraft.model.files.hub import Hub
from multigraft.model.files.stored import list_safetensors
from multigraft.model.load import outline_model
from multigraft.model.program import break_even_context, weights
from tests.fuzzing import edited, fuzz, json_values
from tests.model.settings import SETTINGS

CONFIGS = {name: {"model_type": name} | settings for name, settings in SETTINGS.items()}
CONFIGS["mpt"] |= {"max_seq_len": 64}
CONFIGS["qwen1"] |= {"model_type": "qwen", "seq_length": 64}
CONFIGS["gpt2"] = {"model_type": "gpt2", "vocab_size": 80, "n_embd": 8, "n_head": 2, "n_layer": 2}
KEYS = sorted(
    {key for config in CONFIGS.values() for key in config}
    | {"architectures", "attention_factor", "auto_map", "beta_fast", "dtype", "expansion_ratio"}
    | {"factor", "hidden_act", "id2label", "kv_channels", "mscale", "n_inner", "no_rope_layers"}
    | {"num_labels", "original_max_position_embeddings", "partial_rotary_factor", "rope_scaling"}
    | {"rope_theta", "rope_type", "sliding_window_pattern", "alibi_bias_max", "logit_scale"}
    | {"conv_kernel", "conv_L_cache", "full_attention_interval", "full_attn_idxs", "mamba_d_conv"}
    | {"linear_conv_kernel_dim", "llama_4_scaling_beta", "mamba_d_head", "per_layer_config"}
)
VALUES = json_values([*FAMILIES, "yarn", "linear", "longrope", "llama3", "dynamic", "gelu"])


def outline(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return outline_model(str(folder), Hub(), None, None)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


@fuzz(300)
@given(st.sampled_from(sorted(CONFIGS)), st.data())
def test_any_config_runs_or_is_refused(scratch, family, data):
    try:
        model = outline(scratch, edited(data.draw, CONFIGS[family], KEYS, VALUES))
    except ModelError as error:
        assert not isinstance(error.__cause__, MemoryError)
        return event("refused")
    length = model.spec.max_positions
    assert type(length) is int and length > 0 and break_even_context(model.program) > 0
    if sum(math.prod(weight.shape) for weight in weights(model.program)) > 10**6:
        return event("too large to run here")
    config = EngineConfig(num_threads=1, max_num_batched_tokens=16, kv_cache_memory_bytes=2**24)
    backend = CpuBackend(model.program, lambda w: np.ones(w.shape, "f"), config, min(length, 16))
    sample_spec = SampleSpec(Sampling(), model.spec.vocab_size)
    tables = [[0] for _ in cache_layout(model.program).windows]
    step = [SequenceInput([0] * min(length, 3), 0, tables, sample_specs=[sample_spec])]
    assert len(backend.run(step)) == 1
    return event("ran")


@pytest.mark.parametrize("count", [2**22, 10**30])
@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("gemma2", "num_hidden_layers"),
        ("gemma3_multimodal", "text_config.num_hidden_layers"),
        ("gemma3_multimodal", "vision_config.num_labels"),
        ("gemma4", "global_head_dim"),
        ("gemma4", "num_experts"),
        ("gemma4", "num_kv_shared_layers"),
        ("gpt2", "n_layer"),
        ("gpt_oss", "num_local_experts"),
        ("lfm2", "conv_L_cache"),
        ("llama3", "head_dim"),
        ("llama3", "num_labels"),
        ("mixtral", "num_local_experts"),
        ("mpt", "n_heads"),
        ("mpt", "attn_config.n_layers"),
        ("nemotron_h", "mamba_num_heads"),
        ("nemotron_h", "n_routed_experts"),
        ("nemotron_h", "ssm_state_size"),
        ("qwen1", "kv_channels"),
        ("qwen3_5_multimodal", "text_config.linear_key_head_dim"),
        ("qwen3_next", "linear_num_value_heads"),
        ("qwen3_moe", "num_experts"),
    ],
)
def test_huge_count_is_refused_before_memory_is_taken(scratch, family, path, count):
    outline(scratch, CONFIGS[family])  # so that no import is counted
    config, (group, _, key) = json.loads(json.dumps(CONFIGS[family])), path.rpartition(".")
    (config[group] if group else config)[key] = count
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=f"{key.split('_')[-1]} is {count}.* at most"):
            outline(scratch, config)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_too_many_experts_in_all(scratch):
    with pytest.raises(ModelError, match="1000 in each of 1000 layers"):
        outline(
            scratch, CONFIGS["mixtral"] | {"num_hidden_layers": 1000, "num_local_experts": 1000}
        )


@fuzz(150)
@given(st.data())
def test_any_header_is_listed_or_refused(scratch, data):
    header = {
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "b": {"dtype": "BF16", "shape": [4], "data_offsets": [24, 32]},
    }
    words = ["__metadata__", "dtype", "shape", "data_offsets", "F32", "F16", "I8"]
    text = json.dumps(edited(data.draw, header, words, json_values(words))).encode()
    path = scratch / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(32))
    try:
        tensors = list(list_safetensors(path))
    except ModelError:
        return
    assert all(each.start + math.prod(each.shape) <= path.stat().st_size for each in tensors)
