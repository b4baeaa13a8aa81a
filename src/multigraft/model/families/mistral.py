"""Mistral, Mixtral and Ministral 3."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from multigraft.model.blocks.attention import Attention
from multigraft.model.families import fields, llama
from multigraft.model.spec import Names, Spec


def mistral(config: Any, max_model_len: int | None) -> Spec:
    return llama.decoder(config, max_model_len, llama.mlp(config), windowed=True)


def mixtral(config: Any, max_model_len: int | None) -> Spec:
    module = llama.LAYER + "block_sparse_moe"
    mixture = llama.mixture(config, module, "intermediate_size", "num_local_experts")
    spec = llama.decoder(
        config, max_model_len, replace(mixture, parts=("w1", "w3", "w2")), windowed=True
    )
    return replace(spec, names=Names(respellings=((".mlp.", ".block_sparse_moe."),)))


def ministral3(config: Any, max_model_len: int | None) -> Spec:
    fields.one_of(config, "layer_types", None)  # transformers gives every layer the same window.
    spec, rope = mistral(config, max_model_len), SimpleNamespace(**config.rope_parameters)
    if getattr(rope, "llama_4_scaling_beta", None) in (None, 0):
        fields.one_of(config, "llama_4_scaling", None)  # Only vLLM reads it from there.
        return spec
    beta = fields.positive(rope, "llama_4_scaling_beta")
    growth = beta, fields.size(rope, "original_max_position_embeddings")
    return spec.with_blocks(Attention, query_growth=growth)


def mistral3(config: Any, max_model_len: int | None) -> Spec:
    kind = fields.one_of(config.text_config, "model_type", "mistral", "ministral", "ministral3")
    family = ministral3 if kind == "ministral3" else mistral
    return llama.text_model(family(config.text_config, max_model_len), config)
