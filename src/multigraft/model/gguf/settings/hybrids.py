"""Granite, Nemotron-H and LFM."""

from multigraft.model.gguf.keys import Keys
from multigraft.model.gguf.settings.common import (
    FULL,
    LINEAR,
    Settings,
    decoder,
    experts,
    rope_by_kind,
    sizes,
    windows,
)

_SIGMOID = 2  # of expert_gating_func


def _multipliers(keys: Keys, head_size: int) -> Settings:
    return {
        "attention_multiplier": keys.number("attention.scale", 0) or max(head_size, 1) ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "logits_scaling": keys.number("logit_scale", 0) or 1.0,
    }


def granite(keys: Keys) -> Settings:
    """Granite 4 without Mamba layers has this architecture too, and other module names."""
    if "expert_shared_feed_forward_length" in keys:
        return granite4(keys)
    settings = decoder(keys, "granite") | {"mlp_bias": keys.has("ffn_down.bias")}
    keys.one_of("rope.scaling.finetuned", True)
    return settings | _multipliers(keys, settings["head_dim"])


def granite4(keys: Keys) -> Settings:
    # llama.cpp takes this key to say whether there are rotary positions.
    if has_rope := keys.one_of("rope.scaling.finetuned", True, False):
        settings = decoder(keys, "granitemoehybrid")
    else:
        settings = sizes(keys, "granitemoehybrid")
        keys.ignore("rope.")
    settings |= _multipliers(keys, settings["head_dim"]) | {
        "position_embedding_type": "rope" if has_rope else "nope",
        "layer_types": [LINEAR if keys.has("ssm_a", layer) else FULL for layer in keys.layers],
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


def nemotron_h(keys: Keys) -> Settings:
    settings, heads = (
        sizes(keys, "nemotron_h", "layer_norm_epsilon"),
        keys.count("ssm.time_step_rank"),
    )
    keys.ignore("rope.")  # The converter writes these keys, and the family has no positions.
    marks = {"ssm_a": LINEAR, "attn_output.weight": FULL, "ffn_gate_inp.weight": "moe"}
    kinds = [
        next((kind for name, kind in marks.items() if keys.has(name, layer)), "mlp")
        for layer in keys.layers
    ]
    if "moe" in kinds:
        keys.one_of("expert_gating_func", _SIGMOID)
        settings |= experts(keys, "n_routed_experts") | {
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
    kinds = attention or [FULL] * len(keys.layers)
    return decoder(keys, model_type, "norm_eps") | {
        "layer_types": [
            "conv" if keys.has("shortconv.conv.weight", layer) else kind
            for layer, kind in enumerate(kinds)
        ],
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "conv_bias": keys.has("shortconv.conv.bias"),
    }


def lfm2(keys: Keys) -> Settings:
    return _lfm(keys, "lfm2") | {"block_auto_adjust_ff_dim": False}


def lfm2_moe(keys: Keys) -> Settings:
    keys.one_of("expert_gating_func", _SIGMOID)
    return (
        _lfm(keys, "lfm2_moe")
        | experts(keys)
        | {
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
            "num_dense_layers": keys.count("leading_dense_block_count", 0),
            "use_expert_bias": keys.has("exp_probs_b.bias"),
            "norm_topk_prob": keys.one_of("expert_weights_norm", True, False),
            "routed_scaling_factor": float(keys.number("expert_weights_scale", 0) or 1),
        }
    )


def lfm3(keys: Keys) -> Settings:
    local = windows(keys, 1)
    settings = local | _lfm(keys, "lfm3", local["layer_types"])
    return (
        settings
        | rope_by_kind(keys, settings["rope_parameters"], 10000.0)
        | {
            "use_attention_gate": keys.has("attn_gate.weight"),
            "use_sandwich_norm": keys.has("post_ffw_norm.weight"),
        }
    )
