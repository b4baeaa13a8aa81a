"""The config.json that a GGUF file was made from, as far as the file tells.

Where the converter drops a setting, it has the value that llama.cpp assumes, or that all of the
family's releases have.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from multigraft.model.gguf.keys import Keys
from multigraft.model.gguf.rope import rope_parameters

Settings = dict[str, Any]

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SIGMOID = 2  # of expert_gating_func


def _common(keys: Keys, model_type: str, eps: str = "rms_norm_eps") -> Settings:
    hidden, heads = keys.count("embedding_length"), keys.size("attention.head_count")
    # For some families, the converter writes an RMS norm's epsilon under a layer norm's key.
    is_rms = "attention.layer_norm_rms_epsilon" in keys
    is_rms |= "attention.layer_norm_epsilon" not in keys
    embedding = keys.tensors.get("token_embd.weight")
    settings = {
        "model_type": model_type,
        "vocab_size": embedding.shape[0] if embedding and embedding.shape else 1,
        "hidden_size": hidden,
        "num_hidden_layers": len(keys.layers),
        "num_attention_heads": heads,
        "head_dim": keys.count("attention.key_length", hidden // max(heads, 1)),
        "max_position_embeddings": keys.count("context_length"),
        eps: keys.number(f"attention.layer_norm_{'rms_' * is_rms}epsilon"),
        "attention_bias": keys.has("attn_output.bias"),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
    }
    return settings | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


def _sizes(keys: Keys, model_type: str, eps: str = "rms_norm_eps") -> Settings:
    settings = _common(keys, model_type, eps)
    return settings | {
        "intermediate_size": keys.size("feed_forward_length", 1),  # A mixture may have none.
        "num_key_value_heads": keys.size(
            "attention.head_count_kv", settings["num_attention_heads"]
        ),
    }


def _decoder(keys: Keys, model_type: str, eps: str = "rms_norm_eps") -> Settings:
    settings = _sizes(keys, model_type, eps)
    return settings | {"rope_parameters": rope_parameters(keys, settings["head_dim"])}


def _experts(keys: Keys, count: str = "num_experts") -> Settings:
    return {
        count: keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def _windows(keys: Keys, period: int, window: int = 0) -> Settings:
    """Unless the file has a pattern, the last layer of each period has no window."""
    window, key = keys.count("attention.sliding_window", window), "attention.sliding_window_pattern"
    if isinstance(keys.get(key, None), list):
        slides = keys.by_layer(key)
    else:
        period = keys.count(key, period)
        slides = [not period or (layer + 1) % period for layer in keys.layers]
    kinds = [_SLIDING if window and each else _FULL for each in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _rope_by_kind(keys: Keys, full: Settings, local_base: float) -> Settings:
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", local_base)}
    return {"rope_parameters": {_FULL: full, _SLIDING: local}}


def _llama(keys: Keys) -> Settings:
    """Mistral and Mixtral are written as Llama, as a rule without their window."""
    window = {"sliding_window": keys.count("attention.sliding_window", 0) or None}
    if keys.count("expert_count", 0):
        return _decoder(keys, "mixtral") | _experts(keys, "num_local_experts") | window
    if window["sliding_window"]:
        return _decoder(keys, "mistral") | window
    return _decoder(keys, "llama") | {"mlp_bias": keys.has("ffn_down.bias")}


def _mistral3(keys: Keys) -> Settings:
    settings = _llama(keys)
    if beta := keys.number("attention.temperature_scale", 0):
        settings["rope_parameters"]["llama_4_scaling_beta"] = beta
        settings["model_type"] = "ministral3"
    return settings


def _smollm3(keys: Keys) -> Settings:
    settings = _decoder(keys, "smollm3") | {"mlp_bias": keys.has("ffn_down.bias")}
    if "attention.rope_pattern" in keys:
        settings["no_rope_layers"] = keys.by_layer("attention.rope_pattern")
    return settings


def _phi3(keys: Keys) -> Settings:
    settings = _decoder(keys, "phi3")
    rope = settings["rope_parameters"]
    original = rope.get("original_max_position_embeddings", settings["max_position_embeddings"])
    window = keys.count("attention.sliding_window", 0) or None
    return settings | {"original_max_position_embeddings": original, "sliding_window": window}


def _olmo(keys: Keys) -> Settings:
    """OLMo 2 is OLMo 3 without windows."""
    settings = _decoder(keys, "olmo3") | _windows(keys, 4)
    full = settings["rope_parameters"]
    return settings | _rope_by_kind(keys, full, full["rope_theta"])


def _qwen1(keys: Keys) -> Settings:
    settings = _decoder(keys, "qwen", "layer_norm_epsilon")
    if (rope := settings["rope_parameters"])["rope_type"] != "default":
        raise keys.wrong("rope.scaling.type", "'none'")
    return settings | {
        "kv_channels": settings["head_dim"],
        "rotary_emb_base": rope["rope_theta"],
        "rotary_pct": rope.get("partial_rotary_factor", 1.0),
        "no_bias": not settings["attention_bias"],
        "use_dynamic_ntk": False,
        "use_logn_attn": False,
    }


def _qwen_experts(keys: Keys) -> Settings:
    size = keys.size("expert_feed_forward_length")
    return _experts(keys) | {"moe_intermediate_size": size, "norm_topk_prob": True}


def _qwen3_moe(keys: Keys) -> Settings:
    return _decoder(keys, "qwen3_moe") | _qwen_experts(keys)


def _qwen_hybrid(keys: Keys, model_type: str) -> Settings:
    settings, heads = _decoder(keys, model_type), keys.count("ssm.time_step_rank")
    settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    if model_type != "qwen3_5_text":
        shared = keys.size("expert_shared_feed_forward_length")
        settings |= _qwen_experts(keys) | {"shared_expert_intermediate_size": shared}
    return settings | {
        "layer_types": [_LINEAR if keys.has("ssm_a", layer) else _FULL for layer in keys.layers],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // max(heads, 1),
    }


def _query_scale(keys: Keys, settings: Settings, layers_of_27b: int) -> Settings:
    """The converter drops the scale. Only the 27B models divide by other than the head's size."""
    by_width = settings["hidden_size"] // max(settings["num_attention_heads"], 1)
    scalar = by_width if len(keys.layers) == layers_of_27b else settings["head_dim"]
    return {"query_pre_attn_scalar": scalar}


