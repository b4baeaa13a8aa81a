"""Refuse models whose tokens attend to later ones, which the causal kernels would get wrong."""

import re
from collections.abc import Mapping
from typing import Any

from multigraft.errors import ModelError

_INSTEAD = (
    "run it with sentence-transformers or transformers, or use a decoder, such as "
    "Qwen/Qwen3-Embedding-0.6B, Qwen/Qwen3-Reranker-0.6B or a classifier trained on a chat model"
)
# These match a `model_type`, and a GGUF file's architecture.
_ENCODER = (
    r"(?!.*decoder).*bert.*|mpnet|electra|(m|um|long)?t5.*|m?bart|xlm|xlnet|longformer|big_bird"
    r"|funnel|roformer|luke|ernie|canine|new|gte"
)
_BIDIRECTIONAL_TYPE = r".*bidirec.*|gemma-embedding|llama-embed"
_BIDIRECTIONAL_CLASS = r"Bidirectional|Bi(Model|For)|EncoderModel"  # the last two are LLM2Vec's
# These families' own code is known to be causal.
_KNOWN_CODE = "mpt", "phi3", "qwen"


def refuse_encoder(key: str, kind: object) -> None:
    """`key` is where the type of model was found."""
    if not isinstance(kind, str) or len(kind) > 100:
        return
    if re.fullmatch(_BIDIRECTIONAL_TYPE, kind):
        raise bidirectional(f"{key} is {kind!r}")
    if re.fullmatch(_ENCODER, kind):
        raise ModelError(
            f"{key} {kind!r} is an encoder, or has one, and only decoders are served; {_INSTEAD}"
        )


def refuse_bidirectional(settings: Mapping[str, Any]) -> None:
    # Gemma 4's "vision" applies only to an image's tokens.
    for key, values in ("is_causal", [False]), ("use_bidirectional_attention", [True, "all"]):
        if settings.get(key) in values:
            raise bidirectional(f"{key} is {settings[key]!r}")
    for name in names if isinstance(names := settings.get("architectures"), list) else ():
        if re.search(_BIDIRECTIONAL_CLASS, str(name)):
            raise bidirectional(f"architectures names {name!r}")


def refuse_own_code(settings: Mapping[str, Any], auto_class: str) -> None:
    """Such code may attend both ways with no sign in the config, as gte-Qwen2's does."""
    classes = settings.get("auto_map")
    own = classes.get(auto_class) if isinstance(classes, dict) else None
    if own and settings.get("model_type") not in _KNOWN_CODE:
        raise ModelError(
            f"auto_map in config.json names the model's own code, {str(own)[:200]!r}, which is "
            f"never run and may use bidirectional attention; {_INSTEAD}. If that code computes "
            """what transformers' class does, pass hf_overrides {"auto_map": {}}"""
        )


def bidirectional(sign: str) -> ModelError:
    return ModelError(
        f"{sign}, so the model has bidirectional attention, and only causal attention is served; "
        f"{_INSTEAD}"
    )
