"""Respell the keys and tensors of a file from Ollama's converter as llama.cpp's writes them."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2"}
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {
    "gemma4": {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"},
    "gptoss": {
        "attn_out.bias": "attn_output.bias",
        "attn_out.weight": "attn_output.weight",
        "attn_sinks": "attn_sinks.weight",
        "ffn_norm.weight": "post_attention_norm.weight",
    },
    "lfm2": {"output_norm.weight": "token_embd_norm.weight"},
    **{name: {"ssm_dt": "ssm_dt.bias"} for name in ("qwen35", "qwen35moe", "qwen3next")},
}
_LAYER = re.compile(r"(blk\.\d+\.|)(.*)", re.DOTALL)
_PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken"}
_LLAMA3_END = 128009


def respelled(
    metadata: dict[str, Any], tensors: dict[str, T]
) -> tuple[dict[str, Any], dict[str, T]]:
    """A name whose other spelling is there too stays as it is, to be refused."""
    old = metadata.get("general.architecture")
    # Ollama's first gpt-oss interleaves its gates' rows, under the name of another layout.
    is_interleaved = old == "gptoss" and "blk.0.ffn_gate_up_exps.weight" in tensors
    if not isinstance(old, str) or is_interleaved:
        return metadata, tensors
    new, prefix = _ARCHITECTURES.get(old, old), f"{old}."
    keys = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    others = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
    others |= {"general.architecture": new} | _tokenizer_keys(new, others)
    keys = {f"{new}.{key}": value for key, value in _model_keys(old, keys).items()}
    renamed, names = _TENSORS.get(old, {}), {}
    for name in tensors:
        layer, rest = _LAYER.findall(name)[0]
        names[name] = layer + renamed.get(rest, rest)
    return others | keys, _renamed(tensors, names)


def _renamed(values: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    return {
        name if (other := names.get(name, name)) in values else other: value
        for name, value in values.items()
    }


def _model_keys(architecture: str, written: dict[str, Any]) -> dict[str, Any]:
    """Ollama leaves out the settings that its own engine assumes."""
    keys = _renamed(written, _KEYS)
    if keys.get("rope.scaling.type") in ("", "default"):
        keys["rope.scaling.type"] = "none"
    if architecture == "gptoss":
        size = keys.get("feed_forward_length", 0)
        keys = {"rope.scaling.type": "yarn", "expert_feed_forward_length": size} | keys
        if not keys.get("rope.scaling.original_context_length"):
            keys["rope.scaling.original_context_length"] = 4096
    if architecture == "gemma3":
        if "rope.global.freq_base" in written:  # That converter made up a cap of 30.
            keys.pop("final_logit_softcapping", None)
        if "vision.block_count" in keys:  # Only the sizes with a vision tower scale positions.
            assumed = {"rope.freq_base": 1e6, "rope.scaling.factor": 8.0}
            keys = assumed | {"attention.layer_norm_rms_epsilon": 1e-6} | keys
    return keys


def _tokenizer_keys(architecture: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    model, tokens = (metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "tokens"))
    if model == "llama" and architecture.startswith("gemma"):
        keys["add_space_prefix"] = metadata.get("tokenizer.ggml.add_space_prefix", False)
        if architecture == "gemma4" and "tokenizer.ggml.merges" in metadata:
            keys["model"] = "gemma4"
    if model == "gpt2" and metadata.get("tokenizer.ggml.pre", "") in ("", "default"):
        if isinstance(tokens, list) and tokens[_LLAMA3_END : _LLAMA3_END + 1] == ["<|eot_id|>"]:
            keys["pre"] = "llama-bpe"
        elif architecture in _PRE_TOKENIZERS:
            keys["pre"] = _PRE_TOKENIZERS[architecture]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
