"""Find an adapter's folder from a path, or from a hub id: owner/name[@revision][/subfolder].

A GGUF file may stand in place of the folder or the subfolder.
"""

import os
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from multigraft.api.lora_request import LoRARequest
from multigraft.errors import AdapterError, InvalidRequestError, ModelError
from multigraft.lora.base_model.check import BaseModelId, base_in
from multigraft.lora.remote.url import is_url, path_or_url
from multigraft.lora.source.folder import read_config
from multigraft.lora.source.gguf import has_gguf_name
from multigraft.lora.source.pooling_files import HUB_PATTERNS
from multigraft.lora.source.text_files import TEXT_PATTERNS
from multigraft.lora.source.version import CONFIG_FILE
from multigraft.lora.source.weights import WEIGHTS_FILES
from multigraft.model.files.hub import Hub, expand_home, holds_any, is_hub_id
from multigraft.model.gguf.source import is_gguf

_MAX_DOWNLOADS = 4096  # that are remembered
_LOCATION = re.compile(
    r"(?P<repository>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/pr/\d+|\w[\w.%+-]{0,254}))?"
    r"(?P<subfolder>(?:/\w[\w.=+-]{0,254}){0,16})"
)


class HubLocation(NamedTuple):
    repository: str
    revision: str | None = None
    subfolder: str = ""  # empty, or ends with a slash


