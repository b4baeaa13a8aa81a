"""Rotary frequencies under each kind of scaling.

The frequencies are computed in float32, as in training: a far position multiplies any difference.
"""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import ModelError

_KINDS = ("default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn")
_LAYER_TYPES = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"
_SHARED = "rope_theta", "rope_local_base_freq", "partial_rotary_factor", _ORIGINAL
_ZERO_IF_UNSET = "beta_fast", "beta_slow", "mscale", "mscale_all_dim"
_NUMBERS = *_SHARED, "attention_factor", "factor", "high_freq_factor", "low_freq_factor"
_LONGROPE = "long_factor", "short_factor", "partial_rotary_factor", _ORIGINAL
# Beside the two bases, the values that may not be null under each kind.
_NEEDED = {
    "linear": ("factor",),
    "llama3": ("factor", "high_freq_factor", "low_freq_factor", _ORIGINAL),
    "longrope": _LONGROPE,
    "su": _LONGROPE,
    "yarn": (_ORIGINAL,),
}


@dataclass(frozen=True)
class Rotary:
    """Rotary positions, with any scaling already applied."""

    frequencies: tuple[float, ...]  # radians a position, one for each rotated pair
    magnitude: float = 1.0
    axes: tuple[int, ...] = ()  # M-RoPE: which of a token's three positions each pair follows


def is_number(value: Any) -> bool:
    """Whether a JSON value is a number that float32 can hold."""
    return type(value) in (int, float) and abs(value) <= float(np.finfo(np.float32).max)


def check_rope(settings: Mapping[str, Any]) -> None:
    """Name a bad rotary value in a config as it is written, before transformers trips on it."""
    rope = _group(settings, "rope_scaling") or _group(settings, "rope_parameters")
    shared = {name: settings[name] for name in _SHARED if name in settings}
    for group in [_group(rope, name) for name in _LAYER_TYPES if name in rope] or [rope]:
        kind = rope_type(group)
        if kind != "su":  # transformers reads "su" as longrope, for Phi-3.
            _check_kind(kind)
        needed = "rope_theta", "rope_local_base_freq", *_NEEDED.get(kind, ())
        for name, value in (shared | group).items():
            if value is not None or name in needed:
                _check_value(name, value, kind)


def rope_type(group: Mapping[str, Any]) -> Any:
    """The kind of scaling, under either of the keys that configs use for it."""
    return group.get("rope_type", group.get("type", "default"))


def _check_kind(kind: object) -> None:
    if kind not in _KINDS:
        raise ModelError(f"rope_type {kind!r} is not supported; these are: {', '.join(_KINDS)}")


def _group(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(group := settings.get(name), dict | None):
        raise ModelError(f"{name} is {group!r}; expected an object")
    return group or {}


def _check_value(name: str, value: Any, kind: str) -> None:
    least = 1 if name in ("rope_theta", _ORIGINAL) and kind in _NEEDED else 0  # for a logarithm
    if name in ("short_factor", "long_factor"):
        if not isinstance(value, list) or not all(is_number(x) and x > 0 for x in value):
            raise ModelError(f"{name} is {reprlib.repr(value)}; expected positive numbers")
    elif name in _NUMBERS or (name in _ZERO_IF_UNSET and value != 0):
        if not is_number(value) or value <= least:
            raise ModelError(f"{name} is {value!r}; expected a number above {least}")
    elif name == "truncate" and not isinstance(value, bool):
        raise ModelError(f"truncate is {value!r}; expected true or false")


def rotary(
    rope: Mapping[str, Any], head_size: int, length: int, max_model_len: int | None
) -> tuple[Rotary, int]:
    """The rotation for transformers' `rope_parameters`, and how many positions it is good for."""
    kind, magnitude = rope["rope_type"], 1.0
    _check_kind(kind)
    share = rope.get("partial_rotary_factor") or 1
    if not 0 < (size := int(head_size * share)) <= head_size or size % 2:
        raise ModelError(
            f"partial_rotary_factor or rotary_pct is {share!r}; it must leave an even part of a "
            f"head's {head_size} values"
        )
    original = rope.get("original_max_position_embeddings") or length
    span = head_size if kind == "proportional" else size  # whose halves pair up
    exponents = np.arange(0, size, 2, dtype=np.float32) / span

    with np.errstate(all="ignore"):
        periods = (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
        # Dynamic scaling changes nothing inside the trained length, and is served that far.
        frequencies = 1 / periods
        if kind == "linear":
            frequencies, length = frequencies / rope["factor"], int(length * rope["factor"])
        elif kind == "proportional":
            frequencies = frequencies / (rope.get("factor") or 1)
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
    unturned = (0.0,) * ((span - size) // 2)
    return Rotary((*frequencies.tolist(), *unturned), magnitude), int(length)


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
