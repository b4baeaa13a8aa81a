"""Qwen 1, which came with code of its own."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.mlp import Mlp
from multigraft.model.builder import NormStyle
from multigraft.model.families import fields
from multigraft.model.rope import rotary
from multigraft.model.spec import Names, Spec

_LAYER = "transformer.h.{}."
_DEFAULTS = {
    "layer_norm_epsilon": 1e-6,
    "no_bias": True,
    "use_dynamic_ntk": True,
    "use_logn_attn": True,
}
# The first revisions of Qwen-7B have these other names for the fields.
_SPELLINGS = {
    "ffn_hidden_size": "intermediate_size",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def qwen1(settings: Mapping[str, Any], max_model_len: int | None) -> Spec:
    given = {_SPELLINGS.get(key, key): value for key, value in settings.items()}
    config = SimpleNamespace(**_DEFAULTS | given)
    for name in ("visual", "audio"):
        fields.one_of(config, name, None)
    fields.one_of(config, "scale_attn_weights", True)
    fields.one_of(config, "apply_residual_connection_post_layernorm", False)
    size = fields.head_size(config, "hidden_size", "num_attention_heads", given="kv_channels")
    # Both options begin to act past seq_length, so the model is served that far.
    dynamic = fields.flag(config, "use_dynamic_ntk") or fields.flag(config, "use_logn_attn")
    length = fields.size(config, "seq_length" if dynamic else "max_position_embeddings")
    rope = {
        "rope_type": "default",
        "rope_theta": fields.positive(config, "rotary_emb_base", absent=10000.0),
        "partial_rotary_factor": fields.positive(config, "rotary_pct", absent=1.0),
    }
    rotation, _ = rotary(rope, size, length, max_model_len)
    heads, biased = fields.size(config, "num_attention_heads"), not fields.flag(config, "no_bias")
    attention = Attention(
        norm=_LAYER + "ln_1",
        qkv=(_LAYER + "attn.c_attn",),
        out=_LAYER + "attn.c_proj",
        num_heads=heads,
        num_kv_heads=heads,
        head_size=size,
        scale=size**-0.5,
        rotary=rotation,
        qkv_bias=True,
        out_bias=biased,
    )
    mlp = Mlp(
        norm=_LAYER + "ln_2",
        up=(_LAYER + "mlp.w2", _LAYER + "mlp.w1"),
        down=_LAYER + "mlp.c_proj",
        inner_size=fields.size(config, "intermediate_size") // 2,
        activation="silu",
        biased=biased,
    )
    return Spec(
        names=Names("transformer.wte", "transformer.ln_f", trunk="transformer."),
        vocab_size=fields.size(config, "vocab_size"),
        max_positions=length,
        hidden_size=fields.size(config, "hidden_size"),
        layers=((attention, mlp),) * fields.size(config, "num_hidden_layers"),
        norms=NormStyle(fields.epsilon(config, "layer_norm_epsilon")),
        tied_head=fields.flag(config, "tie_word_embeddings"),
    )
