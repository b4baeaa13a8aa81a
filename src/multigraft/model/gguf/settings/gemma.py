"""Gemma 2, 3 and 4."""

from multigraft.model.gguf.keys import Keys
from multigraft.model.gguf.rope import rope_parameters
from multigraft.model.gguf.settings.common import (
    FULL,
    SLIDING,
    Settings,
    basics,
    decoder,
    rope_by_kind,
    sizes,
    windows,
)


def _query_scale(keys: Keys, settings: Settings, layers_of_27b: int) -> Settings:
    """The converter drops the scale. Only the 27B models divide by other than the head's size."""
    by_width = settings["hidden_size"] // max(settings["num_attention_heads"], 1)
    scalar = by_width if len(keys.layers) == layers_of_27b else settings["head_dim"]
    return {"query_pre_attn_scalar": scalar}


def gemma2(keys: Keys) -> Settings:
    settings = decoder(keys, "gemma2") | windows(keys, 2, window=4096)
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
    rope = rope_by_kind(keys, rope_parameters(keys, settings["head_dim"]), 10000.0)
    cap = {"final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None}
    return settings | windows(keys, 6) | rope | cap


def gemma3(keys: Keys) -> Settings:
    settings = _since_gemma3(keys, sizes(keys, "gemma3_text"))
    return settings | _query_scale(keys, settings, 62)


def gemma4(keys: Keys) -> Settings:
    settings = _since_gemma3(keys, basics(keys, "gemma4_text"))
    if (kinds := settings["layer_types"])[-1] != FULL:  # transformers would make it so.
        raise keys.wrong("attention.sliding_window_pattern", "no window in the last layer")
    local_size = keys.count("attention.key_length_swa")
    keys.one_of("rope.dimension_count_swa", local_size)
    kv_heads = keys.by_layer("attention.head_count_kv", settings["num_attention_heads"])
    inner, first_full = keys.by_layer("feed_forward_length"), kinds.index(FULL)
    if keys.has("ffn_gate_inp.weight"):
        settings |= {
            "enable_moe_block": True,
            "num_experts": keys.count("expert_count"),
            "top_k_experts": keys.count("expert_used_count"),
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        }
    has_values = any(keys.has(f"attn_{name}.weight", first_full) for name in ("v", "qkv"))
    head_sizes = {FULL: settings["head_dim"], SLIDING: local_size}
    return settings | {
        "head_dim": local_size,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            layer: {"head_dim": head_sizes[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": settings["vocab_size"],
    }
