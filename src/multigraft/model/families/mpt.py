"""MPT, with its options as MosaicML's own code reads them. transformers ignores most of them."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.mlp import Mlp
from multigraft.model.builder import NormStyle
from multigraft.model.families import fields
from multigraft.model.spec import Names, Spec

_LAYER = "transformer.blocks.{}."
_NAMES = Names("transformer.wte", "transformer.norm_f", trunk="transformer.")
# transformers leaves its defaults out of the file. MosaicML's code writes every key.
_DEFAULTS = {
    "alibi": True,
    "layer_norm_epsilon": 1e-5,
    "learned_pos_emb": True,
    "no_bias": True,
    "tie_word_embeddings": True,
}
_FIXED = {
    "attention_bias": None,
    "attn_logit_softcapping": None,
    "attn_temperature_tuning": None,
    "block_overrides": None,
    "ffn_act_fn": None,
    "ffn_hidden_size": None,
    "ffn_type": "mptmlp",
    "final_logit_softcapping": None,
    "fuse_norm_attn_norm": False,
    "fused_qkv": True,
    "kv_dim": None,
    "prefix_lm": False,
    "qk_gn": False,
    "rope": False,
    "sliding_window_size": -1,
}
_NORMS = "low_precision_layernorm", "layernorm", "low_precision_rmsnorm", "rmsnorm"


def mpt(settings: Mapping[str, Any], max_model_len: int | None) -> Spec:
    config = _flattened(settings)
    hidden, biased = fields.size(config, "d_model"), not fields.flag(config, "no_bias")
    attention = _attention(config, biased)
    mlp = Mlp(
        norm=_LAYER + "norm_2",
        up=(_LAYER + "ffn.up_proj",),
        down=_LAYER + "ffn.down_proj",
        inner_size=int(hidden * fields.positive(config, "expansion_ratio", absent=4)),
        activation="gelu",
        gated=False,
        biased=biased,
    )
    has_positions = fields.flag(config, "learned_pos_emb") and not attention.slopes
    centred = fields.one_of(config, "norm_type", *_NORMS).endswith("layernorm")
    eps = fields.epsilon(config, "norm_eps" if "norm_eps" in settings else "layer_norm_epsilon")
    by_width = getattr(config, "logit_scale", None) == "inv_sqrt_d_model"
    return Spec(
        names=replace(_NAMES, positions="transformer.wpe" if has_positions else None),
        vocab_size=fields.size(config, "vocab_size"),
        max_positions=fields.size(config, "max_seq_len"),
        hidden_size=hidden,
        layers=((attention, mlp),) * fields.size(config, "n_layers"),
        norms=NormStyle(eps, centred, biased and centred),
        tied_head=fields.flag(config, "tie_word_embeddings"),
        logit_scale=hidden**-0.5 if by_width else fields.positive(config, "logit_scale", absent=1),
    )


def _attention(config: Any, biased: bool) -> Attention:
    heads, size = fields.size(config, "n_heads"), fields.head_size(config, "d_model", "n_heads")
    alibi, norms = fields.flag(config, "alibi"), (_LAYER + "attn.q_ln", _LAYER + "attn.k_ln")
    return Attention(
        norm=_LAYER + "norm_1",
        qkv=(_LAYER + "attn.Wqkv",),
        out=_LAYER + "attn.out_proj",
        num_heads=heads,
        num_kv_heads=_kv_heads(config),
        head_size=size,
        scale=fields.positive(config, "softmax_scale", absent=size**-0.5),
        qkv_bias=biased,
        out_bias=biased,
        qkv_clip=fields.positive(config, "clip_qkv") if getattr(config, "clip_qkv", 0) else 0.0,
        slopes=_slopes(heads, fields.positive(config, "alibi_bias_max", absent=8)) if alibi else (),
        query_key_norms=norms if fields.flag(config, "qk_ln") else None,
        whole_norms=True,
    )


def _flattened(settings: Mapping[str, Any]) -> SimpleNamespace:
    merged = _DEFAULTS | dict(settings)
    for name in ("attn_config", "ffn_config"):
        if not isinstance(group := settings.get(name) or {}, dict):
            raise ModelError(f"{name} is {group!r}; expected an object")
        merged |= group
    config = SimpleNamespace(**merged)
    for name, value in _FIXED.items():
        fields.one_of(config, name, value)
    return config


def _kv_heads(config: Any) -> int:
    kinds = "multihead_attention", "multiquery_attention", "grouped_query_attention"
    if (kind := fields.one_of(config, "attn_type", *kinds)) == "grouped_query_attention":
        return fields.divisor(config, "kv_n_heads", "n_heads")
    return 1 if kind == "multiquery_attention" else fields.size(config, "n_heads")


def _slopes(heads: int, bias_max: float) -> tuple[float, ...]:
    """ALiBi's slopes for the next power of two. With fewer heads, every second slope is first."""
    count = 1 << (heads - 1).bit_length()
    slopes = tuple(2 ** (-bias_max * (i + 1) / count) for i in range(count))
    return slopes if count == heads else (slopes[1::2] + slopes[::2])[:heads]
