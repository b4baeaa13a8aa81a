"""GPT-2 and MPT, whose configs have other names for the sizes."""

from multigraft.model.gguf.keys import Keys
from multigraft.model.gguf.settings.common import (
    Settings,
    sizes,
)


def gpt2(keys: Keys) -> Settings:
    settings = sizes(keys, "gpt2", "layer_norm_epsilon")
    names = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    return {names.get(key, key): value for key, value in settings.items()}


def mpt(keys: Keys) -> Settings:
    settings = sizes(keys, "mpt", "layer_norm_epsilon")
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
