"""Read a model's config.json, and refuse what no family would compute rightly."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.causality import refuse_bidirectional, refuse_encoder
from multigraft.model.families import FAMILIES, READ_DIRECTLY, fields, gemma4
from multigraft.model.families.spellings import respelled
from multigraft.model.files.json_file import read_json
from multigraft.model.library import import_transformers
from multigraft.model.rope import check_rope
from multigraft.model.spec import Spec
from multigraft.model.vision.families import with_vision

# transformers makes lists of these lengths before a family sees the config.
_COUNTS = {"num_labels": 2**16} | dict.fromkeys(
    ("n_layer", "n_layers", "num_hidden_layers"), fields.MAX_LAYERS
)
# transformers divides by these sizes, or compares them, before a family sees the config.
_SIZES = (
    "full_attention_interval",
    "head_dim",
    "hidden_size",
    "no_rope_layer_interval",
    "num_attention_heads",
    "num_global_key_value_heads",
    "num_hidden_layers",
    "sliding_window_pattern",
)
_NEVER_NULL_SIZES = "global_head_dim", "mamba_d_head", "mamba_expand", "mamba_n_heads"
# No answer depends on these keys, so a value that transformers dislikes must not stop the model.
_UNUSED = frozenset(
    {"dtype", "id2label", "label2id", "problem_type", "quantization_config", "torch_dtype"}
)
# Options that transformers acts on in any family, with the value that changes nothing.
_FIXED: Mapping[str, object] = {
    "attention_chunk_size": None,
    "configuration_files": [],
    "is_causal": True,
    "rope_interleaved": False,
}
# Types whose names are close to a family's.
_LOOKALIKES = {
    r"qwen4.*": "Qwen 4 is another architecture than Qwen 3.5",
    r"mistral(_large)?4": "Mistral 4 is another architecture than Mistral 3",
    r".+_assistant": "it is a drafter for speculative decoding; pass the model that it drafts for",
}
# Releases mix these names, and the computation is the same.
_ALIKE = ("llama", "ministral", "mistral"), ("idefics3", "smolvlm")
_ANY_TEXT_MODEL = "idefics3", "mistral3", "smolvlm"  # Their text_config names its own type.
# FSDP and TRL put their wrapper's name into the class's.
_ARCHITECTURE = (
    r"(?i)(FSDP)?(AutoModel|{})(Text)?"
    r"(Model|ForCausalLM|ForConditionalGeneration|LMHeadModel|DoubleHeadsModel"
    r"|For(Sequence|Token)Classification|(?<=Qwen2)For(Process)?RewardModel)(WithValueHead)?"
)


def read_config(path: Path, max_model_len: int | None) -> tuple[Spec, object]:
    return parse_config(read_json(path, ModelError), path, max_model_len)


def parse_config(
    settings: Mapping[str, Any], path: Path | str, max_model_len: int | None
) -> tuple[Spec, object]:
    """The model's spec, and its `eos_token_id` as written."""
    try:
        _refuse_unsupported(settings)
        _refuse_huge_counts(settings)
        family = FAMILIES[settings["model_type"]]
        if settings["model_type"] in READ_DIRECTLY:
            return _named(family(settings, max_model_len), settings), settings.get("eos_token_id")
        config, tower_error = _config_or_text_config(settings)
        spec, text = family(config, max_model_len), config.get_text_config()
        written = settings.get("text_config") if text is not config else None
        written = written or settings
        window = written.get("use_sliding_window", True) and written.get("sliding_window")
        length = min(spec.max_positions, max_model_len or spec.max_positions)
        if window and window < length and not hasattr(type(text), "sliding_window"):
            raise ModelError(f"this family has no sliding_window; set max_model_len={window}")
        eos = settings.get("eos_token_id")
        spec = with_vision(_named(spec, settings), config, settings, tower_error)
        return spec, text.eos_token_id if eos is None else eos
    except Exception as error:  # transformers' checks raise errors of many kinds
        raise ModelError(f"{path}: {' '.join(str(error).split())}") from error


