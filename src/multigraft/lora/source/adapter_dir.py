"""The models under `--adapter-dir`: each is named by its path, as run/checkpoint-5 or a.gguf."""

import logging
import os
import re
import stat
from collections import deque
from pathlib import Path

from multigraft.lora.source.folder import is_adapter
from multigraft.lora.source.gguf import has_gguf_name, lora_files
from multigraft.lora.source.presence import file_mode, is_absence, raise_if_shortage

logger = logging.getLogger("multigraft")

MAX_DEPTH = 4  # verl saves RUN/global_step_5/actor/lora_adapter.
MAX_NESTED_ENTRIES = 100_000  # files and folders that one listing reads, below the subfolders

_PART = re.compile(r"[^./\\\x00][^/\\\x00]{0,254}")  # This rules out hidden names and "..".
# Archivers, Python and file systems make these folders, and a recycle bin holds deleted adapters.
_SYSTEM_FOLDERS = frozenset(
    {"__macosx", "__pycache__", "$recycle.bin", "#recycle", "@eadir", "@recycle", "lost+found"}
    | {"system volume information"}
)


def find_subfolder(root: Path, name: str) -> Path | None:
    """The folder or GGUF file that a client's `name` stands for, though it may be no adapter."""
    parts = name.split("/", MAX_DEPTH)
    if len(parts) > MAX_DEPTH or not all(map(_is_visible, parts)):
        return None
    mode = file_mode(folder := root.joinpath(*parts))
    return folder if stat.S_ISDIR(mode) or (mode and has_gguf_name(folder.name)) else None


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
