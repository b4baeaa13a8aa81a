"""Llama, and the families that differ from it in a few fields."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.mlp import Mixture, Mlp
from multigraft.model.builder import NormStyle
from multigraft.model.families import fields
from multigraft.model.ops import Routing
from multigraft.model.rope import rotary
from multigraft.model.spec import Layer, Names, Spec

LAYER = "model.layers.{}."
INPUT_NORM, MLP_NORM = LAYER + "input_layernorm", LAYER + "post_attention_layernorm"
QUERY_KEY_NORMS = LAYER + "self_attn.q_norm", LAYER + "self_attn.k_norm"
MLP_PARTS = "gate_proj", "up_proj", "down_proj"


def attention(config: Any, module: str = LAYER + "self_attn") -> Attention:
    """Grouped-query attention with no positions, biases or window."""
    size = fields.head_size(config, "hidden_size", "num_attention_heads")
    return Attention(
        norm=INPUT_NORM,
        qkv=tuple(f"{module}.{part}_proj" for part in "qkv"),
        out=f"{module}.o_proj",
        num_heads=fields.size(config, "num_attention_heads"),
        num_kv_heads=fields.divisor(config, "num_key_value_heads", "num_attention_heads"),
        head_size=size,
        scale=size**-0.5,
    )


def rotary_attention(
    config: Any, max_model_len: int | None, kind: str | None = None, partial: bool = False
) -> tuple[Attention, int]:
    """Also returns how many positions it is good for. `kind` picks a layer type's own rope."""
    block, rope = attention(config), config.rope_parameters
    if kind and not (rope := (rope or {}).get(kind)):
        raise ModelError(f"rope_parameters or rope_scaling has no entry for {kind}")
    share = rope.get("partial_rotary_factor")
    if not (partial or rope["rope_type"] == "proportional" or share in (None, 1)):
        raise ModelError(f"partial_rotary_factor is {share!r}; only 1 is supported")
    trained_length = fields.size(config, "max_position_embeddings")
    rotation, length = rotary(rope, block.head_size, trained_length, max_model_len)
    window = fields.size(config, "sliding_window") if kind == "sliding_attention" else 0
    return replace(block, rotary=rotation, window=window), length


def attention_by_kind(
    config: Any, max_model_len: int | None, kinds: Iterable[str]
) -> tuple[Mapping[str, Attention], int]:
    """A block for each layer type, where each type has a rope of its own."""
    found = {kind: rotary_attention(config, max_model_len, kind) for kind in sorted({*kinds})}
    # The config's length already counts any scaling.
    length = min([fields.size(config, "max_position_embeddings"), *(n for _, n in found.values())])
    return {kind: block for kind, (block, _) in found.items()}, length


def mlp(
    config: Any,
    module: str = LAYER + "mlp",
    size: str = "intermediate_size",
    activation: str = "hidden_act",
) -> Mlp:
    gate, up, down = (f"{module}.{part}" for part in MLP_PARTS)
    return Mlp(
        norm=MLP_NORM,
        up=(gate, up),
        down=down,
        inner_size=fields.size(config, size),
        activation=fields.activation(config, activation),
    )


def mixture(
    config: Any,
    module: str = LAYER + "mlp",
    size: str = "moe_intermediate_size",
    count: str = "num_experts",
    top_k: str = "num_experts_per_tok",
    activation: str | None = "hidden_act",
) -> Mixture:
    experts, chosen = fields.size(config, count), fields.size(config, top_k)
    if chosen > experts:
        raise ModelError(f"{top_k} is {chosen}; there are only {experts} experts")
    if experts * (layers := config.num_hidden_layers) > fields.MAX_EXPERTS:
        raise ModelError(
            f"{count} is {experts} in each of {layers} layers; "
            f"expected at most {fields.MAX_EXPERTS} in all"
        )
    return Mixture(
        norm=MLP_NORM,
        router=f"{module}.gate",
        experts=f"{module}.experts",
        parts=MLP_PARTS,
        num_experts=experts,
        inner_size=fields.size(config, size),
        activation=fields.activation(config, activation) if activation else "silu",
        routing=Routing(chosen),
    )