def _config_or_text_config(settings: Mapping[str, Any]) -> tuple[Any, Exception | None]:
    """If transformers refuses only the tower's settings, the config without them, and why."""
    try:
        return _library_config(settings), None
    except Exception as error:
        if "vision_config" not in settings:
            raise
        return _library_config({k: v for k, v in settings.items() if k != "vision_config"}), error


def _library_config(settings: Mapping[str, Any]) -> Any:
    transformers = import_transformers()
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers {transformers.__version__} does not know model_type "
            f"{settings['model_type']!r}; upgrade it with: pip install --upgrade transformers"
        )
    # Unlike from_pretrained, for_model knows only transformers' own classes: no remote code.
    return transformers.AutoConfig.for_model(**_checked(settings))


def _named(spec: Spec, settings: Mapping[str, Any]) -> Spec:
    return replace(spec, model_type=settings["model_type"])


def _refuse_huge_counts(settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            _refuse_huge_counts(value)
        elif key in _COUNTS and isinstance(value, int):
            fields.at_most(key, value, _COUNTS[key])


def _refuse_unsupported(settings: Mapping[str, Any]) -> None:
    kind, text = _known_type(settings), settings.get("text_config")
    if kind in _ANY_TEXT_MODEL and isinstance(text, dict) and text.get("model_type"):
        _known_type(text)
    for group in (settings, text) if isinstance(text, dict) else (settings,):
        _refuse_options(group)
        _refuse_layer_options(group, kind)
    names = settings.get("architectures") or []
    if not isinstance(names, list):
        raise ModelError(f"architectures is {names!r}; expected a list of class names")
    stems = next(
        (each for each in _ALIKE if kind in each), [kind.removesuffix("_text").replace("_", "")]
    )
    for name in names:
        if not re.fullmatch(_ARCHITECTURE.format("|".join(stems)), str(name).replace("_", "")):
            raise ModelError(
                f"architectures names {name!r}, which is no language model or classifier of "
                f"model_type {kind!r}; if it computes the same, remove it from the list"
            )


def _known_type(settings: Mapping[str, Any]) -> str:
    kind = settings.get("model_type")
    if isinstance(kind, str) and kind in FAMILIES:
        return kind
    refuse_encoder("model_type", kind)
    notes = (f" ({note})" for name, note in _LOOKALIKES.items() if re.fullmatch(name, str(kind)))
    raise ModelError(
        f"model_type {kind!r} (architectures {settings.get('architectures')}) is not "
        f"supported{next(notes, '')}; these are: {', '.join(FAMILIES)}"
    )


def _refuse_options(settings: Mapping[str, Any]) -> None:
    refuse_bidirectional(settings)
    for key, off in _FIXED.items():
        if settings.get(key) not in (None, off):
            raise ModelError(f"{key} is {settings[key]!r}; only {off!r} is supported")


def _refuse_layer_options(settings: Mapping[str, Any], kind: str) -> None:
    if not isinstance(kinds := settings.get("layer_types"), list | None):
        raise ModelError(f"layer_types is {kinds!r}; expected a list")
    if (layers := settings.get("per_layer_config")) is None:
        return
    allowed = gemma4.PER_LAYER_FIELDS if kind.startswith("gemma4") else frozenset()
    if not isinstance(layers, dict) or not all(isinstance(each, dict) for each in layers.values()):
        raise ModelError(f"per_layer_config is {layers!r}; expected an object for each layer")
    if others := {key for each in layers.values() for key in each} - allowed:
        raise ModelError(f"per_layer_config sets {min(others)}, which may not differ by layer")


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings for transformers, checked where its own error would not name the field."""
    for name, value in settings.items():
        if (name, value) == ("mamba_d_head", "auto"):
            continue
        if name in _NEVER_NULL_SIZES or (name in _SIZES and value is not None):
            fields.size(SimpleNamespace(**settings), name)
    check_rope(settings)
    kept = {key: value for key, value in respelled(settings).items() if key not in _UNUSED}
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = _checked(text)
    return kept
