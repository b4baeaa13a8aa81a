"""GPT-2."""

from dataclasses import replace
from typing import Any

from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.mlp import Mlp
from multigraft.model.builder import NormStyle
from multigraft.model.families import fields
from multigraft.model.spec import Names, Spec

_LAYER = "transformer.h.{}."


def gpt2(config: Any, max_model_len: int | None) -> Spec:
    hidden, heads, layers = (fields.size(config, name) for name in ("n_embd", "n_head", "n_layer"))
    size = fields.head_size(config, "n_embd", "n_head")
    attention = Attention(
        norm=_LAYER + "ln_1",
        qkv=(_LAYER + "attn.c_attn",),
        out=_LAYER + "attn.c_proj",
        num_heads=heads,
        num_kv_heads=heads,
        head_size=size,
        scale=size**-0.5 if config.scale_attn_weights else 1.0,
        qkv_bias=True,
        out_bias=True,
    )
    mlp = Mlp(
        norm=_LAYER + "ln_2",
        up=(_LAYER + "mlp.c_fc",),
        down=_LAYER + "mlp.c_proj",
        inner_size=4 * hidden if config.n_inner is None else fields.size(config, "n_inner"),
        activation=fields.activation(config, "activation_function"),
        gated=False,
        biased=True,
    )
    divisors = range(1, layers + 1) if config.scale_attn_by_inverse_layer_idx else [1] * layers
    return Spec(
        names=Names("transformer.wte", "transformer.ln_f", "transformer.wpe", trunk="transformer."),
        vocab_size=fields.size(config, "vocab_size"),
        max_positions=fields.size(config, "n_positions"),
        hidden_size=hidden,
        layers=tuple((replace(attention, scale=attention.scale / n), mlp) for n in divisors),
        norms=NormStyle(fields.epsilon(config, "layer_norm_epsilon"), centred=True, biased=True),
        tied_head=config.tie_word_embeddings,
        transposed=True,
    )
