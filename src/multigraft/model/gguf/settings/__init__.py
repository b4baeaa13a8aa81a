"""The config.json that a GGUF file was made from, as far as the file tells.

Where the converter drops a setting, it has the value that llama.cpp assumes, or that all of the
family's releases have.
"""

from collections.abc import Callable, Mapping
from functools import partial

from multigraft.model.gguf.keys import Keys
from multigraft.model.gguf.settings import gemma, gpt, hybrids, llama, qwen
from multigraft.model.gguf.settings.common import Settings, decoder

SETTINGS: Mapping[str, Callable[[Keys], Settings]] = {
    "gemma": partial(decoder, model_type="gemma"),
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gpt-oss": llama.gpt_oss,
    "gpt2": gpt.gpt2,
    "granite": hybrids.granite,
    "granitehybrid": hybrids.granite4,
    "granitemoe": hybrids.granite4,
    "lfm2": hybrids.lfm2,
    "lfm2moe": hybrids.lfm2_moe,
    "lfm3": hybrids.lfm3,
    "llama": llama.llama,
    "mistral3": llama.mistral3,
    "mpt": gpt.mpt,
    "nemotron_h": hybrids.nemotron_h,
    "nemotron_h_moe": hybrids.nemotron_h,
    "olmo2": llama.olmo,
    "phi3": llama.phi3,
    "qwen": qwen.qwen1,
    "qwen2": partial(decoder, model_type="qwen2"),
    "qwen3": partial(decoder, model_type="qwen3"),
    "qwen35": partial(qwen.qwen_hybrid, model_type="qwen3_5_text"),
    "qwen35moe": partial(qwen.qwen_hybrid, model_type="qwen3_5_moe_text"),
    "qwen3moe": qwen.qwen3_moe,
    "qwen3next": partial(qwen.qwen_hybrid, model_type="qwen3_next"),
    "smollm3": llama.smollm3,
}
