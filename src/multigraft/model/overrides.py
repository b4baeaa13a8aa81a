"""Apply `hf_overrides` to the settings of a config.json."""

from collections.abc import Callable, Mapping
from typing import Any

from multigraft.api.options.flag_values import merged

_SCALING_KEYS = "rope_scaling", "rope_parameters"  # transformers 4's name, and 5's
ROPE_KEYS = *_SCALING_KEYS, "rope_theta"
_UNSCALED = "rope_theta", "partial_rotary_factor"  # transformers 5 keeps these with the scaling.

Settings = Mapping[str, Any]


def overridden(settings: Settings, overrides: Settings) -> dict[str, Any]:
    """A key is replaced whole, but `text_config` key by key, as in vLLM."""
    own, text = dict(overrides), settings.get("text_config")
    if not isinstance(text, dict) or not isinstance(inner := own.get("text_config", {}), dict):
        return _changed(settings, own, _replaced)
    # At the top level of a multimodal config, the language model's keys would change nothing.
    moved = {key: each for key, each in own.items() if key in text or key in ROPE_KEYS}
    moved.pop("model_type", None)
    own = {key: each for key, each in own.items() if key in settings or key not in moved}
    text = _changed(_changed(text, moved, _replaced), inner, merged)
    return {**settings, **own, "text_config": text}


def _changed(
    settings: Settings, overrides: Settings, combine: Callable[[Any, Any], Any]
) -> dict[str, Any]:
    """The rope has several spellings, and an override wins over the file's in any of them."""
    result = {**settings} | {k: combine(settings.get(k), each) for k, each in overrides.items()}
    old = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    given = [overrides[key] for key in _SCALING_KEYS if key in overrides]
    new: Any = next(filter(None, given), {})
    if not (overrides.keys() & ROPE_KEYS and isinstance(old, dict) and isinstance(new, dict)):
        return result
    theta = {key: overrides[key] for key in ["rope_theta"] if key in overrides}

    def rope(before: Any, after: Any) -> Any:
        if not (isinstance(before, dict) and isinstance(after, dict)):
            return after
        kept = {key: before[key] for key in _UNSCALED if key in before}
        whole = combine(before, after) if given else before
        if "type" in after:  # the older name of rope_type
            whole = whole | {"rope_type": after.get("rope_type", after["type"])}
        return {"rope_type": whole.get("type", "default")} | kept | whole | theta

    by_layer = {"full_attention", "sliding_attention"}
    if not by_layer & {*old, *new}:
        # Gemma 3 reads one rope for all layers only under the older name.
        is_new = settings.get("rope_parameters") and not settings.get("rope_scaling")
        key, scaling = "rope_parameters" if is_new else "rope_scaling", rope(old, new)
    else:  # As in Gemma 3's own config, one scaling is for the layers that see the whole context.
        layers = new if by_layer & {*new} else {"full_attention": new}
        scaling = {kind: old[kind] for kind in sorted(by_layer & {*old})}
        scaling |= {kind: rope(old.get(kind, {}), each) for kind, each in layers.items()}
        key = "rope_parameters"
    return {name: each for name, each in result.items() if name not in _SCALING_KEYS} | {
        key: scaling
    }


def _replaced(_: Any, new: Any) -> Any:
    return new
