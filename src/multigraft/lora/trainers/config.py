"""What a config says beyond PEFT's options: which trainer wrote it, and that trainer's notes."""

import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from multigraft.errors import AdapterError
from multigraft.lora.peft.target_modules import STACKS

NEWEST_PEFT = (0, 22)  # Every option up to this release is known by name.

_RELEASE = re.compile(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?")
_TRAINERS = frozenset(
    {"axolotl", "llamafactory", "nvfp4", "swift", "trl", "unsloth", "verl", "wandb"}
)
# A key with one of these words describes the training run.
_NOTE_WORDS = frozenset(
    {
        *("author", "comment", "created", "description", "license", "note", "notes", "version"),
        *("cache", "dataset", "dtype", "gradient", "lr", "optimizer", "quantization"),
        *("train", "trained", "trainer", "training"),
    }
)
# PEFT's forks name their options with these words, and so do misspellings of PEFT's own.
_OPTION_WORDS = frozenset(
    {"alpha", "config", "dora", "layer", "layers", "lora", "module", "modules", "pattern"}
    | {"rank", "rslora", "scale", "scaling", "use"}
)
# torchtune writes these keys alone and in this order, the last only for a model from the hub.
_TORCHTUNE_KEYS = ["r", "lora_alpha", "target_modules", "peft_type", "base_model_name_or_path"]
# torchtune also saves the tensors in its own format, which older releases name after the epoch.
_TORCHTUNE_COPIES = ("adapter_model.pt", "adapter_[0-9]*.pt")
_BY_RANK, _BY_EXPERT = "rank_major", "grouped_by_expert"


class Origin(NamedTuple):
    """The facts about an adapter's writer that decide how its tensors are read."""

    peft_version: tuple[int, ...] | None
    grouped_stacks: frozenset[str]  # the stacks whose B has each expert's columns side by side
    is_unsloth: bool
    has_torchtune_config: bool
    has_torchtune_copy: bool
    gguf_architecture: str | None = None  # of a file that llama.cpp's converter wrote


def origin_of(config: Mapping[str, Any], folder: Path | None) -> Origin:
    is_alike = [*config] in (_TORCHTUNE_KEYS, _TORCHTUNE_KEYS[:-1])
    return Origin(
        _peft_version(config),
        frozenset(stack for stack in STACKS if _b_layout(config, stack) == _BY_EXPERT),
        _is_unsloth(config),
        is_alike,
        is_alike and folder is not None and any(any(folder.glob(x)) for x in _TORCHTUNE_COPIES),
    )


def is_note(key: str, origin: Origin) -> bool:
    """Whether a key that is no known option of PEFT's can be ignored.

    A known release of PEFT ignores such a key, but a newer one may have acted on it.
    """
    words = set(key.lower().split("_"))
    if words & _TRAINERS:
        return True
    is_like_a_note, is_like_an_option = bool(words & _NOTE_WORDS), bool(words & _OPTION_WORDS)
    if origin.peft_version is not None and origin.peft_version[:2] > NEWEST_PEFT:
        return is_like_a_note and not is_like_an_option
    return is_like_a_note or not is_like_an_option


def as_peft_config(saved: dict[str, Any]) -> dict[str, Any]:
    """A config file's contents under PEFT's names, with what its trainer left unsaid."""
    is_peft = "peft_type" in saved and "lora_alpha" in saved
    if not is_peft and ("lora_parameters" in saved or "fine_tune_type" in saved):
        return _from_mlx(saved)
    # Unsloth assumes its old order for any of its files that does not record lora_B_layout.
    if _is_unsloth(saved) and not any(_b_layout(saved, stack) for stack in STACKS):
        return saved | {"lora_B_layout": _BY_EXPERT}
    return saved


def _from_mlx(config: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm saves all its command line. The tensors show which modules it adapted."""
    kind = config.get("fine_tune_type") or ("dora" if config.get("use_dora") else "lora")
    if kind not in ("lora", "dora"):
        raise AdapterError(
            f"fine_tune_type is {reprlib.repr(kind)}; expected 'lora' or 'dora'. For a full "
            "fine-tune, run mlx_lm.fuse and serve its output as the model"
        )
    is_old = "fine_tune_type" not in config
    match config.get("lora_parameters"):
        # mlx-lm stopped using alpha in June 2024, and its config shows no change until October.
        case {"rank": rank, "alpha": alpha, "scale": _} if alpha != rank and is_old:
            raise AdapterError(
                "lora_parameters has both alpha and scale, and mlx-lm multiplied scale by "
                "alpha / rank until June 2024. Remove alpha; if the adapter is older than that, "
                "also set scale to the product"
            )
        case {"rank": int(rank), "scale": int(scale) | float(scale)} if 0 < rank < 2**63:
            base = config.get("base_model_name_or_path") or config.get("model")
            options = {"r": rank, "lora_alpha": scale * rank, "use_dora": kind == "dora"}
            return options | {"peft_type": "LORA", "base_model_name_or_path": base}
        case other:
            raise AdapterError(
                f"lora_parameters is {reprlib.repr(other)}; expected the rank, an integer, and "
                "the scale that mlx-lm trained with"
            )


def _is_unsloth(config: Mapping[str, Any]) -> bool:
    return bool(_nested(config, "auto_mapping", "unsloth_fixed"))


def _peft_version(config: Mapping[str, Any]) -> tuple[int, ...] | None:
    match = _RELEASE.match(str(config.get("peft_version")))
    return tuple(map(int, match.groups("0"))) if match else None


def _b_layout(config: Mapping[str, Any], stack: str) -> object:
    """Unsloth records the order of B's columns in a stack, since it once used one of its own."""
    for record in (config, config.get("auto_mapping")):
        detail = _nested(record, "unsloth_fused_expert_lora", "parameters", stack, "lora_B_layout")
        if (layout := detail or _nested(record, "lora_B_layout")) in (_BY_RANK, _BY_EXPERT):
            return layout
        if layout is not None:
            raise AdapterError(
                f"lora_B_layout is {reprlib.repr(layout)}; expected {_BY_RANK!r} or {_BY_EXPERT!r}"
            )
    return None


def _nested(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
