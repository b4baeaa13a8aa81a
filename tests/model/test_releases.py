"""Releases of the newer families open as they are, where transformers would save them otherwise."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from multigraft.errors import ModelError
from multigraft.model.blocks.recurrent import Mamba2
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model, outline_model
from multigraft.model.program import weights
from tests.model.settings import SETTINGS
from tests.model.small import random_module

FULL, SLIDING = "full_attention", "sliding_attention"


def sizes(kind, vocab, hidden, layers, heads, kv_heads, **others):
    return others | {
        "model_type": kind,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


QWEN3_6_27B = {
    "model_type": "qwen3_5",
    "language_model_only": False,
    "vision_config": {"model_type": "qwen3_5"},
    "text_config": sizes("qwen3_5_text", 248320, 5120, 64, 24, 4, intermediate_size=17408)
    | {"linear_num_value_heads": 48, "full_attention_interval": 4, "eos_token_id": 248044}
    | {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}
    | {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1},
}
GEMMA4_E2B = {
    "model_type": "gemma4",
    "text_config": sizes("gemma4_text", 262144, 1536, 35, 8, 1, intermediate_size=6144)
    | {"layer_types": ([SLIDING] * 4 + [FULL]) * 7, "num_kv_shared_layers": 20}
    | {"global_head_dim": 512, "num_global_key_value_heads": None, "use_double_wide_mlp": True},
}
GEMMA4_12B = {
    "model_type": "gemma4_unified",
    "text_config": sizes("gemma4_unified_text", 262144, 3840, 48, 16, 8, intermediate_size=15360)
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": False},
}
GPT_OSS_20B = sizes("gpt_oss", 201088, 2880, 24, 64, 8, num_local_experts=32, experts_per_token=4)
GRANITE4_H_350M = (
    sizes("granitemoehybrid", 100352, 768, 32, 12, 4, shared_intermediate_size=2048)
    | {"layer_types": ["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)]}
    | {"mamba_n_heads": 48, "mamba_d_state": 128, "position_embedding_type": "nope"}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "tie_word_embeddings": True}
)
LFM2_1B = sizes("lfm2", 65536, 2048, 16, 32, 8, block_ff_dim=12288, use_pos_enc=True) | {
    "full_attn_idxs": [2, 5, 8, 10, 12, 14]
}


@pytest.fixture
def outline(tmp_path):
    def outline_settings(settings):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return outline_model(str(tmp_path), Hub(), None, None)

    return outline_settings


@pytest.mark.parametrize(
    ("settings", "millions"),
    [
        (QWEN3_6_27B, 26896),
        (GEMMA4_E2B, 4629),
        (GEMMA4_12B, 11907),
        (GPT_OSS_20B, 20915),
        (GRANITE4_H_350M, 340),
        (LFM2_1B, 1170),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_parameters_of_the_text_model(outline, settings, millions):
    stored = (weight for weight in weights(outline(settings).program) if weight.is_stored)
    assert round(sum(math.prod(weight.shape) for weight in stored) / 1e6) == millions


@pytest.mark.parametrize(
    ("outer", "ends"),
    [({}, {248044}), ({"eos_token_id": None}, {248044}), ({"eos_token_id": [1, 106]}, {1, 106})],
    ids=str,
)
def test_end_tokens_of_a_multimodal_config(outline, outer, ends):
    assert outline(QWEN3_6_27B | outer).eos_token_ids == ends


@pytest.mark.parametrize("family", ["granite4", "nemotron_h"])
@pytest.mark.parametrize("high", [math.inf, 1e308, {"__float__": "Infinity"}], ids=str)
def test_time_step_without_an_upper_limit(outline, family, high):
    settings = {"model_type": family} | SETTINGS[family] | {"time_step_limit": [0.0, high]}
    assert {block.dt_limit for block in outline(settings).spec.blocks(Mamba2)} == {(0, math.inf)}


def test_lfm3_rotates_part_of_a_head_under_the_default_rope_too(outline):
    def spec(kind, share):
        full = {"rope_type": kind, "rope_theta": 300.0, "partial_rotary_factor": share}
        rope = SETTINGS["lfm3"]["rope_parameters"] | {FULL: full}
        return outline(SETTINGS["lfm3"] | {"model_type": "lfm3", "rope_parameters": rope}).spec

    assert spec("default", 0.5) == spec("proportional", 0.5) != spec("default", 1.0)


_SCALING = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 300.0, "rope_scaling": _SCALING},
        {"rope_parameters": _SCALING | {"rope_theta": 300.0}},
        {"rope_parameters": _SCALING | {"rope_theta": 300.0}, "rope_scaling": None},
    ],
    ids=" ".join,
)
def test_one_rope_of_olmo3_gives_all_layers_its_base_and_scales_full_attention(outline, rope):
    plain = {"rope_type": "default", "rope_theta": 300.0}
    settings = {"model_type": "olmo3"} | SETTINGS["olmo3"]
    nested = settings | {"rope_parameters": {SLIDING: plain, FULL: plain | _SCALING}}
    del settings["rope_parameters"]
    assert outline(settings | rope).spec == outline(nested).spec


def saved(folder, family, change, **changes):
    """Saves a small model, lets `change` return other tensors for it, and opens both."""
    module = random_module(family, **changes)
    for name in ("plain", "changed"):
        module.save_pretrained(folder / name)
    path = folder / "changed" / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()}, module)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    return [open_model(str(folder / name), Hub(), None, None) for name in ("plain", "changed")]


def assert_same(plain, changed):
    assert changed.program == plain.program
    for weight in weights(plain.program):
        np.testing.assert_array_equal(changed.read(weight), plain.read(weight))


@pytest.mark.parametrize("family", ["granite4", "lfm2_moe", "lfm3", "nemotron_h", "qwen3_5_moe"])
def test_names_of_the_release_and_of_the_modules(tmp_path, family):
    """They differ in whether experts are stacked, and in a few modules' names."""

    def as_in_memory(tensors, module):
        assert not tensors.keys() <= module.state_dict().keys()
        return module.state_dict()

    assert_same(*saved(tmp_path, family, as_in_memory))


