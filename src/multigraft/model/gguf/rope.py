"""A GGUF file's rotary positions, which are partly in keys and partly in tensors."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.blocks.attention import Attention
from multigraft.model.blocks.block import Block
from multigraft.model.families.fields import MAX_HEAD_SIZE
from multigraft.model.files.stored import StoredTensor
from multigraft.model.gguf.keys import Keys
from multigraft.model.rope import Rotary
from multigraft.model.spec import Spec

_DIVISORS, _LONG, _SHORT = (f"rope_{x}.weight" for x in ("freqs", "factors_long", "factors_short"))
ROPE_TENSORS = _DIVISORS, _LONG, _SHORT
_UNTURNED = 1e20  # The converter stops a pair from turning with a divisor of 1e30.


def rope_parameters(keys: Keys, head_size: int, base: float = 10000.0) -> dict[str, Any]:
    """As in transformers, but for the divisors that `with_divisors` applies."""
    rope = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", base)}
    if (size := keys.count("rope.dimension_count", head_size)) != head_size:
        # transformers rounds the product down, so aim at the middle of the next value.
        rope["partial_rotary_factor"] = (size + 0.5) / max(head_size, 1)
    kind = keys.one_of("rope.scaling.type", "linear", "none", "yarn", "longrope")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1
    if kind == "longrope" or _LONG in keys.tensors or _SHORT in keys.tensors:
        return rope | _longrope(keys)
    if kind == "yarn":
        return rope | _yarn(keys, float(factor))
    is_scaled = kind == "linear" and factor != 1
    return rope | ({"rope_type": "linear", "factor": float(factor)} if is_scaled else {})


def _original_length(keys: Keys) -> Any:
    return keys.count("rope.scaling.original_context_length", 0) or keys.count("context_length")


def _longrope(keys: Keys) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "original_max_position_embeddings": (original := _original_length(keys)),
        "factor": keys.count("context_length") / max(original, 1),
        "long_factor": _factors(keys, _LONG).tolist(),
        "short_factor": _factors(keys, _SHORT).tolist(),
        "attention_factor": keys.number("rope.scaling.attn_factor", 1.0),
    }


def _yarn(keys: Keys, factor: float) -> dict[str, Any]:
    rope = {
        "rope_type": "yarn",
        "original_max_position_embeddings": _original_length(keys),
        "factor": factor,
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
    }
    if multiplier := keys.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    # This key holds a config's attention_factor, which is above 1, or else its attn_factor, which
    # neither transformers nor llama.cpp applies. OLMo 3's first files have it under another key.
    key = "rope.scaling.yarn_attn_factor"
    if key not in keys and keys.architecture == "olmo2":
        key = "rope.scaling.attn_factor"
    if (magnitude := keys.number(key, 1)) > 1:
        rope["attention_factor"] = magnitude
    return rope


def with_divisors(spec: Spec, keys: Keys, in_windows: bool) -> Spec:
    """Llama 3's scaling and Gemma 4's are stored only as a divisor for each frequency."""
    if _DIVISORS not in keys.tensors:
        return spec
    divisors = _factors(keys, _DIVISORS)

    @cache
    def divided(rotary: Rotary) -> Rotary:
        if len(divisors) != (count := len(rotary.frequencies)):
            raise ModelError(f"{_DIVISORS} has {len(divisors)} values; expected {count}")
        frequencies = np.array(rotary.frequencies, np.float32) / divisors
        return replace(rotary, frequencies=(*(frequencies * (divisors < _UNTURNED)).tolist(),))

    def changed(block: Block) -> Block:
        if isinstance(block, Attention) and block.rotary and (in_windows or not block.window):
            return replace(block, rotary=divided(block.rotary))
        return block

    return replace(spec, layers=tuple(tuple(map(changed, layer)) for layer in spec.layers))


def _factors(keys: Keys, name: str) -> NDArray[np.float32]:
    tensor = keys.tensors.get(name)
    if isinstance(tensor, StoredTensor) and len(tensor.shape) == 1:
        values = tensor.part(0, MAX_HEAD_SIZE).read().astype(np.float32)
        if (np.isfinite(values) & (values > 1 / _UNTURNED)).all():
            return values
    raise ModelError(f"{name} must be a vector of positive numbers")
