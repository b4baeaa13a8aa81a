"""Rotary frequencies under each kind of scaling.

They are worked out in float32, as in training: a far position multiplies any difference.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.spec import Rotary

_KINDS = ("default", "dynamic", "linear", "llama3", "longrope", "yarn")
_NUMBERS = ("factor", "original_max_position_embeddings", "partial_rotary_factor", "rope_theta")


def rotary(
    rope: Mapping[str, Any], head_size: int, length: int, max_model_len: int | None
) -> tuple[Rotary, int]:
    """The rotation for transformers' `rope_parameters`, and how many positions it is good for."""
    kind, magnitude = rope["rope_type"], 1.0
    if kind not in _KINDS:
        raise ModelError(f"rope_type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    for name in _NUMBERS:  # A length times a list or a string would fill memory.
        if not isinstance(rope.get(name), int | float | None):
            raise ModelError(f"{name} is {rope[name]!r}; expected a number")
    share = rope.get("partial_rotary_factor") or 1
    if not 0 < (size := int(head_size * share)) <= head_size or size % 2:
        raise ModelError(
            f"partial_rotary_factor or rotary_pct is {share!r}; it must leave an even part of a "
            f"head's {head_size} values"
        )
    original = rope.get("original_max_position_embeddings") or length
    exponents = np.arange(0, size, 2, dtype=np.float32) / size

    with np.errstate(all="ignore"):
        periods = (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
        # Dynamic scaling changes nothing inside the trained length, and is served that far.
        frequencies = 1 / periods
        if kind == "linear":
            frequencies, length = frequencies / rope["factor"], int(length * rope["factor"])
        elif kind == "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            turns = original * frequencies / math.tau
            frequencies = _slow_down(frequencies, rope["factor"], (high - turns) / (high - low))
        elif kind == "yarn":
            factor = rope["factor"] or length / original
            frequencies = _slow_down(frequencies, factor, _yarn_ramp(rope, size, original))
            magnitude, length = _yarn_magnitude(rope, factor), max(length, int(original * factor))
        elif kind == "longrope":
            if (factor := rope.get("factor") or length / original) > 1:
                magnitude = math.sqrt(1 + math.log(factor, original))
            # Cached keys cannot switch sets midway, so the limit on the length picks one.
            long = (max_model_len or 0) > original
            stretch = np.array(rope["long_factor" if long else "short_factor"], np.float32)
            frequencies, length = 1 / (stretch * periods), length if long else original
    if kind in ("yarn", "longrope") and rope.get("attention_factor") is not None:
        magnitude = float(rope["attention_factor"])
    if not (np.isfinite(frequencies) & (frequencies > 0)).all():
        raise ModelError(f"rope parameters {dict(rope)} must give positive, finite frequencies")
    if length < 1:
        raise ModelError(f"rope parameters {dict(rope)} must leave at least one position")
    return Rotary(tuple(frequencies.tolist()), magnitude), int(length)


def _slow_down(frequencies: NDArray[Any], factor: float, ramp: NDArray[Any]) -> NDArray[Any]:
    """Keep a frequency where `ramp` is 0 or less, and divide it by `factor` from 1 up."""
    share = ramp.clip(0, 1)
    return np.asarray(frequencies / factor * share + frequencies * (1 - share))


def _yarn_ramp(rope: Mapping[str, Any], head_size: int, original: int) -> NDArray[Any]:
    def pair_that_makes(turns: float) -> float:
        return head_size / 2 * math.log(original / (turns * math.tau), rope["rope_theta"])

    first = pair_that_makes(rope.get("beta_fast") or 32)
    last = pair_that_makes(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return (np.arange(head_size // 2, dtype=np.float32) - first) / (last - first or 0.001)


def _yarn_magnitude(rope: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
