"""Qwen 2 and 3, and the hybrids Qwen3-Next and Qwen 3.5."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.block import Block
from multigraft.model.blocks.mlp import Mixture
from multigraft.model.blocks.recurrent import GatedDeltaNet
from multigraft.model.families import fields, llama
from multigraft.model.families.llama import LAYER
from multigraft.model.spec import Spec


def qwen2(config: Any, max_model_len: int | None) -> Spec:
    spec = llama.decoder(config, max_model_len, llama.mlp(config), windowed=True)
    return spec.with_blocks(Attention, qkv_bias=True)


def qwen3(config: Any, max_model_len: int | None) -> Spec:
    return _since_qwen3(llama.decoder(config, max_model_len, llama.mlp(config), True), config)


def qwen3_moe(config: Any, max_model_len: int | None) -> Spec:
    spec = qwen3(config, max_model_len)
    layers = zip(spec.blocks(Attention), _sparse_layers(config, llama.mixture(config)), strict=True)
    return replace(spec, layers=tuple(layers))


def qwen3_next(config: Any, max_model_len: int | None) -> Spec:
    spec = _hybrid(config, max_model_len, _sparse_layers(config, _with_shared_expert(config)))
    return spec.with_blocks(GatedDeltaNet, fused_by_head=True)


def qwen3_5(config: Any, max_model_len: int | None) -> Spec:
    """Text has one position on all three of M-RoPE's axes, so alone it has the plain rope."""
    if is_sparse := type(config).model_type == "qwen3_5_moe_text":
        # Qwen3-Next has these options, and transformers ignores them here.
        fields.one_of(config, "decoder_sparse_step", 1)
        fields.one_of(config, "mlp_only_layers", [])
        fields.one_of(config, "norm_topk_prob", True)
    block = _with_shared_expert(config) if is_sparse else llama.mlp(config)
    spec = _hybrid(config, max_model_len, [block] * fields.size(config, "num_hidden_layers"))
    # transformers saves even the text model alone under the multimodal model's names.
    return llama.text_model(spec, config)


def qwen3_5_multimodal(config: Any, max_model_len: int | None) -> Spec:
    return llama.text_model(qwen3_5(config.text_config, max_model_len), config)


def _since_qwen3(spec: Spec, config: Any) -> Spec:
    spec = llama.with_attention_bias(spec, config)
    return spec.with_blocks(Attention, query_key_norms=llama.QUERY_KEY_NORMS)


def _sparse_layers(config: Any, mixture: Mixture) -> list[Block]:
    step, dense = fields.size(config, "decoder_sparse_step"), config.mlp_only_layers
    mixture = replace(mixture, routing=replace(mixture.routing, normalize=config.norm_topk_prob))
    return [
        llama.mlp(config) if (index + 1) % step or index in dense else mixture
        for index in range(config.num_hidden_layers)
    ]


def _with_shared_expert(config: Any) -> Mixture:
    shared = llama.mlp(config, LAYER + "mlp.shared_expert", "shared_expert_intermediate_size")
    gate = LAYER + "mlp.shared_expert_gate"
    return replace(llama.mixture(config), shared=shared, shared_gate=gate)


def _hybrid(config: Any, max_model_len: int | None, feed_forward: Iterable[Block]) -> Spec:
    # vLLM acts on these options, and transformers ignores them.
    fields.one_of(config, "attn_output_gate", True)
    fields.one_of(config, "dual_chunk_attention_config", None)
    fields.one_of(config, "output_gate_type", "silu", "swish")
    attention, length = llama.rotary_attention(config, max_model_len, partial=True)
    delta_net = GatedDeltaNet(
        norm=llama.INPUT_NORM,
        module=LAYER + "linear_attn",
        taps=fields.taps(config, "linear_conv_kernel_dim"),
        activation=fields.activation(config, "hidden_act"),
        num_key_heads=fields.divisor(config, "linear_num_key_heads", "linear_num_value_heads"),
        num_value_heads=fields.size(config, "linear_num_value_heads", fields.MAX_HEADS),
        key_size=fields.size(config, "linear_key_head_dim", fields.MAX_HEAD_SIZE),
        value_size=fields.size(config, "linear_value_head_dim", fields.MAX_HEAD_SIZE),
    )
    gated = replace(attention, gate_in_query=True)
    mixers = {"full_attention": gated, "linear_attention": delta_net}
    kinds = fields.layer_types(config, *mixers)
    layers = ((mixers[kind], block) for kind, block in zip(kinds, feed_forward, strict=True))
    spec = _since_qwen3(llama.stack(config, layers, length), config)
    return replace(spec, norms=replace(spec.norms, offset=1.0))
