"""GPT-2."""

from typing import Any

from multigraft.model.families import fields
from multigraft.model.spec import Layer, Names, Spec


def gpt2(config: Any, max_model_len: int | None) -> Spec:
    hidden, heads, layers = (fields.size(config, name) for name in ("n_embd", "n_head", "n_layer"))
    size = fields.head_size(config, "n_embd", "n_head")
    scale = size**-0.5 if config.scale_attn_weights else 1.0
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
        vocab_size=fields.size(config, "vocab_size"),
        max_positions=fields.size(config, "n_positions"),
        layers=tuple(Layer(scale / (i + 1) if by_layer else scale) for i in range(layers)),
        hidden_size=hidden,
        inner_size=4 * hidden if config.n_inner is None else fields.size(config, "n_inner"),
        num_heads=heads,
        num_kv_heads=heads,
        head_size=size,
        activation=fields.activation(config, "activation_function"),
        norm_eps=fields.epsilon(config, "layer_norm_epsilon"),
        tied_head=config.tie_word_embeddings,
        gated=False,
        layer_norm=True,
        norm_bias=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        transposed=True,
    )
