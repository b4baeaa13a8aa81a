"""Read a model's config.json, and refuse what no family would compute rightly."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.families import FAMILIES, READ_DIRECTLY, fields
from multigraft.model.json_file import read_json
from multigraft.model.library import import_transformers
from multigraft.model.spec import Spec

# Some quantizers leave config.json as it was, and write one of these.
QUANTIZATION_FILES = ("hf_quant_config.json", "quant_config.json", "quantize_config.json")
_UNQUANTIZED = "which is not supported; use the model's float32, float16 or bfloat16 release"
# transformers makes lists of these lengths before a family sees the config.
_COUNTS = {"num_labels": 2**16} | dict.fromkeys(
    ("n_layer", "n_layers", "num_hidden_layers"), fields.MAX_LAYERS
)


def read_config(path: Path, max_model_len: int | None) -> tuple[Spec, object]:
    """The model's spec, and its `eos_token_id` as written."""
    if not path.exists() and path.with_name("adapter_config.json").exists():
        raise ModelError(f"{path.parent} is an adapter; pass its base model as the model")
    for marker in filter(Path.exists, map(path.with_name, QUANTIZATION_FILES)):
        raise ModelError(f"{marker} marks a quantized checkpoint, {_UNQUANTIZED}")
    settings = read_json(path, ModelError)
    try:
        _refuse_unsupported(settings)
        _refuse_huge_counts(settings)
        family = FAMILIES[settings["model_type"]]
        if settings["model_type"] in READ_DIRECTLY:
            return family(settings, max_model_len), settings.get("eos_token_id")
        # Unlike from_pretrained, this knows only transformers' own classes: no remote code.
        config = import_transformers().AutoConfig.for_model(**settings)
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
    for key in ("quantization_config", "quantization", "compression_config"):
        if value := settings.get(key):
            method = value.get("quant_method", "unnamed") if isinstance(value, dict) else value
            raise ModelError(f"{key} marks a quantized checkpoint ({method}), {_UNQUANTIZED}")
    for name in settings.get("architectures") or ():
        if name.endswith(("Classification", "QuestionAnswering")):
            raise ModelError(f"architectures names {name}; only causal language models are served")
    for key, off in (("is_causal", True), ("per_layer_config", {}), ("rope_interleaved", False)):
        if settings.get(key) not in (None, off):
            raise ModelError(f"{key} is {settings[key]!r}; only {off!r} is supported")
