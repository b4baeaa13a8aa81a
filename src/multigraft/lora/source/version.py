"""The version of an adapter's folder, which a trainer may be rewriting at any moment."""

import os
import reprlib
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from multigraft.core.adapter import StaleAdapterError
from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.source.gguf import has_gguf_name, is_unfinished, lora_files
from multigraft.lora.source.pooling_files import pooling_names
from multigraft.lora.source.presence import raise_if_shortage
from multigraft.lora.source.text_files import text_names
from multigraft.lora.source.weights import WEIGHTS_FILE, WEIGHTS_FILES
from multigraft.model.files.damage import describe_absence, describe_damage
from multigraft.model.gguf.source import is_gguf

CONFIG_FILE = "adapter_config.json"

_SETTLE_NS = 10**9  # how long a trainer gets to write the second file
_TICK_NS = 20 * 10**6  # two writes closer than this may get the same times
_MAX_WAIT_NS = 2 * _SETTLE_NS  # for files that keep changing

Result = TypeVar("Result")


class FileStamp(NamedTuple):
    name: str  # empty for a file that stands in place of a folder
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


class Version(NamedTuple):
    config: FileStamp
    weights: FileStamp
    text: tuple[FileStamp, ...]
    pooling: tuple[FileStamp, ...] = ()

    @property
    def others(self) -> tuple[FileStamp, ...]:
        return self.text + self.pooling

    @property
    def is_gguf(self) -> bool:
        """Such a file is its own config."""
        return self.config.name != CONFIG_FILE


def has_other_weights(folder: Path | str | None, version: Version) -> bool:
    """Whether the weights' file is gone or has changed, at the cost of one `stat`."""
    try:
        status = os.stat(f"{folder}/{version.weights.name}".rstrip("/"))  # noqa: PTH116 (for speed)
    except OSError:
        return True
    return (status.st_ino, status.st_ctime_ns) != (version.weights.inode, version.weights.ctime_ns)


def unless_changed(folder: Path, version: Version, work: Callable[[], Result]) -> Result:
    def confirm() -> None:
        try:
            is_same = present_version(folder) == version
        except (AdapterError, OverloadedError):  # The next check gives the cause.
            is_same = False
        if not is_same:
            raise StaleAdapterError(f"{folder} changed after it was checked; try again")

    confirm()
    try:
        return work()
    finally:
        confirm()  # An error, too, may only come from a write in progress.


def settled_version(folder: Path, before: object = None) -> Version:
    """The folder's version, after a bounded wait for any save that seems to be under way."""
    deadline = time.monotonic_ns() + _MAX_WAIT_NS
    while True:
        version = present_version(folder)
        is_suspect = _may_be_half_saved(folder, version, before)
        wait_ns = (_SETTLE_NS if is_suspect else _TICK_NS) - _age_ns(version)
        if wait_ns <= 0 or time.monotonic_ns() > deadline:
            return version
        time.sleep(min(wait_ns, _TICK_NS) / 1e9)


def _age_ns(version: Version) -> int:
    stamps = version.config, version.weights, *version.others
    # A file server's clock may be ahead of this one.
    return abs(time.time_ns() - max(stamp.ctime_ns for stamp in stamps))


def _may_be_half_saved(folder: Path, now: Version, before: object) -> bool:
    if not (now.config.size and now.weights.size):  # A save empties a file first.
        return True
    if now.is_gguf and is_unfinished(folder / now.weights.name):
        return True
    # PEFT writes the config last. Both files may differ from `before` and still be of two saves.
    lead_ns = now.weights.ctime_ns - now.config.ctime_ns
    if not isinstance(before, Version):
        return lead_ns > _SETTLE_NS  # a fresh copy often has its config a little older
    # A tokenizer, labels and Dense modules are saved after the config, so old ones may yet change.
    if any(x in before.others and x.ctime_ns >= before.config.ctime_ns for x in now.others):
        return True
    return lead_ns > 0 or now.config == before.config or now.weights == before.weights


def present_version(folder: Path) -> Version:
    try:
        names = set(os.listdir(folder))  # noqa: PTH208 (every request pays for this)
    except OSError as error:
        raise_if_shortage(error)
        if isinstance(error, NotADirectoryError) and is_gguf(folder):
            return Version(file := stamp_of(folder, ""), file, ())
        stamp_of(folder, CONFIG_FILE)  # This call gives the best error for a missing folder.
        raise AdapterError(f"{folder} cannot be read: {error.strerror}") from error
    weights = next((name for name in WEIGHTS_FILES if name in names), None)
    gguf = None if weights else _gguf_in(folder, names)
    config = stamp_of(folder, gguf or CONFIG_FILE)
    text = tuple(stamp_of(folder, name) for name in text_names(folder, names))
    if gguf:
        return Version(config, config, text)
    pooling = tuple(_stamp_of_any(folder, name) for name in pooling_names(folder, names))
    return Version(config, stamp_of(folder, weights or WEIGHTS_FILE), text, pooling)


def _gguf_in(folder: Path, names: set[str]) -> str | None:
    """The folder's one LoRA, or else another GGUF file, whose error will say what it is."""
    if len(loras := lora_files(folder, names)) > 1:
        raise AdapterError(
            f"{folder} holds several adapters, {reprlib.repr(loras)}; name one of those files"
        )
    others = () if CONFIG_FILE in names else filter(has_gguf_name, names)
    return loras[0] if loras else min(others, default=None)


def stamp_of(folder: Path, name: str) -> FileStamp:
    path = folder / name
    try:
        status = path.stat()
    except FileNotFoundError:
        raise _absent(folder, name) from None
    except NotADirectoryError:
        raise AdapterError(f"{folder} is a file; unpack it, or pass the adapter's folder") from None
    except OSError as error:
        raise_if_shortage(error)
        raise AdapterError(f"{path} cannot be read: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would hang
        raise AdapterError(f"{path} is not a regular file; save the adapter again")
    return FileStamp(name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _stamp_of_any(folder: Path, name: str) -> FileStamp:
    """Damage to the file is an error only for an adapter that reads it."""
    try:
        return stamp_of(folder, name)
    except AdapterError:
        return FileStamp(name, 0, 0, 0, 0)


def _absent(folder: Path, name: str) -> AdapterError:
    if damage := describe_damage(folder / name):
        return AdapterError(f"{folder / name} {damage}")
    spellings = WEIGHTS_FILES if name == WEIGHTS_FILE else (name,)
    hints = filter(None, (describe_absence(folder, each) for each in spellings))
    advice = next(hints, "pass a folder that PEFT's save_pretrained or mlx-lm wrote")
    return AdapterError(f"{folder} has no {name}; {advice}")
