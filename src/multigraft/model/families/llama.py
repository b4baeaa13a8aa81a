"""Llama, and the families that differ from it in a few fields."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.families import fields
from multigraft.model.rope import rotary
from multigraft.model.spec import Layer, Mixture, Names, Spec

LAYER = "model.layers.{}."
NAMES = Names(
    embed="model.embed_tokens",
    attention_norm=LAYER + "input_layernorm",
    qkv=tuple(f"{LAYER}self_attn.{part}_proj" for part in "qkv"),
    attention_out=LAYER + "self_attn.o_proj",
    mlp_norm=LAYER + "post_attention_layernorm",
    mlp_in=(LAYER + "mlp.gate_proj", LAYER + "mlp.up_proj"),
    mlp_out=LAYER + "mlp.down_proj",
    final_norm="model.norm",
)
QUERY_KEY_NORMS = LAYER + "self_attn.q_norm", LAYER + "self_attn.k_norm"


def decoder(
    config: Any,
    max_model_len: int | None,
    *,
    activation: str = "hidden_act",
    rope: Mapping[str, Any] | None = None,
    partial_rotary: bool = False,
) -> Spec:
    """Llama with no biases."""
    rope = rope or config.rope_parameters
    if not partial_rotary and (share := rope.get("partial_rotary_factor")) not in (None, 1):
        raise ModelError(f"partial_rotary_factor is {share!r}; only 1 is supported")
    size = fields.head_size(config, "hidden_size", "num_attention_heads")
    trained_length = fields.size(config, "max_position_embeddings")
    rotation, length = rotary(rope, size, trained_length, max_model_len)
    return Spec(
        names=NAMES,
        vocab_size=fields.size(config, "vocab_size"),
        max_positions=length,
        layers=(Layer(size**-0.5, rotation),) * fields.size(config, "num_hidden_layers"),
        hidden_size=fields.size(config, "hidden_size"),
        inner_size=fields.size(config, "intermediate_size"),
        num_heads=fields.size(config, "num_attention_heads"),
        num_kv_heads=fields.divisor(config, "num_key_value_heads", "num_attention_heads"),
        head_size=size,
        activation=fields.activation(config, activation),
        norm_eps=fields.epsilon(config, "rms_norm_eps"),
        tied_head=config.tie_word_embeddings,
    )


def with_attention_bias(spec: Spec, config: Any) -> Spec:
    return replace(spec, qkv_bias=config.attention_bias, attention_out_bias=config.attention_bias)


def with_windows(spec: Spec, config: Any) -> Spec:
    pairs = zip(spec.layers, fields.windows(config), strict=True)
    return replace(spec, layers=tuple(replace(layer, window=window) for layer, window in pairs))


def with_attention_scale(spec: Spec, scale: float) -> Spec:
    return replace(spec, layers=tuple(replace(each, attention_scale=scale) for each in spec.layers))


def mixture(config: Any, block: str, gate: str, up: str, down: str, inner_size: str) -> Mixture:
    experts, top_k = fields.size(config, "num_experts"), fields.size(config, "num_experts_per_tok")
    if top_k > experts:
        raise ModelError(f"num_experts_per_tok is {top_k}; there are only {experts} experts")
    if experts * (layers := config.num_hidden_layers) > fields.MAX_EXPERTS:
        raise ModelError(
            f"num_experts is {experts} in each of {layers} layers; "
            f"expected at most {fields.MAX_EXPERTS} in all"
        )
    expert = f"{LAYER}{block}.experts.{{}}."
    return Mixture(
        num_experts=experts,
        top_k=top_k,
        inner_size=fields.size(config, inner_size),
        normalize=True,
        mlp_in=(expert + gate, expert + up),
        mlp_out=expert + down,
        router=f"{LAYER}{block}.gate",
    )


def llama(config: Any, max_model_len: int | None) -> Spec:
    spec = with_attention_bias(decoder(config, max_model_len), config)
    return replace(spec, mlp_bias=config.mlp_bias)


def mistral(config: Any, max_model_len: int | None) -> Spec:
    return with_windows(decoder(config, max_model_len), config)


def mixtral(config: Any, max_model_len: int | None) -> Spec:
    return replace(
        mistral(config, max_model_len),
        names=replace(NAMES, respellings=((".mlp.", ".block_sparse_moe."),)),
        mixture=mixture(config, "block_sparse_moe", "w1", "w3", "w2", "intermediate_size"),
    )


def phi3(config: Any, max_model_len: int | None) -> Spec:
    spec = with_windows(decoder(config, max_model_len, partial_rotary=True), config)
    qkv, mlp_in = LAYER + "self_attn.qkv_proj", LAYER + "mlp.gate_up_proj"
    return replace(spec, names=replace(NAMES, qkv=(qkv,), mlp_in=(mlp_in,)))


def smollm3(config: Any, max_model_len: int | None) -> Spec:
    spec = with_windows(llama(config, max_model_len), config)
    turns = config.no_rope_layers  # despite its name, 1 marks a layer with rotary positions
    if len(turns) < len(spec.layers):
        raise ModelError(f"no_rope_layers is {turns}; expected {len(spec.layers)} entries")
    layers = (
        each if turns[i] else replace(each, rotary=None) for i, each in enumerate(spec.layers)
    )
    return replace(spec, layers=tuple(layers))


def granite(config: Any, max_model_len: int | None) -> Spec:
    scale = fields.positive(config, "attention_multiplier")
    return replace(
        with_attention_scale(llama(config, max_model_len), scale),
        embedding_scale=fields.positive(config, "embedding_multiplier"),
        residual_scale=fields.positive(config, "residual_multiplier"),
        logit_scale=1 / fields.positive(config, "logits_scaling"),
    )
