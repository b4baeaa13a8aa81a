"""The config of a small model of each family, with every feature on, and their vocabulary."""

import re

_WORDS = " the and of to in is that it for you with was on as are what hello world story user"
_PREFIXES = [word[:end] for word in re.findall(r" \w+", _WORDS) for end in range(2, len(word) + 1)]
PIECES = [bytes([byte]) for byte in range(256)] + [p.encode() for p in dict.fromkeys(_PREFIXES)]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

WINDOW = 20
TOKENS = {
    "vocab_size": len(PIECES) + len(SPECIAL),
    "bos_token_id": None,
    "eos_token_id": len(PIECES),
    "pad_token_id": None,
}
_LLAMA = TOKENS | {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 0.05,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}
_BIASED = _LLAMA | {"attention_bias": True, "head_dim": 16}
_WINDOWED = {"sliding_window": WINDOW}
_QWEN_WINDOWS = _WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}
_GEMMA2 = _BIASED | _WINDOWED | {"query_pre_attn_scalar": 9}
_GEMMA3 = _GEMMA2 | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
    },
}
_SCALED = {"rope_theta": 300.0, "factor": 8.0, "original_max_position_embeddings": 32}
_YARN = {"rope_parameters": _SCALED | {"rope_type": "yarn"}, "max_position_embeddings": 256}
_LLAMA3 = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 300.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.5, 2.0, 3.0],
    "long_factor": [2.0, 5.0, 9.0],
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_BY_KIND = {
    _SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    _FULL: {
        "rope_type": "proportional",
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.5,
        "factor": 2.0,
    },
}
_EXPERTS = {"moe_intermediate_size": 24, "num_experts": 6, "num_experts_per_tok": 3}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 40}
_QWEN3_5 = _BIASED | {
    "num_hidden_layers": 3,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
    "rope_parameters": _LLAMA["rope_parameters"] | {"partial_rotary_factor": 0.75},
}
_MROPE = {"mrope_section": [2, 2, 2], "mrope_interleaved": True}
_QWEN3_5_TEXT = _QWEN3_5 | {"rope_parameters": _QWEN3_5["rope_parameters"] | _MROPE}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
_GEMMA4_UNIFIED = _BIASED | {
    "sliding_window": WINDOW,
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL] * 2,
    "rope_parameters": _BY_KIND,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 6.0,
}
_GEMMA4 = _GEMMA4_UNIFIED | {
    "vocab_size_per_layer_input": TOKENS["vocab_size"],
    "hidden_size_per_layer_input": 12,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
_LFM2 = {key: value for key, value in _LLAMA.items() if key != "rms_norm_eps"} | {
    "norm_eps": 0.05,
    "num_hidden_layers": 3,
    "layer_types": ["conv", _FULL, "conv"],
    "conv_bias": True,
}
_MULTIPLIERS = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "logits_scaling": 1.5,
    "residual_multiplier": 0.6,
}
_MINISTRAL3 = _LLAMA | {
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rope_parameters": _YARN["rope_parameters"] | {"llama_4_scaling_beta": 0.5},
}

