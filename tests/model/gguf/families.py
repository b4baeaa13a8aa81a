"""A small model of each family, without the settings that llama.cpp's converter drops."""

from tests.model import small
from tests.model.settings import SETTINGS

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_NO_WINDOW = {"sliding_window": None}
_QWEN = {"use_sliding_window": False}
_GEMMA = {"query_pre_attn_scalar": 16}  # the head's size
_GEMMA3 = _GEMMA | {"num_hidden_layers": 6, "layer_types": None}
_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 40}
_NEMOTRON = {"time_step_limit": [0.0, 1e30]}
_LONGROPE = {"max_position_embeddings": 512, "original_max_position_embeddings": 256}
_MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}


def _with_rope(family, **more):
    return {"rope_parameters": SETTINGS[family]["rope_parameters"] | more}


_CHANGES = {
    "gemma2": _GEMMA,
    "gemma3": _GEMMA3,
    "gemma3_multimodal": _GEMMA3,
    "gpt_oss": {"swiglu_limit": 7.0} | _with_rope("gpt_oss", truncate=False),
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "ministral": {"layer_types": [_FULL] * 2},
    "ministral3": _NO_WINDOW | _with_rope("ministral3", **_MSCALE),
    "mistral": _NO_WINDOW,
    "mixtral": _NO_WINDOW,
    "mpt": {"attn_config": {"clip_qkv": 1.5}},
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "M*EM"},
    "phi3": _LONGROPE,
    "qwen2": _QWEN,
    "qwen3": _QWEN | _with_rope("qwen3", attention_factor=1.4, beta_fast=4.0),
    "qwen3_moe": _QWEN | {"num_hidden_layers": 2, "decoder_sparse_step": 1, "mlp_only_layers": []},
    "qwen3_next": {"norm_topk_prob": True, "mlp_only_layers": []},
    "smollm3": _QWEN | _NO_WINDOW | {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
}
# Each is one of `SETTINGS`, with changes.
CASES = {family: (family, _CHANGES.get(family, {})) for family in SETTINGS} | {
    "granite4_dense": ("granite4", _DENSE | {"position_embedding_type": "nope"}),
    "granite4_only_experts": ("granite4", {"layer_types": [_FULL] * 2}),
    "granite4_without_mamba": ("granite4", _DENSE | {"layer_types": [_FULL] * 2}),
    "nemotron_h_dense": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M*-M"}),
    "gpt2": ("gpt2", {}),
}


def small_model(case, folder, **more):
    """The folder of the checkpoint, and transformers' model. `more` changes the text model."""
    family, changes = CASES[case]
    changes = changes | more
    if text := SETTINGS.get(family, {}).get("text_config"):
        changes = {"text_config": text | changes}
    module = small.random_module(family, **changes)
    return small.small_model(family, folder, module), module
