"""Nemotron-H, whose layers have one block each."""

from dataclasses import replace
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.blocks.mlp import Latent, Mixture, Mlp
from multigraft.model.blocks.recurrent import Mamba2
from multigraft.model.families import fields, llama
from multigraft.model.spec import Names, Spec

_MIXER = llama.LAYER + "mixer"
_NAMES = Names("model.embeddings", "model.norm_f", respellings=(("backbone.", "model."),))


def nemotron_h(config: Any, max_model_len: int | None) -> Spec:
    # transformers ignores these two.
    fields.one_of(config, "sliding_window", None)
    fields.one_of(config, "attention_bias", False)
    makers: dict[str, Any] = {
        "full_attention": lambda config: llama.attention(config, _MIXER),
        "linear_attention": _mamba,
        "mlp": _mlp,
        "moe": _mixture,
    }
    kinds = fields.layer_types(config, *makers)
    blocks = {kind: replace(makers[kind](config), norm=llama.LAYER + "norm") for kind in {*kinds}}
    length = fields.size(config, "max_position_embeddings")
    spec = llama.stack(config, ((blocks[kind],) for kind in kinds), length, "layer_norm_epsilon")
    return replace(spec, names=_NAMES)


def _mamba(config: Any) -> Mamba2:
    return Mamba2(
        module=_MIXER,
        taps=fields.taps(config, "conv_kernel"),
        conv_bias=fields.flag(config, "use_conv_bias"),
        activation=fields.activation(config, "mamba_hidden_act"),
        num_groups=fields.divisor(config, "n_groups", "mamba_num_heads"),
        num_heads=fields.size(config, "mamba_num_heads", fields.MAX_HEADS),
        state_size=fields.size(config, "ssm_state_size", fields.MAX_HEAD_SIZE),
        head_size=fields.size(config, "mamba_head_dim", fields.MAX_HEAD_SIZE),
        dt_limit=fields.interval(config, "time_step_limit"),
        biased=fields.flag(config, "use_bias"),
    )


def _mlp(config: Any, module: str = _MIXER, size: str = "intermediate_size") -> Mlp:
    mlp = llama.mlp(config, module, size, "mlp_hidden_act")
    return replace(mlp, up=mlp.up[1:], gated=False, biased=config.mlp_bias)


def _mixture(config: Any) -> Mixture:
    fields.one_of(config, "n_shared_experts", 1)  # transformers ignores it.
    mixture = llama.mixture(config, _MIXER, count="n_routed_experts", activation="mlp_hidden_act")
    groups = fields.divisor(config, "n_group", "n_routed_experts")
    top_groups, each = fields.size(config, "topk_group", groups), mixture.num_experts // groups
    if each < 2 or top_groups * each < mixture.routing.top_k:
        raise ModelError(f"n_group is {groups} and topk_group is {top_groups}: too few experts")
    routing = replace(
        mixture.routing,
        sigmoid=True,
        num_groups=groups,
        top_groups=top_groups,
        normalize=config.norm_topk_prob,
        eps=1e-20,
        scale=fields.positive(config, "routed_scaling_factor"),
    )
    latent = None
    if config.moe_latent_size is not None:
        ends = f"{_MIXER}.fc1_latent_proj", f"{_MIXER}.fc2_latent_proj"
        latent = Latent(*ends, fields.size(config, "moe_latent_size"), config.mlp_bias)
    return replace(
        mixture,
        parts=mixture.parts[1:],
        routing=routing,
        choice_bias=f"{_MIXER}.gate.e_score_correction_bias",
        latent=latent,
        shared=_mlp(config, f"{_MIXER}.shared_experts", "moe_shared_expert_intermediate_size"),
    )
