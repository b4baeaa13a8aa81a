"""Llama, and the families that differ from it in a few settings."""

from multigraft.model.gguf.keys import Keys
from multigraft.model.gguf.settings.common import (
    Settings,
    decoder,
    experts,
    rope_by_kind,
    windows,
)


def llama(keys: Keys) -> Settings:
    """Mistral and Mixtral are written as Llama, as a rule without their window."""
    window = {"sliding_window": keys.count("attention.sliding_window", 0) or None}
    if keys.count("expert_count", 0):
        return decoder(keys, "mixtral") | experts(keys, "num_local_experts") | window
    if window["sliding_window"]:
        return decoder(keys, "mistral") | window
    return decoder(keys, "llama") | {"mlp_bias": keys.has("ffn_down.bias")}


def mistral3(keys: Keys) -> Settings:
    settings = llama(keys)
    if beta := keys.number("attention.temperature_scale", 0):
        settings["rope_parameters"]["llama_4_scaling_beta"] = beta
        settings["model_type"] = "ministral3"
    return settings


def smollm3(keys: Keys) -> Settings:
    settings = decoder(keys, "smollm3") | {"mlp_bias": keys.has("ffn_down.bias")}
    if "attention.rope_pattern" in keys:
        settings["no_rope_layers"] = keys.by_layer("attention.rope_pattern")
    return settings


def phi3(keys: Keys) -> Settings:
    settings = decoder(keys, "phi3")
    rope = settings["rope_parameters"]
    original = rope.get("original_max_position_embeddings", settings["max_position_embeddings"])
    window = keys.count("attention.sliding_window", 0) or None
    return settings | {"original_max_position_embeddings": original, "sliding_window": window}


def olmo(keys: Keys) -> Settings:
    """OLMo 2 is OLMo 3 without windows."""
    settings = decoder(keys, "olmo3") | windows(keys, 4)
    full = settings["rope_parameters"]
    return settings | rope_by_kind(keys, full, full["rope_theta"])


def gpt_oss(keys: Keys) -> Settings:
    settings = decoder(keys, "gpt_oss") | windows(keys, 2) | experts(keys, "num_local_experts")
    keys.one_of("rope.freq_base_swa", keys.get("rope.freq_base", 10000.0))
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"]["truncate"] = False  # as in the releases, and not in llama.cpp
    return settings | {"intermediate_size": keys.size("expert_feed_forward_length")}
