"""The ways in which a caller names an adapter."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LoRARequest:
    """vLLM's way to name an adapter. Only the path decides which weights are used."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    lora_local_path: str | os.PathLike[str] | None = None
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if not self.lora_path and self.lora_local_path:
            object.__setattr__(self, "lora_path", self.lora_local_path)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str | os.PathLike[str]:
        return self.lora_path


class ServedName(str):
    """A name that a client of the server sent. It is never taken for a path or a hub id."""


class PinnedName(ServedName):
    """NAME@DIGEST, from a sender that may use NAME."""


class HiddenName(ServedName):
    """A name that its sender may not use. It fails where and as an unknown name does."""


AdapterSource = LoRARequest | str | os.PathLike[str]
AdapterChoice = AdapterSource | Mapping[Any, float] | None
