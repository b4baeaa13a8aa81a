"""LFM2 and LFM3, which mix attention with gated short convolutions."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.block import Branch
from multigraft.model.blocks.mlp import Mlp
from multigraft.model.blocks.recurrent import ShortConv
from multigraft.model.families import fields, llama
from multigraft.model.families.llama import LAYER
from multigraft.model.spec import Names, Spec

_FEED_FORWARD, _PARTS = LAYER + "feed_forward", ("w1", "w3", "w2")


def lfm2(config: Any, max_model_len: int | None) -> Spec:
    size = fields.size(config, "intermediate_size")
    if config.block_auto_adjust_ff_dim:
        size = int(2 * size / 3)
        if config.block_ffn_dim_multiplier is not None:
            size = int(size * fields.positive(config, "block_ffn_dim_multiplier"))
            multiple = fields.size(config, "block_multiple_of")
            size = multiple * math.ceil(size / multiple)
    return _lfm2(config, max_model_len, [_mlp(size)] * config.num_hidden_layers)


def lfm2_moe(config: Any, max_model_len: int | None) -> Spec:
    mixture = llama.mixture(config, _FEED_FORWARD, activation=None)
    scale = fields.positive(config, "routed_scaling_factor")
    routing = replace(
        mixture.routing, sigmoid=True, normalize=config.norm_topk_prob, eps=1e-6, scale=scale
    )
    bias = f"{_FEED_FORWARD}.expert_bias" if config.use_expert_bias else None
    mixture = replace(mixture, parts=_PARTS, routing=routing, choice_bias=bias)
    mlp, layers = _mlp(fields.size(config, "intermediate_size")), range(config.num_hidden_layers)
    blocks = (mlp if index < config.num_dense_layers else mixture for index in layers)
    return _lfm2(config, max_model_len, blocks)


def lfm3(config: Any, max_model_len: int | None) -> Spec:
    kinds = fields.layer_types(config, "conv", "full_attention", "sliding_attention")
    blocks, length = llama.attention_by_kind(config, max_model_len, {*kinds} - {"conv"})
    mlps = [_mlp(fields.size(config, "intermediate_size"))] * len(kinds)
    spec = llama.with_attention_bias(_stack(config, blocks, mlps, length), config)
    gate = LAYER + "self_attn.g_proj" if config.use_attention_gate else None
    spec = spec.with_blocks(Attention, query_key_norms=llama.QUERY_KEY_NORMS, head_gate=gate)
    if config.use_sandwich_norm:
        spec = spec.with_blocks(Branch, output_norm=LAYER + "post_operator_norm")
        spec = spec.with_blocks(Mlp, output_norm=LAYER + "post_ffn_norm")
    names = replace(spec.names, respellings=((".self_attn.gate_proj.", ".self_attn.g_proj."),))
    return replace(spec, names=names)


def _lfm2(config: Any, max_model_len: int | None, feed_forward: Iterable[Branch]) -> Spec:
    for name in ("block_use_swiglu", "use_pos_enc"):  # transformers ignores these.
        fields.one_of(config, name, True)
    block, length = llama.rotary_attention(config, max_model_len)
    norms = LAYER + "self_attn.q_layernorm", LAYER + "self_attn.k_layernorm"
    block = replace(block, out=LAYER + "self_attn.out_proj", query_key_norms=norms)
    return _stack(config, {"full_attention": block}, feed_forward, length)


def _stack(
    config: Any, attention: Mapping[str, Attention], feed_forward: Iterable[Branch], length: int
) -> Spec:
    taps = fields.taps(config, "conv_L_cache")
    conv = ShortConv(module=LAYER + "conv", taps=taps, conv_bias=config.conv_bias)
    mixers: dict[str, Branch] = {"conv": conv, **attention}
    layers = (
        (replace(mixers[kind], norm=LAYER + "operator_norm"), replace(ff, norm=LAYER + "ffn_norm"))
        for kind, ff in zip(fields.layer_types(config, *mixers), feed_forward, strict=True)
    )
    spec = llama.stack(config, layers, length, "norm_eps")
    return replace(spec, names=Names(final_norm="model.embedding_norm"))


def _mlp(size: int) -> Mlp:
    gate, up, down = (f"{_FEED_FORWARD}.{part}" for part in _PARTS)
    return Mlp(up=(gate, up), down=down, inner_size=size, activation="silu")
