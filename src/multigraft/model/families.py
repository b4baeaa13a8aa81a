"""The model families: each is one function from transformers' config to a spec."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.rope import rotary
from multigraft.model.spec import Activation, Layer, Names, Spec

_ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python": "gelu",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def llama(config: Any, max_model_len: int | None) -> Spec:
    size, layers = _size(config, "head_dim"), _size(config, "num_hidden_layers")
    heads, kv_heads = _size(config, "num_attention_heads"), _size(config, "num_key_value_heads")
    if heads % kv_heads:
        raise ModelError(f"num_key_value_heads is {kv_heads}; it must divide the {heads} heads")
    if size % 2:
        raise ModelError(f"head_dim is {size}; rotary positions need an even number")
    trained_length = _size(config, "max_position_embeddings")
    rotation, length = rotary(config.rope_parameters, size, trained_length, max_model_len)
    layer = "model.layers.{}."
    return Spec(
        names=Names(
            embed="model.embed_tokens",
            attention_norm=layer + "input_layernorm",
            qkv=tuple(f"{layer}self_attn.{part}_proj" for part in "qkv"),
            attention_out=layer + "self_attn.o_proj",
            mlp_norm=layer + "post_attention_layernorm",
            mlp_in=(layer + "mlp.gate_proj", layer + "mlp.up_proj"),
            mlp_out=layer + "mlp.down_proj",
            final_norm="model.norm",
        ),
        vocab_size=_size(config, "vocab_size"),
        max_positions=length,
        layers=(Layer(size**-0.5, rotation),) * layers,
        hidden_size=_size(config, "hidden_size"),
        inner_size=_size(config, "intermediate_size"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=size,
        activation=_activation(config, "hidden_act"),
        norm_eps=_epsilon(config, "rms_norm_eps"),
        tied_head=config.tie_word_embeddings,
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def gpt2(config: Any, max_model_len: int | None) -> Spec:
    hidden, heads, layers = (_size(config, name) for name in ("n_embd", "n_head", "n_layer"))
    if hidden % heads:
        raise ModelError(f"n_head is {heads}; it must divide n_embd, which is {hidden}")
    if hidden // heads % 2:
        raise ModelError(
            f"n_embd / n_head is {hidden // heads}; only even head sizes are supported"
        )
    scale = (hidden // heads) ** -0.5 if config.scale_attn_weights else 1.0
    by_layer = config.scale_attn_by_inverse_layer_idx
    layer = "transformer.h.{}."
    return Spec(
        names=Names(
            embed="transformer.wte",
            positions="transformer.wpe",
            attention_norm=layer + "ln_1",
            qkv=(layer + "attn.c_attn",),
            attention_out=layer + "attn.c_proj",
            mlp_norm=layer + "ln_2",
            mlp_in=(layer + "mlp.c_fc",),
            mlp_out=layer + "mlp.c_proj",
            final_norm="transformer.ln_f",
            trunk="transformer.",
        ),
        vocab_size=_size(config, "vocab_size"),
        max_positions=_size(config, "n_positions"),
        layers=tuple(Layer(scale / (i + 1) if by_layer else scale) for i in range(layers)),
        hidden_size=hidden,
        inner_size=4 * hidden if config.n_inner is None else _size(config, "n_inner"),
        num_heads=heads,
        num_kv_heads=heads,
        head_size=hidden // heads,
        activation=_activation(config, "activation_function"),
        norm_eps=_epsilon(config, "layer_norm_epsilon"),
        tied_head=config.tie_word_embeddings,
        gated=False,
        layer_norm=True,
        norm_bias=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        transposed=True,
    )


FAMILIES: Mapping[str, Callable[[Any, int | None], Spec]] = {"gpt2": gpt2, "llama": llama}


def _size(config: Any, name: str) -> int:
    value = getattr(config, name)
    if type(value) is not int or value < 1:
        raise ModelError(f"{name} is {value!r}; expected a positive integer")
    return value


def _epsilon(config: Any, name: str) -> float:
    if not 0 <= (value := getattr(config, name)) < math.inf:
        raise ModelError(f"{name} is {value!r}; expected a small positive number")
    return float(value)


def _activation(config: Any, name: str) -> Activation:
    if (value := getattr(config, name)) not in _ACTIVATIONS:
        raise ModelError(f"{name} {value!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[value]