@pytest.mark.parametrize(
    ("family", "extras"),
    [
        (
            "gemma4_multimodal",
            "model.language_model.layers.2.self_attn.k_proj.weight "
            "model.language_model.layers.3.self_attn.v_proj.weight "
            "model.language_model.layers.3.self_attn.k_norm.weight "
            "model.audio_tower.layers.0.self_attn.q_proj.input_max "
            "model.embed_audio.embedding_projection.weight model.vision_embedder.pos_embedding",
        ),
        ("nemotron_h", "mtp.layers.0.eh_proj.weight mtp.layers.1.mixer.experts.0.up_proj.weight"),
        ("qwen3_5_multimodal", "mtp.fc.weight mtp.layers.0.self_attn.q_proj.weight"),
    ],
    ids=lambda value: value[:18],
)
def test_tensors_that_the_text_model_does_not_use(tmp_path, family, extras):
    scalars = dict.fromkeys(extras.split(), torch.tensor(1.0))
    assert_same(*saved(tmp_path, family, lambda tensors, _: tensors | scalars))


def test_keys_of_a_layer_that_has_its_own_are_not_dropped(tmp_path):
    extra = {"model.layers.1.self_attn.v_proj.weight": torch.ones(32, 48)}
    with pytest.raises(ModelError, match=r"layers\.1\.self_attn\.v_proj"):
        saved(tmp_path, "gemma4", lambda tensors, _: tensors | extra)


def test_mxfp4_experts_under_a_config_that_does_not_say_so(tmp_path):
    blocks = {"model.layers.0.mlp.experts.down_proj_blocks": torch.ones(4, dtype=torch.uint8)}
    with pytest.raises(ModelError, match="down_proj_blocks' marks a quantized checkpoint"):
        saved(tmp_path, "gpt_oss", lambda tensors, _: tensors | blocks)


def test_float32_vectors_among_bfloat16_matrices(tmp_path):
    def mixed(tensors, _):
        return {name: t if t.ndim == 1 else t.bfloat16() for name, t in tensors.items()}

    plain, changed = saved(tmp_path, "qwen3_5", mixed)
    for weight in weights(plain.program):
        found = changed.read(weight)
        assert found.dtype.name == ("bfloat16" if weight.shape[1:] else "float32")
        np.testing.assert_array_equal(found, plain.read(weight).astype(found.dtype))


def test_mistrals_own_format_beside_the_shards(tmp_path):
    random_module("mistral3").save_pretrained(tmp_path, max_shard_size="100KB")
    save_file({"tok_embeddings.weight": torch.ones(2)}, tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text("{}")
    files = open_model(str(tmp_path), Hub(), None, None).weight_files
    assert len(files) > 1 and all(file.startswith("model-") for file in files)
