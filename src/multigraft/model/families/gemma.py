"""Gemma 1, 2 and 3."""

from dataclasses import replace
from typing import Any

from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.mlp import Mlp
from multigraft.model.families import fields, llama
from multigraft.model.families.llama import LAYER
from multigraft.model.spec import Spec


def gemma(config: Any, max_model_len: int | None) -> Spec:
    mlp = llama.mlp(config)
    if getattr(config, "hidden_activation", None):  # In later releases, this overrules hidden_act.
        mlp = replace(mlp, activation=fields.activation(config, "hidden_activation"))
    elif mlp.activation == "gelu":  # The first releases were trained with its tanh form.
        mlp = replace(mlp, activation="gelu_tanh")
    return _common(llama.decoder(config, max_model_len, mlp), config)


def gemma2(config: Any, max_model_len: int | None) -> Spec:
    spec = llama.decoder(config, max_model_len, sandwiched_mlp(config), windowed=True)
    cap = fields.positive(config, "attn_logit_softcapping", absent=0.0)
    return _since_gemma2(spec.with_blocks(Attention, soft_cap=cap), config)


def gemma3(config: Any, max_model_len: int | None) -> Spec:
    fields.one_of(config, "attn_logit_softcapping", None)  # transformers ignores this cap.
    kinds = fields.layer_types(config, "full_attention", "sliding_attention")
    blocks, length = llama.attention_by_kind(config, max_model_len, kinds)
    spec = llama.stack(config, ((blocks[kind], sandwiched_mlp(config)) for kind in kinds), length)
    return _since_gemma2(spec.with_blocks(Attention, query_key_norms=llama.QUERY_KEY_NORMS), config)


def gemma3_multimodal(config: Any, max_model_len: int | None) -> Spec:
    fields.one_of(config.text_config, "final_logit_softcapping", None)  # transformers ignores it.
    return llama.text_model(gemma3(config.text_config, max_model_len), config)


def sandwiched_mlp(config: Any) -> Mlp:
    return replace(
        llama.mlp(config, activation="hidden_activation"),
        norm=LAYER + "pre_feedforward_layernorm",
        output_norm=LAYER + "post_feedforward_layernorm",
    )


def _since_gemma2(spec: Spec, config: Any) -> Spec:
    scale = fields.positive(config, "query_pre_attn_scalar") ** -0.5
    spec = _common(spec, config).with_blocks(Attention, scale=scale, output_norm=llama.MLP_NORM)
    return replace(spec, logit_cap=fields.positive(config, "final_logit_softcapping", absent=0.0))


def _common(spec: Spec, config: Any) -> Spec:
    fields.one_of(config, "use_bidirectional_attention", False)
    spec = llama.with_attention_bias(spec, config)
    return replace(
        spec, norms=replace(spec.norms, offset=1.0), embedding_scale=spec.hidden_size**0.5
    )