SETTINGS = {
    "gemma": _BIASED | {"num_key_value_heads": 1},
    "gemma2": _GEMMA2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0},
    "gemma3": _GEMMA3 | {"model_type": "gemma3_text", "final_logit_softcapping": 6.0},
    "gemma3_multimodal": {
        "model_type": "gemma3",
        "text_config": _GEMMA3,
        "vision_config": _VISION | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "gemma4": _GEMMA4 | {"model_type": "gemma4_text"},
    "gemma4_multimodal": {
        "model_type": "gemma4",
        "text_config": _GEMMA4 | {"attention_k_eq_v": False, "pad_token_id": 0},
        "vision_config": _VISION | {"num_attention_heads": 2, "num_key_value_heads": 2},
    },
    "gemma4_unified": _GEMMA4_UNIFIED | {"model_type": "gemma4_unified_text"},
    "gpt_oss": _BIASED
    | _WINDOWED
    | _YARN
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.2},
    "granite": _BIASED | _MULTIPLIERS | {"mlp_bias": True},
    "granite4": _BIASED
    | _MULTIPLIERS
    | {
        "model_type": "granitemoehybrid",
        "layer_types": [_LINEAR, _FULL],
        "position_embedding_type": "rope",
        "num_local_experts": 4,
        "shared_intermediate_size": 40,
        "mamba_n_heads": 6,
        "mamba_n_groups": 2,
        "mamba_d_state": 10,
        "mamba_chunk_size": 16,
        "mamba_proj_bias": True,
    },
    "lfm2": _LFM2 | {"block_multiple_of": 16, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": _LFM2
    | _WINDOWED
    | {
        "layer_types": ["conv", _SLIDING, _FULL],
        "rope_parameters": _BY_KIND,
        "attention_bias": True,
        "head_dim": 16,
    },
    "llama3": _BIASED | {"model_type": "llama", "mlp_bias": True, "rope_parameters": _LLAMA3},
    "ministral": _LLAMA
    | _WINDOWED
    | {"head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": _MINISTRAL3 | _WINDOWED,
    "mistral": _LLAMA | _WINDOWED | {"head_dim": 16, "max_position_embeddings": 32768},
    "mistral3": {
        "text_config": _MINISTRAL3 | {"model_type": "ministral3"},
        "vision_config": _VISION | {"num_attention_heads": 2, "head_dim": 4, "patch_size": 4},
    },
    "mixtral": _LLAMA | _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mpt": TOKENS
    | {
        "d_model": 48,
        "n_heads": 6,
        "n_layers": 2,
        "layer_norm_epsilon": 0.05,
        "attn_config": {"clip_qkv": 1.5, "softmax_scale": 0.6},
    },
    "nemotron_h": TOKENS
    | {
        "hidden_size": 48,
        "intermediate_size": 80,
        "hybrid_override_pattern": "M*-EM",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "layer_norm_epsilon": 0.05,
        "mamba_num_heads": 6,
        "mamba_head_dim": 12,
        "n_groups": 2,
        "ssm_state_size": 10,
        "chunk_size": 16,
        "time_step_limit": [0.8, 2.0],
        "use_bias": True,
        "mlp_bias": True,
        "n_routed_experts": 9,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
        "moe_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 40,
        "moe_latent_size": 20,
    },
    "olmo3": _BIASED
    | _WINDOWED
    | {
        "layer_types": [_SLIDING, _FULL],
        "max_position_embeddings": 256,
        "rope_parameters": _BY_KIND | {_FULL: _YARN["rope_parameters"]},
    },
    "phi3": _LLAMA | _WINDOWED | {"rope_parameters": _LONGROPE},
    # The Qwen 2 model from which the checkpoint is made. Qwen 1 has 208 special tokens.
    "qwen1": _LLAMA
    | {"model_type": "qwen2", "num_key_value_heads": 4, "vocab_size": len(PIECES) + 208},
    "qwen2": _LLAMA | _QWEN_WINDOWS | _YARN | {"tie_word_embeddings": True},
    "qwen3": _BIASED | _QWEN_WINDOWS | _YARN,
    "qwen3_5": _QWEN3_5_TEXT | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": _QWEN3_5_TEXT | _SHARED | {"model_type": "qwen3_5_moe_text"},
    "qwen3_5_multimodal": {
        "model_type": "qwen3_5",
        "text_config": _QWEN3_5_TEXT,
        "vision_config": _QWEN_VISION | {"out_hidden_size": 48, "num_position_embeddings": 4},
        "tie_word_embeddings": True,
    },
    "qwen3_moe": _BIASED
    | _QWEN_WINDOWS
    | {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [1],
        "moe_intermediate_size": 24,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
    },
    "qwen3_next": _QWEN3_5 | _SHARED | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "smollm3": _BIASED
    | _WINDOWED
    | {"mlp_bias": True, "use_sliding_window": True, "no_rope_layer_interval": 2},
}
