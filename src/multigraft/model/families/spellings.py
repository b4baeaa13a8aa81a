"""Respell the settings of a release that transformers would misread, or could not read."""

import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.families import fields
from multigraft.model.rope import rope_type

Settings = Mapping[str, Any]


def respelled(settings: Settings) -> Settings:
    """The rotary settings must have passed `check_rope`."""
    match settings.get("model_type"):
        case "granitemoehybrid":
            return _with_infinity(settings)
        case "lfm3":
            return _lfm3(settings)
        case "nemotron_h":
            _check_patterns(settings)
            return _with_infinity(settings)
        case "olmo3":
            return _olmo3(settings)
    return settings


def _with_infinity(settings: Settings) -> Settings:
    """transformers 5 saves infinity as an object, which only `from_pretrained` reads back."""
    if not isinstance(limit := settings.get("time_step_limit"), list):
        return settings
    limit = [math.inf if each == {"__float__": "Infinity"} else each for each in limit]
    return {**settings, "time_step_limit": limit}


def _check_patterns(settings: Settings) -> None:
    for key in ("hybrid_override_pattern", "mtp_hybrid_override_pattern"):
        pattern = settings.get(key, "")
        if not isinstance(pattern, str) or not re.fullmatch("[ME*-]*", pattern):
            raise ModelError(f"{key} is {reprlib.repr(pattern)}; expected M, E, * or - a layer")
        fields.at_most(f"the length of {key}", len(pattern), fields.MAX_LAYERS)


def _lfm3(settings: Settings) -> Settings:
    """The release's own code reads a default rope as transformers reads a proportional one.

    transformers would ignore its `partial_rotary_factor`, and rotate the whole head.
    """
    if not (rope := settings.get("rope_parameters")):
        return settings
    proportional = {
        kind: {key: value for key, value in group.items() if key != "factor"}
        | {"rope_type": "proportional"}
        for kind, group in rope.items()
        if isinstance(group, dict)
        and rope_type(group) == "default"
        and "partial_rotary_factor" in group
    }
    return {**settings, "rope_parameters": rope | proportional}


def _olmo3(settings: Settings) -> Settings:
    """One rope for all layers means that they share its base, and only full attention is scaled.

    transformers would drop the scaling in such a `rope_parameters`, which its own earlier versions
    saved, and would give the sliding layers a default base.
    """
    rope = settings.get("rope_parameters") or {}
    if "full_attention" in rope or "sliding_attention" in rope:
        return settings
    full = settings.get("rope_scaling") or rope
    theta = full.get("rope_theta") or rope.get("rope_theta") or settings.get("rope_theta")
    base = {"rope_theta": theta} if theta else {}
    nested = {
        "sliding_attention": base | {"rope_type": "default"},
        "full_attention": full | base | {"rope_type": rope_type(full)},
    }
    others = {key: value for key, value in settings.items() if not key.startswith("rope_")}
    return {**others, "rope_parameters": nested}
