"""The models under `--adapter-dir`: each is named by its path, as run/checkpoint-5 or a.gguf."""

import logging
import os
import re
import stat
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from multigraft.api.engine_config import EngineConfig
from multigraft.lora.history.local import LocalVersions
from multigraft.lora.history.storage import VersionStorage
from multigraft.lora.remote.mirror import mirror_of
from multigraft.lora.source.folder import is_adapter
from multigraft.lora.source.gguf import has_gguf_name, lora_files
from multigraft.lora.source.presence import file_mode, is_absence, raise_if_shortage
from multigraft.utils.deferred import Deferred

logger = logging.getLogger("multigraft")

MAX_DEPTH = 4  # verl saves RUN/global_step_5/actor/lora_adapter.
MAX_NESTED_ENTRIES = 100_000  # files and folders that one listing reads, below the subfolders

_PART = re.compile(r"[^./\\\x00][^/\\\x00]{0,254}")  # This rules out hidden names and "..".
# Archivers, Python and file systems make these folders, and a recycle bin holds deleted adapters.
_SYSTEM_FOLDERS = frozenset(
    {"__macosx", "__pycache__", "$recycle.bin", "#recycle", "@eadir", "@recycle", "lost+found"}
    | {"system volume information"}
)


class AdapterDir(Protocol):
    """Every method may block, except `url` and those that return a `Deferred`."""

    @property
    def storage(self) -> VersionStorage: ...

    def url(self, name: str) -> str | None:
        """Where an adapter of that name would lie, if that is in an object store."""

    def prepare(self, name: str) -> Deferred[Path | None]:
        """Like `fetch`, for a client's request. The result is the copy, if one was needed."""

    def prepare_names(self) -> Deferred[None]:
        """Bring `names` and `has` up to date, as far as an object store answers."""

    def examples(self) -> Iterator[str]:
        """The paths or URLs of the adapters from which the base may be chosen."""

    def fetch(self, name: str, fresh: bool = False) -> None:
        """Bring the adapter's files to this machine. Without `fresh`, a cached copy will do."""

    def find(self, name: str) -> Path | None:
        """The folder or GGUF file that a client's `name` stands for. It may be no adapter."""

    def has(self, name: str) -> bool:
        """Whether `name` is an adapter's."""

    def names(self) -> list[str]: ...

    def names_under(self, name: str) -> list[str]:
        """The adapters that lie inside the folder `name`."""


class LocalDir:
    def __init__(self, root: Path) -> None:
        self._root, self.storage = root, LocalVersions(root)

    def url(self, name: str) -> None:
        return None

    def prepare(self, name: str) -> Deferred[None]:
        yield from ()

    def prepare_names(self) -> Deferred[None]:
        yield from ()

    def examples(self) -> Iterator[str]:
        return (str(self._root / name) for name in self.names())

    def fetch(self, name: str, fresh: bool = False) -> None:
        pass

    def find(self, name: str) -> Path | None:
        if not is_valid_name(name):
            return None
        if not (mode := file_mode(folder := self._root / name)):
            return self.storage.finish_move(name)
        return folder if stat.S_ISDIR(mode) or has_gguf_name(folder.name) else None

    def has(self, name: str) -> bool:
        return bool((folder := self.find(name)) and is_adapter(folder))

    def names(self) -> list[str]:
        return adapter_names(self._root)

    def names_under(self, name: str) -> list[str]:
        inner = adapter_names(self._root / name)
        if self.has(name):  # Its own GGUF file is no other adapter.
            inner = [each for each in inner if "/" in each or not has_gguf_name(each)]
        return [f"{name}/{each}" for each in inner]


def open_adapter_dir(location: Path | str, config: EngineConfig | None = None) -> AdapterDir:
    """Text is an object store's URL, whose adapters go into the disk cache that `config` sets."""
    if isinstance(location, Path):
        return LocalDir(location)
    from multigraft.lora.remote.directory import RemoteDir  # which imports this module

    return RemoteDir(location, mirror_of(config or EngineConfig()))


def is_valid_name(name: str) -> bool:
    parts = name.split("/", MAX_DEPTH)
    return len(parts) <= MAX_DEPTH and all(map(_is_visible, parts))


def adapter_names(root: Path) -> list[str]:
    """The sorted names of the folders that hold an adapter, and of GGUF LoRAs outside those."""
    if not file_mode(root):
        return []
    names, num_nested = [], 0
    queue = deque[tuple[tuple[str, ...], tuple[str, ...]]]([((), ())])
    while queue:
        parts, ancestors = queue.popleft()
        if num_nested > MAX_NESTED_ENTRIES:
            logger.warning(
                "%s has over %d files in nested folders. The adapters that the search did not "
                "reach are served by name, but not listed.",
                *(root, MAX_NESTED_ENTRIES),
            )
            break
        real = os.path.realpath(root.joinpath(*parts))
        if real in ancestors:  # A link leads back up.
            continue
        entries = _entries(Path(real))
        # An unreadable subfolder is listed, so that its error can give the cause.
        if parts and (entries is None or is_adapter(Path(real))):
            names.append("/".join(parts))
        elif len(parts) < MAX_DEPTH:
            files = lora_files(Path(real), (entry.name for entry in entries or ()))
            names += ("/".join((*parts, name)) for name in files if _is_visible(name))
        if len(parts) > 1:
            num_nested += len(entries or ()) + 1
        if len(parts) < MAX_DEPTH:
            inner = sorted(entry.name for entry in entries or () if _is_visible_folder(entry))
            queue.extend(((*parts, name), (*ancestors, real)) for name in inner)
    return sorted(names)


def _is_visible(part: str) -> bool:
    return bool(_PART.fullmatch(part)) and part.lower() not in _SYSTEM_FOLDERS


def _is_visible_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return _is_visible(entry.name) and entry.is_dir()
    except OSError:  # The entry links to itself, or into an unreadable folder.
        return False


def _entries(folder: Path) -> list[os.DirEntry[str]] | None:
    """The folder's entries, or None if the server cannot read the folder."""
    try:
        return list(os.scandir(folder))
    except OSError as error:
        raise_if_shortage(error)
        return [] if is_absence(error) else None
