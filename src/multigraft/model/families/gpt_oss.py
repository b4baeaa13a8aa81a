"""gpt-oss."""

from dataclasses import replace
from typing import Any

from multigraft.model.blocks.attention import Attention
from multigraft.model.families import fields, llama
from multigraft.model.families.llama import LAYER
from multigraft.model.ops import ClampedSwiglu
from multigraft.model.spec import Spec


def gpt_oss(config: Any, max_model_len: int | None) -> Spec:
    fields.one_of(config, "hidden_act", "silu")  # transformers ignores it.
    # transformers 5.17 has these two values in its code, and not in the config.
    alpha = fields.positive(config, "swiglu_alpha", absent=1.702)
    limit = fields.positive(config, "swiglu_limit", absent=7.0)
    mixture = replace(
        llama.mixture(config, size="intermediate_size", count="num_local_experts"),
        router=LAYER + "mlp.router",
        activation=ClampedSwiglu(alpha, limit),
        biased=True,
        transposed=True,
        interleaved=True,
    )
    spec = llama.decoder(config, max_model_len, mixture, windowed=True)
    spec = spec.with_blocks(Attention, sinks=LAYER + "self_attn.sinks")
    return llama.with_attention_bias(spec, config)
