"""What the name of a saved tensor says: its module, and the part that it plays there."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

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
    # A module in `modules_to_save` has a frozen twin, which a tied module goes on sharing.
    "frozen": "original_module.weight",
}
_ROLES = {ending: role for role, ending in ENDINGS.items()} | {
    "lora_magnitude_vector.weight": "magnitude"
}
_KEY = re.compile(
    rf"(.+?)((?:\.base_layer|\.token_adapter)*)\.({'|'.join(map(re.escape, _ROLES))})"
)
_TWIN = re.compile(r"(.+?)\.(?:original_module|modules_to_save)\.")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
# From torch.compile, DistributedDataParallel, FSDP and activation checkpointing.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# A multimodal parent's names in transformers 5 and 4, and the text model's own.
_PARENTS = ("model.language_model.", "model."), ("language_model.", "")


class Key(NamedTuple):
    module: str
    role: str
    depth: int  # how many of PEFT's layers lie around the one that owns it


class Spelling:
    """Between the names that the trainer's model had, which its config uses, and those here."""

    def __init__(self, paths: Iterable[str], has_old_mixture: bool) -> None:
        paths = list(paths)
        parents = (pair for pair in _PARENTS if any(path.startswith(pair[0]) for path in paths))
        self._parent = next(parents, ("", ""))
        is_renamed = has_old_mixture and not any(".block_sparse_moe." in path for path in paths)
        self._mixture = (".mlp.", ".block_sparse_moe.") if is_renamed else ("", "")

    def ours(self, module: str) -> str:
        return self._respell(module, 0, 1)

    def theirs(self, module: str) -> str:
        return self._respell(module, 1, 0)

    def _respell(self, module: str, old: int, new: int) -> str:
        if module.startswith(self._parent[old]):
            module = self._parent[new] + module.removeprefix(self._parent[old])
        return module.replace(self._mixture[old], self._mixture[new])


def unwrapped(name: str) -> str:
    """The path from the root of the bare model."""
    path = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    return path.removeprefix(PREFIX)


def parse_key(path: str) -> Key | None:
    match = _KEY.fullmatch(path)
    return Key(match[1], _ROLES[match[3]], match[2].count("base_layer")) if match else None


def twin_of(path: str) -> str | None:
    """The module in `modules_to_save` of which this is a second copy, if it is one."""
    match = _TWIN.match(path)
    return match[1] if match else None


def is_for_images(path: str) -> bool:
    return bool(_VISION.match(path))
