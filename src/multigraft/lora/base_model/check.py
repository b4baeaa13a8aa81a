"""Compare the base model that an adapter records with another. The hub is never asked."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Self

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import AdapterError, ModelError
from multigraft.lora.base_model.names import (
    hub_id,
    is_quantized,
    is_unread,
    same_by_inner_name,
    same_by_name,
    short_name,
)
from multigraft.lora.base_model.weights import same_by_weights
from multigraft.model.checkpoint import SAFETENSORS
from multigraft.model.files.choose import CONFIG
from multigraft.model.files.hub import Hub, expand_home, is_hub_id
from multigraft.model.files.json_file import read_json
from multigraft.model.gguf.source import is_gguf
from multigraft.model.load import open_model
from multigraft.model.model import Model

_MAX_REMEMBERED = 256
_MAX_NAME_CHARS = 4096  # of a path


class BaseModelId(NamedTuple):
    name: str  # a hub id or a path
    revision: str | None = None

    def __str__(self) -> str:
        """The name without its parent folders, since a client may read it."""
        return repr(short_name(self.name)) + (f" at {self.revision!r}" if self.revision else "")


def base_of(name: object, revision: object = None) -> BaseModelId | None:
    """The base that `base_model_name_or_path` and `revision` of an adapter's config name."""
    if not name or not isinstance(name, str):
        return None
    # Until 2024, Unsloth wrote its own name where the revision belongs.
    is_revision = isinstance(revision, str) and revision not in ("", "main", "unsloth")
    return BaseModelId(name[:_MAX_NAME_CHARS], str(revision) if is_revision else None)


def base_in(config: Mapping[str, Any]) -> BaseModelId | None:
    return base_of(config.get("base_model_name_or_path"), config.get("revision"))


class BaseCheck:
    """Compares each adapter's recorded base with the served model. Safe from any thread."""

    def __init__(
        self,
        model: BaseModelId,
        hub: Hub,
        allows_mismatch: bool = False,
        opened: Model | None = None,
    ) -> None:
        self.model, self._allows_mismatch = model, allows_mismatch
        self._compare = lru_cache(_MAX_REMEMBERED)(lambda base: is_same(base, model, hub, opened))

    @classmethod
    def of(cls, config: EngineConfig, hub: Hub, opened: Model | None = None) -> Self:
        revision = None if config.revision == "main" else config.revision
        return cls(BaseModelId(config.model, revision), hub, config.allow_base_mismatch, opened)

    def confirm(self, source: str, recorded: BaseModelId | None) -> str | None:
        """Raise if the base is known to differ. If that is unknown, return a warning."""
        if recorded is None or self._allows_mismatch or (same := self._compare(recorded)):
            return None
        if same is None:
            return f"was made for {recorded}, which may or may not be the model, {self.model}"
        raise AdapterError(
            f"{source} was made for {recorded}, and the model is another one, {self.model}; "
            "serve that base, or set allow_base_mismatch (--allow-base-mismatch) to use it anyway"
        )


def common_base(adapters: Mapping[BaseModelId, str], hub: Hub) -> BaseModelId:
    """The one model that all the keys stand for. Each value is an adapter that records its key."""

    def preference(base: BaseModelId) -> tuple[object, ...]:
        is_remote, is_mirror = not os.path.isdir(base.name), base.name.startswith("unsloth/")  # noqa: PTH112
        rank = is_unread(base.name), _is_quantized(base, hub), is_remote, is_mirror
        return *rank, _on_hub(base) != base, base.name, base.revision or ""

    # A path on another machine cannot be served, and may be a copy of any of the others.
    usable = [base for base in adapters if hub_id(base.name) or local_folder(base, hub)]
    chosen, *others = sorted(usable or adapters, key=preference)
    for other in others:
        if not is_same(chosen, other, hub):
            raise AdapterError(
                f"{adapters[chosen]} was made for {chosen}, and {adapters[other]} for {other}; "
                "name the model to serve, with --model and, if need be, --revision"
            )
    return chosen if os.path.isdir(chosen.name) else _on_hub(chosen)  # noqa: PTH112


def is_same(
    one: BaseModelId, other: BaseModelId, hub: Hub, opened: Model | None = None
) -> bool | None:
    """Compare the weights if both are on this machine, else the names. None means unknown.

    `opened` is `other` as an engine loaded it, since its folder may hold another model by now.
    """
    if one == other:
        return True
    first, second = _local_source(one, hub), _local_source(other, hub)
    if first and first == second:
        return True
    # Without the first model's weights, only a GGUF file has more to say than its name.
    served = opened or (_open(second) if first or (second and second.is_file()) else None)
    same = same_by_name(one.name, other.name)
    if served and isinstance(inner := served.settings.get("general.name"), str):
        same = same_by_inner_name(one.name, other.name, inner[:_MAX_NAME_CHARS])
    if served and (recorded := _open(first)):
        with suppress(ModelError, OSError):
            may_be_quantized = is_quantized(one.name) or is_quantized(other.name)
            if (verdict := same_by_weights(recorded, served, may_be_quantized, same)) is not None:
                return verdict
    return None if same and one.revision != other.revision else same


def local_folder(base: BaseModelId, hub: Hub) -> Path | None:
    """The model's folder, or its snapshot in the hub's cache."""
    with suppress(OSError, ValueError):  # The name may be any text.
        if (path := Path(expand_home(base.name))).is_dir():
            return path.resolve()
        repository, revision = _on_hub(base)
        if is_hub_id(repository):
            from huggingface_hub import try_to_load_from_cache

            config = try_to_load_from_cache(repository, "config.json", hub.download_dir, revision)
            return Path(config).parent if isinstance(config, str) else None
    return None


def _on_hub(base: BaseModelId) -> BaseModelId:
    """The path of a snapshot in a cache stands for its repository at that commit."""
    if (repository := hub_id(base.name) or base.name) == base.name:
        return base
    # Windows's paths take both kinds of slash.
    return BaseModelId(repository, PureWindowsPath(base.name).name)


def _local_source(base: BaseModelId, hub: Hub) -> Path | None:
    with suppress(OSError, ValueError):
        if (path := Path(expand_home(base.name))).is_file() and is_gguf(path):
            return path.absolute()
    return local_folder(base, hub)


def _open(source: Path | None) -> Model | None:
    # A .bin file may have to be read whole.
    with suppress(ModelError, OSError):
        if source and (source.is_file() or SAFETENSORS.is_in(source)):
            return open_model(str(source), Hub(), None, None)
    return None


def _is_quantized(base: BaseModelId, hub: Hub) -> bool:
    with suppress(ModelError):
        folder = local_folder(base, hub)
        if folder and read_json(folder / CONFIG, ModelError).get("quantization_config"):
            return True
    return is_quantized(base.name)