def _gemma2(keys: Keys) -> Settings:
    settings = _decoder(keys, "gemma2") | _windows(keys, 2, window=4096)
    keys.one_of("rope.freq_base_swa", keys.get("rope.freq_base", 10000.0))
    return (
        settings
        | _query_scale(keys, settings, 46)
        | {
            "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0) or None,
            "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0) or None,
        }
    )


def _since_gemma3(keys: Keys, settings: Settings) -> Settings:
    rope = _rope_by_kind(keys, rope_parameters(keys, settings["head_dim"]), 10000.0)
    cap = {"final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None}
    return settings | _windows(keys, 6) | rope | cap


def _gemma3(keys: Keys) -> Settings:
    settings = _since_gemma3(keys, _sizes(keys, "gemma3_text"))
    return settings | _query_scale(keys, settings, 62)


def _gemma4(keys: Keys) -> Settings:
    settings = _since_gemma3(keys, _common(keys, "gemma4_text"))
    if (kinds := settings["layer_types"])[-1] != _FULL:  # transformers would make it so.
        raise keys.wrong("attention.sliding_window_pattern", "no window in the last layer")
    local_size = keys.count("attention.key_length_swa")
    keys.one_of("rope.dimension_count_swa", local_size)
    kv_heads = keys.by_layer("attention.head_count_kv", settings["num_attention_heads"])
    inner, first_full = keys.by_layer("feed_forward_length"), kinds.index(_FULL)
    if keys.has("ffn_gate_inp.weight"):
        settings |= {
            "enable_moe_block": True,
            "num_experts": keys.count("expert_count"),
            "top_k_experts": keys.count("expert_used_count"),
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        }
    keys.ignore("expert_feed_forward_length")
    has_values = any(keys.has(f"attn_{name}.weight", first_full) for name in ("v", "qkv"))
    sizes = {_FULL: settings["head_dim"], _SLIDING: local_size}
    return settings | {
        "head_dim": local_size,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            layer: {"head_dim": sizes[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": settings["vocab_size"],
    }


def _gpt_oss(keys: Keys) -> Settings:
    settings = _decoder(keys, "gpt_oss") | _windows(keys, 2) | _experts(keys, "num_local_experts")
    keys.one_of("rope.freq_base_swa", keys.get("rope.freq_base", 10000.0))
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"]["truncate"] = False  # as in the releases, and not in llama.cpp
    return settings | {"intermediate_size": keys.size("expert_feed_forward_length")}


def _multipliers(keys: Keys, head_size: int) -> Settings:
    return {
        "attention_multiplier": keys.number("attention.scale", 0) or max(head_size, 1) ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "logits_scaling": keys.number("logit_scale", 0) or 1.0,
    }


def _granite(keys: Keys) -> Settings:
    """Granite 4 without Mamba layers has this architecture too, and other module names."""
    if "expert_shared_feed_forward_length" in keys:
        return _granite4(keys)
    settings = _decoder(keys, "granite") | {"mlp_bias": keys.has("ffn_down.bias")}
    keys.one_of("rope.scaling.finetuned", True)
    return settings | _multipliers(keys, settings["head_dim"])


def _granite4(keys: Keys) -> Settings:
    # llama.cpp takes this key to say whether there are rotary positions.
    if has_rope := keys.one_of("rope.scaling.finetuned", True, False):
        settings = _decoder(keys, "granitemoehybrid")
    else:
        settings = _sizes(keys, "granitemoehybrid")
        keys.ignore("rope.")
    settings |= _multipliers(keys, settings["head_dim"]) | {
        "position_embedding_type": "rope" if has_rope else "nope",
        "layer_types": [_LINEAR if keys.has("ssm_a", layer) else _FULL for layer in keys.layers],
        "num_local_experts": keys.count("expert_count", 0),
        "num_experts_per_tok": keys.count("expert_used_count", 0),
        "shared_intermediate_size": keys.size("expert_shared_feed_forward_length"),
    }
    if not keys.has("ssm_a"):
        keys.ignore("ssm.")
        return settings | {"mamba_n_heads": 1}
    return settings | {
        "mamba_n_heads": keys.count("ssm.time_step_rank"),
        "mamba_n_groups": keys.count("ssm.group_count"),
        "mamba_d_state": keys.count("ssm.state_size"),
        "mamba_d_conv": keys.count("ssm.conv_kernel"),
        "mamba_expand": keys.count("ssm.inner_size") // max(settings["hidden_size"], 1),
        "mamba_conv_bias": keys.has("ssm_conv1d.bias"),
        "mamba_proj_bias": keys.has("ssm_in.bias"),
    }


def _nemotron_h(keys: Keys) -> Settings:
    settings, heads = (
        _sizes(keys, "nemotron_h", "layer_norm_epsilon"),
        keys.count("ssm.time_step_rank"),
    )
    keys.ignore("rope.")  # The converter writes these keys, and the family has no positions.
    marks = {"ssm_a": _LINEAR, "attn_output.weight": _FULL, "ffn_gate_inp.weight": "moe"}
    kinds = [
        next((kind for name, kind in marks.items() if keys.has(name, layer)), "mlp")
        for layer in keys.layers
    ]
    if "moe" in kinds:
        keys.one_of("expert_gating_func", _SIGMOID)
        settings |= _experts(keys, "n_routed_experts") | {
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
            "moe_latent_size": keys.count("moe_latent_size", 0) or None,
            "n_shared_experts": keys.count("expert_shared_count", 1),
            "n_group": keys.count("expert_group_count", 0) or 1,
            "topk_group": keys.count("expert_group_used_count", 0) or 1,
            "norm_topk_prob": keys.one_of("expert_weights_norm", False, True),
            "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
        }
    else:
        keys.ignore("expert_", "moe_")  # transformers gives a dense model these settings too.
    return settings | {
        "layers_block_type": kinds,
        "mamba_num_heads": heads,
        "mamba_head_dim": keys.count("ssm.inner_size") // max(heads, 1),
        "n_groups": keys.count("ssm.group_count"),
        "ssm_state_size": keys.count("ssm.state_size"),
        "conv_kernel": keys.count("ssm.conv_kernel"),
        "use_conv_bias": keys.has("ssm_conv1d.bias"),
        "use_bias": keys.has("ssm_in.bias"),
        "mlp_bias": keys.has("ffn_down.bias") or keys.has("ffn_down_shexp.bias"),
    }


def _lfm(keys: Keys, model_type: str, attention: list[str] | None = None) -> Settings:
    kinds = attention or [_FULL] * len(keys.layers)
    return _decoder(keys, model_type, "norm_eps") | {
        "layer_types": [
            "conv" if keys.has("shortconv.conv.weight", layer) else kind
            for layer, kind in enumerate(kinds)
        ],
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "conv_bias": keys.has("shortconv.conv.bias"),
    }


def _lfm2(keys: Keys) -> Settings:
    return _lfm(keys, "lfm2") | {"block_auto_adjust_ff_dim": False}


def _lfm2_moe(keys: Keys) -> Settings:
    keys.one_of("expert_gating_func", _SIGMOID)
    return (
        _lfm(keys, "lfm2_moe")
        | _experts(keys)
        | {
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
            "num_dense_layers": keys.count("leading_dense_block_count", 0),
            "use_expert_bias": keys.has("exp_probs_b.bias"),
            "norm_topk_prob": keys.one_of("expert_weights_norm", True, False),
            "routed_scaling_factor": float(keys.number("expert_weights_scale", 0) or 1),
        }
    )


def _lfm3(keys: Keys) -> Settings:
    windows = _windows(keys, 1)
    settings = windows | _lfm(keys, "lfm3", windows["layer_types"])
    return (
        settings
        | _rope_by_kind(keys, settings["rope_parameters"], 10000.0)
        | {
            "use_attention_gate": keys.has("attn_gate.weight"),
            "use_sandwich_norm": keys.has("post_ffw_norm.weight"),
        }
    )


def _gpt2(keys: Keys) -> Settings:
    settings = _sizes(keys, "gpt2", "layer_norm_epsilon")
    names = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    return {names.get(key, key): value for key, value in settings.items()}


def _mpt(keys: Keys) -> Settings:
    settings = _sizes(keys, "mpt", "layer_norm_epsilon")
    bias_max, hidden = keys.number("attention.max_alibi_bias", 0), settings["hidden_size"]
    return settings | {
        "d_model": hidden,
        "n_heads": settings["num_attention_heads"],
        "n_layers": len(keys.layers),
        "max_seq_len": settings["max_position_embeddings"],
        # The product is rounded down, so aim at the middle of the next value.
        "expansion_ratio": (settings["intermediate_size"] + 0.5) / max(hidden, 1),
        "no_bias": not settings["attention_bias"],
        "attention_bias": None,
        "learned_pos_emb": "position_embd.weight" in keys.tensors,
        "attn_type": "grouped_query_attention",
        "kv_n_heads": settings["num_key_value_heads"],
        "alibi": bool(bias_max),
        "alibi_bias_max": bias_max,
        "clip_qkv": keys.number("attention.clamp_kqv", 0),
        "qk_ln": keys.has("attn_q_norm.weight"),
    }


SETTINGS: Mapping[str, Callable[[Keys], Settings]] = {
    "gemma": partial(_decoder, model_type="gemma"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitehybrid": _granite4,
    "granitemoe": _granite4,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "lfm3": _lfm3,
    "llama": _llama,
    "mistral3": _mistral3,
    "mpt": _mpt,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen": _qwen1,
    "qwen2": partial(_decoder, model_type="qwen2"),
    "qwen3": partial(_decoder, model_type="qwen3"),
    "qwen35": partial(_qwen_hybrid, model_type="qwen3_5_text"),
    "qwen35moe": partial(_qwen_hybrid, model_type="qwen3_5_moe_text"),
    "qwen3moe": _qwen3_moe,
    "qwen3next": partial(_qwen_hybrid, model_type="qwen3_next"),
    "smollm3": _smollm3,
}