class Locator:
    """Remembers where each hub id was downloaded to, so that a request does not ask the hub."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._download: Callable[[str], list[Path]] = lru_cache(_MAX_DOWNLOADS)(lambda _: [])

    def folder(self, path: str) -> Path:
        """Raise if a local path is neither a folder nor a GGUF file."""
        return find_folder(path, self._hub)

    def local(self, source: str) -> str | None:
        """A local path for `source`, or None for a hub id that has not been downloaded."""
        if not on_hub(source):
            return source
        download = self._download(source)
        return str(download[0]) if download and _is_downloaded(download[0]) else None

    def cached(self, source: str) -> str:
        """Like `local`, but a hub id is downloaded if it has not been."""
        if path := self.local(source):
            return path
        self._download(source)[:] = [folder := find_folder(source, self._hub)]
        return str(folder)

    def refresh(self, source: str, is_reload: bool) -> str:
        """Like `cached`, at the latest commit. For a reload, the cache cannot stand in for it."""
        if not on_hub(source):
            return source
        download = self._download(source)
        download[:] = [find_folder(source, self._hub, is_reload or bool(download))]
        return str(download[0])


def source_text(source: object) -> str:
    """The path, hub id or URL that a caller gave. A path object is never a hub id."""
    path = source.lora_path if isinstance(source, LoRARequest) else source
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text:
        field = "lora_path" if isinstance(source, LoRARequest) else "lora_request"
        raise InvalidRequestError(
            f"{field} is {reprlib.repr(path)}; an adapter is a loaded name, a folder, "
            "a hub id, a URL, a LoRARequest with a path, or a dict of strengths by adapter"
        )
    if is_url(text):
        return path_or_url(text)
    is_relative = may_be_on_hub(text) and not text.startswith("~")
    return str(Path(text).absolute()) if is_relative and not isinstance(path, str) else text


def may_be_on_hub(source: str) -> bool:
    """Whether `source` has the shape of a hub id. Only `on_hub` looks at the disk."""
    return bool(_LOCATION.fullmatch(source))


def on_hub(source: str) -> HubLocation | None:
    """Where `source` lies on the hub, unless it is a path or may be a mistyped one."""
    match = _LOCATION.fullmatch(source)
    if not match or not is_hub_id(match["repository"]) or os.path.exists(source):  # noqa: PTH110
        return None
    revision = match["revision"] and unquote(match["revision"])
    return HubLocation(match["repository"], revision, (match["subfolder"] + "/").lstrip("/"))


def find_folder(source: str, hub: Hub, fresh: bool = False) -> Path:
    """Of a repository, only the files that serving needs are fetched.

    Each call asks the hub for the latest commit. With `fresh`, a hub that fails is an error even
    if a copy is cached.
    """
    location, hub = on_hub(source), replace(hub, fresh=fresh)
    if gguf := _find_gguf(source, location, hub):
        return gguf
    subfolder = location.subfolder if location else ""
    has_weights = holds_any([subfolder + name for name in WEIGHTS_FILES])
    files = CONFIG_FILE, WEIGHTS_FILES[0], *TEXT_PATTERNS, *HUB_PATTERNS
    _, folder = _fetch(source, location, hub, files, has_weights)
    for preferred, other in pairwise(WEIGHTS_FILES if location else ()):
        if (folder / preferred).exists():
            break
        _fetch(source, location, hub, [other], has_weights)
    return folder


def pin(source: str, folder: Path) -> str:
    """A source that gives `folder`, which `find_folder` found, in any process."""
    if not (location := on_hub(source)):
        return str(folder.absolute())
    commit = folder.parts[-1 - location.subfolder.count("/")]
    return f"{location.repository}@{commit}/{location.subfolder}".rstrip("/")


def find_base(source: str, hub: Hub) -> BaseModelId | None:
    """The model that the adapter in a folder or on the hub says it was made for."""
    location = on_hub(source)
    folder = _find_gguf(source, location, hub) or _fetch(source, location, hub, [CONFIG_FILE])[1]
    return base_in(read_config(folder))


def _is_downloaded(folder: Path) -> bool:
    files = (folder / CONFIG_FILE, folder)
    return any(map(Path.is_file, files)) or any(
        path.is_file() for path in folder.glob("*") if has_gguf_name(path.name)
    )


def _find_gguf(source: str, location: HubLocation | None, hub: Hub) -> Path | None:
    """The GGUF file that `source` names, or the hub's folder that has one and no other weights."""
    if not location:
        path = Path(expand_home(source))
        return path.absolute() if os.path.isfile(path) and is_gguf(path) else None  # noqa: PTH113
    repository, revision, subfolder = location
    with _about_an_adapter():
        listing = hub.names(repository, revision, lambda cached: True)
        inside = [name.removeprefix(subfolder) for name in listing if name.startswith(subfolder)]
        if not inside and has_gguf_name(name := subfolder.rstrip("/")):
            if not (path := hub.folder(repository, revision, [name]) / name).exists():
                raise ModelError(f"{source!r} is not a file, and {repository} has no {name}")
            return path
        files = sorted(name for name in inside if "/" not in name and has_gguf_name(name))
        if not files or any(name in inside for name in WEIGHTS_FILES):
            return None
        if files[1:]:  # They may be whole models, so none is fetched to find out.
            raise ModelError(
                f"{source!r} has several GGUF files, {reprlib.repr(files)}; "
                "add a slash and the name of one"
            )
        wanted = [subfolder + name for name in (*files, *TEXT_PATTERNS)]
        return hub.folder(repository, revision, wanted) / subfolder


@contextmanager
def _about_an_adapter() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise AdapterError(f"adapter {error}") from error


def _fetch(
    source: str,
    location: HubLocation | None,
    hub: Hub,
    files: Sequence[str],
    suffices: Callable[[Path], bool] | None = None,
) -> tuple[Path, Path]:
    repository, revision, subfolder = location or HubLocation(source)
    with _about_an_adapter():
        root = hub.folder(repository, revision, [subfolder + name for name in files], suffices)
    if location and not (root / subfolder / CONFIG_FILE).exists():
        raise AdapterError(
            f"adapter {source!r} is not a folder, and {repository} on the hub has no "
            f"{subfolder}{CONFIG_FILE} (or, offline, its cached copy has none); "
            "name its folder as in owner/name@revision/subfolder"
        )
    return root, root / subfolder
