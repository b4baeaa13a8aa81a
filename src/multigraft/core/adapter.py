"""An adapter at each stage: checked (`AdapterRef`), read (`Adapter`) and on the back end."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from multigraft.backends.interface import ModuleDelta
from multigraft.errors import AdapterError
from multigraft.model.pooling.pooler import Head, Pooler


@dataclass(frozen=True)
class TowerDeltas:
    """What an adapter changes in the vision tower. It stays on the host until an image needs it."""

    digest: str  # of these changes alone
    modules: Mapping[str, ModuleDelta]  # none that changes nothing, such as one whose B is zero
    refusal: str = ""  # why a request with images must fail, if only the values showed that


@dataclass(frozen=True)
class Adapter:
    digest: str  # of the content alone: no name, path or time goes into it
    modules: Mapping[str, ModuleDelta]
    head: Head = ()  # of its pooler
    tower: TowerDeltas | None = None


@dataclass(frozen=True)
class TextFiles:
    """An adapter's own tokenizer, chat template or end tokens."""

    digest: str
    read: Callable[[], Mapping[str, bytes]] = field(compare=False, repr=False)  # by file name


@dataclass(frozen=True)
class AdapterRef:
    """One checked version of an adapter. The weights of a folder stay on disk until `read`."""

    source: str  # the real path of the folder, or the name of an adapter given as tensors
    version: Hashable
    num_values: int = field(compare=False)  # in all its tensors
    read: Callable[[], Adapter] = field(compare=False, repr=False)
    vocab_size: int = field(default=0, compare=False)  # 0 for the model's
    features: frozenset[str] = field(default=frozenset(), compare=False)  # beyond plain LoRA
    blends: bool = field(default=True, compare=False)  # whether a strength has a meaning
    text: TextFiles | None = field(default=None, compare=False)
    last_trained_token: int = field(default=-1, compare=False)  # in trainable_token_indices
    end_tokens: frozenset[int] = field(default=frozenset(), compare=False)  # of a live model
    pooler: Pooler | None = field(default=None, compare=False)  # None for the model's
    invocation: tuple[int, ...] = field(default=(), compare=False)  # of an activated LoRA
    no_images: str = field(default="", compare=False)  # why it must get no image, if that is so
    # A digest of the modules and scales of its tower's tensors, which its own digest leaves out.
    tower_structure: str = field(default="", compare=False)
    tower_blends: bool = field(default=True, compare=False)  # as `blends`, for images
    # The settings of the image processor that was saved with it.
    image_settings: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    tenant: str = field(default="", compare=False)  # in whose turn it is read
    name: str = field(default="", compare=False)  # by which it was asked for, if not by its path


@dataclass(frozen=True)
class LoadedAdapter:
    """An adapter on the back end, ready for steps."""

    digest: str
    weights: object  # what the back end's `prepare_adapter` gave
    draft_weights: object = None  # the same from a draft model's back end, if it carries adapters
    name: str = field(default="", kw_only=True)  # by which it was loaded, for the log
    head: Head = field(default=(), kw_only=True, compare=False)
    tower: TowerDeltas | None = field(default=None, kw_only=True, compare=False)


class StaleAdapterError(AdapterError):
    """The files changed between the check and the read, so they must be checked again."""


class UnknownAdapterError(AdapterError):
    """No adapter has that name, or its folder is gone."""