def stack(config: Any, layers: Iterable[Layer], length: int, eps: str = "rms_norm_eps") -> Spec:
    """A model of these layers, under Llama's names."""
    return Spec(
        names=Names(),
        vocab_size=fields.size(config, "vocab_size"),
        max_positions=length,
        hidden_size=fields.size(config, "hidden_size"),
        layers=tuple(layers),
        norms=NormStyle(fields.epsilon(config, eps)),
        tied_head=config.tie_word_embeddings,
    )


def decoder(
    config: Any,
    max_model_len: int | None,
    feed_forward: Mlp | Mixture,
    windowed: bool = False,
    partial_rotary: bool = False,
) -> Spec:
    """Llama with no biases."""
    block, length = rotary_attention(config, max_model_len, partial=partial_rotary)
    windows = fields.windows(config) if windowed else [0] * fields.size(config, "num_hidden_layers")
    return stack(config, ((replace(block, window=w), feed_forward) for w in windows), length)


def with_attention_bias(spec: Spec, config: Any) -> Spec:
    biased = config.attention_bias
    return spec.with_blocks(Attention, qkv_bias=biased, out_bias=biased)


def text_model(spec: Spec, config: Any, module: str = "language_model") -> Spec:
    """The text model of a multimodal checkpoint, with the module names that it has on its own."""
    names = replace(spec.names, respellings=((f"{module}.", ""), *spec.names.respellings))
    return replace(spec, names=names, tied_head=bool(config.tie_word_embeddings))


def llama(config: Any, max_model_len: int | None, windowed: bool = False) -> Spec:
    spec = decoder(config, max_model_len, replace(mlp(config), biased=config.mlp_bias), windowed)
    return with_attention_bias(spec, config)


def phi3(config: Any, max_model_len: int | None) -> Spec:
    fused = replace(mlp(config), up=(LAYER + "mlp.gate_up_proj",))
    spec = decoder(config, max_model_len, fused, windowed=True, partial_rotary=True)
    return spec.with_blocks(Attention, qkv=(LAYER + "self_attn.qkv_proj",))


def smollm3(config: Any, max_model_len: int | None) -> Spec:
    spec = llama(config, max_model_len, windowed=True)
    turns = config.no_rope_layers  # despite its name, 1 marks a layer with rotary positions
    if len(turns) < len(spec.layers):
        raise ModelError(f"no_rope_layers is {turns}; expected {len(spec.layers)} entries")
    layers = (
        (block if turn else replace(block, rotary=None), feed_forward)
        for turn, block, feed_forward in zip(
            turns, spec.blocks(Attention), spec.blocks(Mlp), strict=False
        )
    )
    return replace(spec, layers=tuple(layers))


def smolvlm(config: Any, max_model_len: int | None) -> Spec:
    """SmolVLM, SmolVLM2 and Idefics3."""
    fields.one_of(config.text_config, "model_type", "llama")
    # The releases' training code acts on this option, and transformers ignores it.
    fields.one_of(config.text_config, "qk_layer_norms", False)
    return text_model(llama(config.text_config, max_model_len), config, "text_model")


def olmo3(config: Any, max_model_len: int | None) -> Spec:
    kinds = fields.layer_types(config, "full_attention", "sliding_attention")
    blocks, length = attention_by_kind(config, max_model_len, kinds)
    feed_forward = replace(mlp(config), norm=None, output_norm=LAYER + "post_feedforward_layernorm")
    spec = stack(config, ((blocks[kind], feed_forward) for kind in kinds), length)
    return with_attention_bias(spec, config).with_blocks(
        Attention,
        norm=None,
        output_norm=MLP_NORM,
        query_key_norms=QUERY_KEY_NORMS,
        whole_norms=True,
    )
