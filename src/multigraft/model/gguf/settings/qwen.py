"""The Qwen families."""

from multigraft.model.gguf.keys import Keys
from multigraft.model.gguf.settings.common import (
    FULL,
    LINEAR,
    Settings,
    decoder,
    experts,
)


def qwen1(keys: Keys) -> Settings:
    settings = decoder(keys, "qwen", "layer_norm_epsilon")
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
    return experts(keys) | {"moe_intermediate_size": size, "norm_topk_prob": True}


def qwen3_moe(keys: Keys) -> Settings:
    return decoder(keys, "qwen3_moe") | _qwen_experts(keys)


def qwen_hybrid(keys: Keys, model_type: str) -> Settings:
    settings, heads = decoder(keys, model_type), keys.count("ssm.time_step_rank")
    keys.one_of("ssm.v_head_reordered", model_type != "qwen3_next")  # Only Ollama writes this.
    settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    if model_type != "qwen3_5_text":
        shared = keys.size("expert_shared_feed_forward_length")
        settings |= _qwen_experts(keys) | {"shared_expert_intermediate_size": shared}
    return settings | {
        "layer_types": [LINEAR if keys.has("ssm_a", layer) else FULL for layer in keys.layers],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // max(heads, 1),
    }
