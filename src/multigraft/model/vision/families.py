"""The families that read images. Each is one function that adds a tower to a text model's spec."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.program import check_sizes
from multigraft.model.spec import Spec
from multigraft.model.vision import gemma4, qwen, siglip

_TOWERS: Mapping[str, Callable[[Spec, Any], Spec]] = {
    "gemma3": siglip.gemma3,
    "gemma4": gemma4.gemma4,
    "idefics3": siglip.smolvlm,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
    "smolvlm": siglip.smolvlm,
}
_UNSUPPORTED = {
    "gemma4_unified": "gemma4_unified feeds patches to its decoder with no tower",
    "mistral3": "mistral3 has Pixtral's vision tower",
}


def with_vision(
    spec: Spec, config: Any, settings: Mapping[str, Any], tower_error: Exception | None
) -> Spec:
    """Nothing that is wrong with a tower stops text. `tower_error` is transformers' objection."""
    if cause := _UNSUPPORTED.get(spec.model_type):
        advice = "for images, use SmolVLM, Gemma 3, another Gemma 4 or Qwen 3.5"
        return replace(spec, no_vision=f"{cause}, which is not supported; {advice}")
    if spec.model_type not in _TOWERS:
        return spec
    if settings.get("vision_config") is None:
        return replace(spec, no_vision="its config.json has no vision_config")
    try:
        if tower_error:
            raise tower_error
        return _checked(_TOWERS[spec.model_type](spec, config))
    except Exception as error:  # transformers lets through values of any type.
        cause = " ".join(str(error).split())
        return replace(spec, no_vision=f"its vision tower's config is not supported: {cause}")


def _checked(spec: Spec) -> Spec:
    assert spec.vision
    check_sizes(spec.vision.tower.ops, "it")
    if type(token := spec.vision.image_token) is not int or token < 0:
        raise ModelError(f"image_token_id is {token!r}; expected a token's id")
    return spec
