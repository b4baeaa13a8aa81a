"""Gemma 4."""

from dataclasses import replace
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.block import Block, LayerScale, Parallel
from multigraft.model.blocks.layer_inputs import LayerInputGate, LayerInputs
from multigraft.model.families import fields, gemma, llama
from multigraft.model.families.llama import LAYER
from multigraft.model.spec import Layer, Names, Spec

# transformers reads only these from a layer's own config.
PER_LAYER_FIELDS = frozenset({"head_dim", "num_key_value_heads"})


def gemma4(config: Any, max_model_len: int | None) -> Spec:
    fields.one_of(config, "use_bidirectional_attention", None, "vision")
    fields.one_of(config, "attn_logit_softcapping", None)  # transformers ignores this cap.
    kinds = fields.layer_types(config, "full_attention", "sliding_attention")
    num_own = len(kinds) - fields.count(config, "num_kv_shared_layers", len(kinds) - 1)
    last_own = {kind: index for index, kind in enumerate(kinds[:num_own])}
    if last_own.keys() != {*kinds}:
        raise ModelError("num_kv_shared_layers leaves one of the layer_types no KV to share")
    inputs, length = _layer_inputs(config), fields.size(config, "max_position_embeddings")
    layers: list[Layer] = []
    for index, kind in enumerate(kinds):
        block, limit = _attention(config.per_layer_config[index], max_model_len, kind)
        if is_shared := index >= num_own:
            block = _reading(block, last_own[kind], layers[last_own[kind]][0])
        gate = [_layer_input_gate(config, inputs)] if inputs else []
        scale = LayerScale(LAYER + "layer_scalar")
        layers.append((block, _feed_forward(config, is_shared), *gate, scale))
        length = min(length, limit)
    unused = (
        f"{LAYER}self_attn.{module}".format(index)
        for index in range(num_own, len(kinds))
        for module in ("k_proj", "v_proj", "k_norm")
    )
    return replace(
        llama.with_attention_bias(llama.stack(config, layers, length), config),
        names=Names(unused=tuple(unused)),
        before_layers=(inputs,) if inputs else (),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=fields.positive(config, "final_logit_softcapping", absent=0.0),
    )


def gemma4_multimodal(config: Any, max_model_len: int | None) -> Spec:
    """As in transformers, a placeholder that nothing fills is read as padding."""
    spec = llama.text_model(gemma4(config.text_config, max_model_len), config)
    pad, tokens = config.text_config.pad_token_id, range(spec.vocab_size)
    named = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "audio", "video"))
    pairs = ((each, pad) for each in named if type(each) is type(pad) is int)
    return replace(spec, substitutes=tuple(x for x in pairs if x[0] in tokens and pad in tokens))


def _attention(config: Any, max_model_len: int | None, kind: str) -> tuple[Attention, int]:
    block, length = llama.rotary_attention(config, max_model_len, kind)
    return replace(
        block,
        output_norm=llama.MLP_NORM,
        scale=1.0,
        query_key_norms=llama.QUERY_KEY_NORMS,
        value_norm=LAYER + "self_attn.v_norm",
        values_from_keys=config.attention_k_eq_v and kind == "full_attention",
    ), length


def _reading(block: Attention, index: int, source: Block) -> Attention:
    if block != source:
        raise ModelError(f"per_layer_config gives layer {index}'s KV to a layer of another shape")
    return replace(block, kv_layer=index)


def _feed_forward(config: Any, shares_kv: bool) -> Block:
    mlp = gemma.sandwiched_mlp(config)
    if shares_kv and config.use_double_wide_mlp:
        mlp = replace(mlp, inner_size=2 * mlp.inner_size)
    if not getattr(config, "enable_moe_block", False):
        return mlp
    after = LAYER + "post_feedforward_layernorm"
    mixture = replace(
        llama.mixture(config, LAYER[:-1], top_k="top_k_experts", activation="hidden_activation"),
        norm=LAYER + "pre_feedforward_layernorm_2",
        output_norm=after + "_2",
        router=LAYER + "router.proj",
        router_norm=LAYER + "router.scale",
        expert_scales=LAYER + "router.per_expert_scale",
    )
    return Parallel((replace(mlp, output_norm=after + "_1"), mixture), after)


def _layer_inputs(config: Any) -> LayerInputs | None:
    if not getattr(config, "hidden_size_per_layer_input", 0):
        return None
    return LayerInputs(
        table="model.embed_tokens_per_layer",
        projection="model.per_layer_model_projection",
        norm="model.per_layer_projection_norm",
        vocab_size=fields.one_of(config, "vocab_size_per_layer_input", config.vocab_size),
        num_layers=config.num_hidden_layers,
        size=fields.size(config, "hidden_size_per_layer_input"),
    )


def _layer_input_gate(config: Any, inputs: LayerInputs) -> LayerInputGate:
    return LayerInputGate(
        output_norm=LAYER + "post_per_layer_input_norm",
        inputs=inputs,
        gate=LAYER + "per_layer_input_gate",
        out=LAYER + "per_layer_projection",
        activation=fields.activation(config, "hidden_activation"),
    )
