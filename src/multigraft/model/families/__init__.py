"""The model families, by `model_type`. Each is one function from a config to a spec."""

from collections.abc import Callable, Mapping
from typing import Any

from multigraft.model.families import (
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm,
    llama,
    mistral,
    mpt,
    nemotron,
    qwen,
    qwen1,
)
from multigraft.model.spec import Spec

FAMILIES: Mapping[str, Callable[[Any, int | None], Spec]] = {
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3_multimodal,
    "gemma3_text": gemma.gemma3,
    "gemma4": gemma4.gemma4_multimodal,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified": gemma4.gemma4_multimodal,
    "gemma4_unified_text": gemma4.gemma4,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoehybrid": granite.granite4,
    "idefics3": llama.smolvlm,
    "lfm2": lfm.lfm2,
    "lfm2_moe": lfm.lfm2_moe,
    "lfm3": lfm.lfm3,
    "llama": llama.llama,
    "ministral": mistral.mistral,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mistral3": mistral.mistral3,
    "mixtral": mistral.mixtral,
    "mpt": mpt.mpt,
    "nemotron_h": nemotron.nemotron_h,
    "olmo3": llama.olmo3,
    "phi3": llama.phi3,
    "qwen": qwen1.qwen1,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5": qwen.qwen3_5_multimodal,
    "qwen3_5_moe": qwen.qwen3_5_multimodal,
    "qwen3_5_moe_text": qwen.qwen3_5,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen.qwen3_next,
    "smollm3": llama.smollm3,
    "smolvlm": llama.smolvlm,
}

# These families came with code of their own, which transformers lacks or only partly follows.
# Their functions get config.json as a dict, and the others get transformers' config.
READ_DIRECTLY = frozenset({"mpt", "qwen"})
