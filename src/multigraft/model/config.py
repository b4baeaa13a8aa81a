"""Read a model's config.json, and refuse what no family would compute rightly."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.extras import UNQUANTIZED
from multigraft.model.families import FAMILIES, READ_DIRECTLY, fields, gemma4
from multigraft.model.json_file import read_json
from multigraft.model.library import import_transformers
from multigraft.model.rope import check_rope
from multigraft.model.spec import Spec

# transformers makes lists of these lengths before a family sees the config.
_COUNTS = {"num_labels": 2**16} | dict.fromkeys(
    ("n_layer", "n_layers", "num_hidden_layers"), fields.MAX_LAYERS
)
# transformers divides by these sizes, or compares them, before a family sees the config.
_SIZES = (
    "head_dim",
    "hidden_size",
    "no_rope_layer_interval",
    "num_attention_heads",
    "num_local_experts",
    "sliding_window_pattern",
)
# No answer depends on these keys, so a value that transformers dislikes must not stop the model.
_UNUSED = frozenset({"dtype", "id2label", "label2id", "problem_type", "torch_dtype"})
# Options that transformers acts on in any family, with the value that changes nothing.
_FIXED: Mapping[str, object] = {
    "attention_chunk_size": None,
    "configuration_files": [],
    "is_causal": True,
    "rope_interleaved": False,
}
# Releases mix these names, and the computation is the same.
_LLAMAS = "llama", "ministral", "mistral"
# FSDP and TRL put their wrapper's name into the class's.
_ARCHITECTURE = (
    r"(?i)(FSDP)?(AutoModel|{})(Text)?"
    r"(Model|ForCausalLM|ForConditionalGeneration|LMHeadModel|DoubleHeadsModel)(WithValueHead)?"
)


def read_config(path: Path, max_model_len: int | None) -> tuple[Spec, object]:
    """The model's spec, and its `eos_token_id` as written."""
    settings = read_json(path, ModelError)
    try:
        _refuse_unsupported(settings)
        _refuse_huge_counts(settings)
        family = FAMILIES[settings["model_type"]]
        if settings["model_type"] in READ_DIRECTLY:
            return family(settings, max_model_len), settings.get("eos_token_id")
        # Unlike from_pretrained, for_model knows only transformers' own classes: no remote code.
        config = import_transformers().AutoConfig.for_model(**_checked(settings))
        spec, text = family(config, max_model_len), config.get_text_config()
        window = settings.get("use_sliding_window", True) and settings.get("sliding_window")
        length = min(spec.max_positions, max_model_len or spec.max_positions)
        if window and window < length and not hasattr(type(text), "sliding_window"):
            raise ModelError(f"this family has no sliding_window; set max_model_len={window}")
        return spec, settings.get("eos_token_id", text.eos_token_id)
    except Exception as error:  # transformers' checks raise errors of many kinds
        raise ModelError(f"{path}: {' '.join(str(error).split())}") from error


def _refuse_huge_counts(settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            _refuse_huge_counts(value)
        elif key in _COUNTS and isinstance(value, int):
            fields.at_most(key, value, _COUNTS[key])


def _refuse_unsupported(settings: Mapping[str, Any]) -> None:
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ModelError(
            f"model_type {kind!r} (architectures {settings.get('architectures')}) is not "
            f"supported; these are: {', '.join(FAMILIES)}"
        )
    text = settings.get("text_config")
    for group in (settings, text) if isinstance(text, dict) else (settings,):
        _refuse_options(group)
        _refuse_layer_options(group, kind)
    names = settings.get("architectures") or []
    if not isinstance(names, list):
        raise ModelError(f"architectures is {names!r}; expected a list of class names")
    stems = _LLAMAS if kind in _LLAMAS else [kind.removesuffix("_text").replace("_", "")]
    for name in names:
        if not re.fullmatch(_ARCHITECTURE.format("|".join(stems)), str(name).replace("_", "")):
            raise ModelError(
                f"architectures names {name!r}, which is not the causal language model of "
                f"model_type {kind!r}; if it computes the same, remove it from the list"
            )


def _refuse_options(settings: Mapping[str, Any]) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if value := settings.get(key):
            method = value.get("quant_method", "unnamed") if isinstance(value, dict) else value
            raise ModelError(f"{key} marks a quantized checkpoint ({method}), {UNQUANTIZED}")
    for key, off in _FIXED.items():
        if settings.get(key) not in (None, off):
            raise ModelError(f"{key} is {settings[key]!r}; only {off!r} is supported")


def _refuse_layer_options(settings: Mapping[str, Any], kind: str) -> None:
    layers = settings.get("per_layer_config") or {}
    allowed = gemma4.PER_LAYER_FIELDS if kind.startswith("gemma4") else frozenset()
    if not isinstance(layers, dict) or not all(isinstance(each, dict) for each in layers.values()):
        raise ModelError(f"per_layer_config is {layers!r}; expected an object for each layer")
    if others := {key for each in layers.values() for key in each} - allowed:
        raise ModelError(f"per_layer_config sets {min(others)}, which may not differ by layer")


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings for transformers, checked where its own error would not name the field."""
    for name in _SIZES:
        if settings.get(name) is not None:
            fields.size(SimpleNamespace(**settings), name)
    check_rope(settings)
    kept = {key: value for key, value in settings.items() if key not in _UNUSED}
    if isinstance(limit := kept.get("time_step_limit"), list):  # transformers 5 tags infinity.
        kept["time_step_limit"] = [math.inf if x == {"__float__": "Infinity"} else x for x in limit]
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = _checked(text)
    return kept
