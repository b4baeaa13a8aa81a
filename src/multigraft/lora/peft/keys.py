"""Parse a state dict's keys into a module and a role, such as LoRA A or a bias."""

import re
import reprlib
from collections.abc import Mapping
from typing import NamedTuple

from multigraft.errors import AdapterError

PREFIX = "base_model.model."
# The end of a tensor's name, by role.
ENDINGS: Mapping[str, str] = {
    "a": "lora_A.weight",
    "b": "lora_B.weight",
    "b_bias": "lora_B.bias",
    "table_a": "lora_embedding_A",
    "table_b": "lora_embedding_B",
    "magnitude": "lora_magnitude_vector",
    "ia3": "ia3_l",
    "tokens": "token_adapter.trainable_tokens_delta",
    "weight": "weight",
    "bias": "bias",
    # A module in `modules_to_save` has a frozen copy, which a tied module goes on sharing.
    "frozen": "original_module.weight",
}
_ROLES = {ending: role for role, ending in ENDINGS.items()} | {
    "lora_magnitude_vector.weight": "magnitude"
}
_KEY = re.compile(
    rf"(.+?)((?:\.base_layer|\.token_adapter)*)\.({'|'.join(map(re.escape, _ROLES))})"
)
_SAVED_COPY = re.compile(r"(.+?)\.(?:original_module|modules_to_save)\.")
_ADAPTER_NAME = re.compile(
    r"\.(?:lora_(?:[AB]|embedding_[AB]|magnitude_vector)|ia3_l|trainable_tokens_delta)"
    r"\.(?!weight$|bias$)([^.]+)(?:\.weight|\.bias)?$"
)
# Towers for images and audio, and the layers that draft tokens for speculative decoding.
_TOWER = re.compile(r"(model\.)?(\w*(vision|visual)\w*|multi_modal_projector|connector)\.")
_OUTSIDE = re.compile(rf"{_TOWER.pattern}|(model\.)?(\w*audio\w*|mtp)\.")
_WRAPPERS = {
    "_checkpoint_wrapped_module",  # activation checkpointing
    "_fsdp_wrapped_module",
    "_orig_mod",  # torch.compile
    "module",  # DistributedDataParallel
    "pretrained_model",  # TRL's model with a value head
}
_PREFIXES = re.compile(rf"^(?:{re.escape(PREFIX)})+")  # one for each call of get_peft_model


class Key(NamedTuple):
    module: str
    role: str
    depth: int  # how many of PEFT's layers wrap the layer that holds the tensor


def unwrapped(name: str) -> str:
    """A tensor's or module's path from the root of the model, without any wrappers."""
    path = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    return _PREFIXES.sub("", path)


def without_adapter_name(paths: list[str]) -> list[str]:
    """The paths as save_pretrained writes them, given those of a model's own state_dict.

    A tensor that save_pretrained leaves out gets an empty path.
    """
    matches = list(map(_ADAPTER_NAME.search, paths))
    names = sorted({match[1] for match in matches if match})
    if not names:
        return paths
    if len(names) > 1:
        raise AdapterError(
            f"it holds the tensors of several adapters, {reprlib.repr(names)}; "
            "save each with PEFT's save_pretrained"
        )
    present, saved = set(paths), []
    for path, match in zip(paths, matches, strict=True):
        if match:
            saved.append(path[: match.start(1) - 1] + path[match.end(1) :])
        elif path.endswith(f".trainable_tokens_original.{names[0]}"):
            saved.append("")
        else:
            bare = path.replace(f".modules_to_save.{names[0]}.", ".")
            saved.append(path if bare in present else bare)
    return saved


def parse_key(path: str) -> Key | None:
    match = _KEY.fullmatch(path)
    return Key(match[1], _ROLES[match[3]], match[2].count("base_layer")) if match else None


def saved_module_of(path: str) -> str | None:
    """The module in `modules_to_save` that has a second copy at `path`, if there is one."""
    match = _SAVED_COPY.match(path)
    return match[1] if match else None


def is_outside_decoder(path: str) -> bool:
    return bool(_OUTSIDE.match(path))


def is_of_tower(path: str) -> bool:
    """Of any family's, so that a tensor for another base's tower is not passed over."""
    return bool(_TOWER.match(path))
