"""Granite 3, and Granite 4 with its Mamba-2 layers."""

from dataclasses import replace
from typing import Any

from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.recurrent import Mamba2
from multigraft.model.families import fields, llama
from multigraft.model.families.llama import LAYER
from multigraft.model.spec import Names, Spec

_MOE = LAYER + "block_sparse_moe"
_RESPELLINGS = (
    ("moe.input_linear.weight", "moe.experts.gate_up_proj"),
    ("moe.output_linear.weight", "moe.experts.down_proj"),
    ("moe.router.layer.", "moe.router."),
)


def granite(config: Any, max_model_len: int | None) -> Spec:
    return _with_multipliers(llama.llama(config, max_model_len), config)


def granite4(config: Any, max_model_len: int | None) -> Spec:
    fields.one_of(config, "normalization_function", "rmsnorm")  # transformers ignores it.
    kinds = fields.layer_types(config, "full_attention", "linear_attention")
    attention, length = llama.attention(config), fields.size(config, "max_position_embeddings")
    if fields.one_of(config, "position_embedding_type", "nope", "rope") == "rope":
        attention, length = llama.rotary_attention(config, max_model_len)
    mlp = replace(
        llama.mlp(config, size="shared_intermediate_size"),
        up=(LAYER + "shared_mlp.input_linear",),
        down=LAYER + "shared_mlp.output_linear",
    )
    mixture = config.num_local_experts and replace(
        llama.mixture(config, _MOE, "intermediate_size", "num_local_experts"),
        router=_MOE + ".router",
        shared=mlp,
    )
    mixers = (attention if kind == "full_attention" else _mamba(config) for kind in kinds)
    spec = llama.stack(config, ((mixer, mixture or mlp) for mixer in mixers), length)
    spec = replace(llama.with_attention_bias(spec, config), names=Names(respellings=_RESPELLINGS))
    return _with_multipliers(spec, config)


def _mamba(config: Any) -> Mamba2:
    return Mamba2(
        norm=llama.INPUT_NORM,
        module=LAYER + "mamba",
        taps=fields.taps(config, "mamba_d_conv"),
        conv_bias=fields.flag(config, "mamba_conv_bias"),
        activation=fields.activation(config, "hidden_act"),
        num_groups=fields.divisor(config, "mamba_n_groups", "mamba_n_heads"),
        num_heads=fields.size(config, "mamba_n_heads", fields.MAX_HEADS),
        state_size=fields.size(config, "mamba_d_state", fields.MAX_HEAD_SIZE),
        head_size=fields.size(config, "mamba_d_head", fields.MAX_HEAD_SIZE),
        dt_limit=fields.interval(config, "time_step_limit"),
        biased=fields.flag(config, "mamba_proj_bias"),
    )


def _with_multipliers(spec: Spec, config: Any) -> Spec:
    return replace(
        spec.with_blocks(Attention, scale=fields.positive(config, "attention_multiplier")),
        embedding_scale=fields.positive(config, "embedding_multiplier"),
        residual_scale=fields.positive(config, "residual_multiplier"),
        logit_scale=1 / fields.positive(config, "logits_scaling"),
    )
