"""What the families' settings share."""

from typing import Any

from multigraft.errors import ModelError
from multigraft.model.gguf.keys import Keys
from multigraft.model.gguf.rope import rope_parameters

Settings = dict[str, Any]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def basics(keys: Keys, model_type: str, eps: str = "rms_norm_eps") -> Settings:
    hidden, heads = keys.count("embedding_length"), keys.size("attention.head_count")
    # For some families, the converter writes an RMS norm's epsilon under a layer norm's key.
    is_rms = "attention.layer_norm_rms_epsilon" in keys
    is_rms |= "attention.layer_norm_epsilon" not in keys
    if not (embedding := keys.tensors.get("token_embd.weight")) or not embedding.shape:
        raise ModelError("the matrix token_embd.weight is missing")
    settings = {
        "model_type": model_type,
        "vocab_size": embedding.shape[0],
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


def sizes(keys: Keys, model_type: str, eps: str = "rms_norm_eps") -> Settings:
    settings = basics(keys, model_type, eps)
    return settings | {
        "intermediate_size": keys.size("feed_forward_length", 1),  # A mixture may have none.
        "num_key_value_heads": keys.size(
            "attention.head_count_kv", settings["num_attention_heads"]
        ),
    }


def decoder(keys: Keys, model_type: str, eps: str = "rms_norm_eps") -> Settings:
    settings = sizes(keys, model_type, eps)
    return settings | {"rope_parameters": rope_parameters(keys, settings["head_dim"])}


def experts(keys: Keys, count: str = "num_experts") -> Settings:
    return {
        count: keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def windows(keys: Keys, period: int, window: int = 0) -> Settings:
    """Unless the file has a pattern, the last layer of each period has no window."""
    window, key = keys.count("attention.sliding_window", window), "attention.sliding_window_pattern"
    if isinstance(keys.get(key, None), list):
        slides = keys.by_layer(key)
    else:
        period = keys.count(key, period)
        slides = [not period or (layer + 1) % period for layer in keys.layers]
    kinds = [SLIDING if window and each else FULL for each in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def rope_by_kind(keys: Keys, full: Settings, local_base: float) -> Settings:
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", local_base)}
    return {"rope_parameters": {FULL: full, SLIDING: local}}
