"""Check and read an adapter's folder, which a trainer may be rewriting at any moment."""

import stat
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from multigraft.adapter import Adapter, AdapterRef, StaleAdapterError
from multigraft.errors import AdapterError
from multigraft.lora.header import read_header
from multigraft.lora.options import Options, parse_options
from multigraft.lora.peft import Reader, blaming
from multigraft.model.json_file import read_json

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_MAX_CONFIG_BYTES = 2**22
_STILL_NS = 10**9  # how long a trainer gets to write the second file
_TICK_NS = 20 * 10**6  # two writes closer than this may get the same times
_MAX_WAIT_NS = 2 * _STILL_NS  # for files that are never still
_MAX_ATTEMPTS = 3

Result = TypeVar("Result")


class Stamp(NamedTuple):
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


class Version(NamedTuple):
    config: Stamp
    weights: Stamp


class Checked(NamedTuple):
    ref: AdapterRef
    base: str | None  # the model that the adapter records


def check_folder(reader: Reader, folder: Path, known: Checked | None) -> Checked:
    """The folder's present version, which is `known` if nothing has changed."""
    before = known.ref.version if known else None
    if known and present_version(folder) == before:
        return known
    for _ in range(_MAX_ATTEMPTS):
        version = _settled_version(folder, partial(_may_be_half_saved, before=before))
        try:
            return _unless_changed(folder, version, partial(_check, reader, folder, version))
        except StaleAdapterError:
            continue
    raise AdapterError(f"{folder} keeps changing; save to a new folder, or try again after saving")


def is_still(version: Version) -> bool:
    return _age_ns(version) >= _STILL_NS


def wait_until_still(folder: Path) -> None:
    _settled_version(folder, lambda _: True)


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG_FILE, AdapterError, _MAX_CONFIG_BYTES)


def _check(reader: Reader, folder: Path, version: Version) -> Checked:
    options = _options(folder)
    with blaming(folder / WEIGHTS_FILE), (folder / WEIGHTS_FILE).open("rb") as file:
        plan = reader.plan(options, read_header(file))
    # Reading plans again, which takes a millisecond and keeps a thousand refs small.
    read = partial(_unless_changed, folder, version, partial(_read, reader, folder))
    ref = AdapterRef(str(folder), version, plan.num_values, read)
    return Checked(ref, options.base_model_name_or_path)


def _read(reader: Reader, folder: Path) -> Adapter:
    options = _options(folder)
    with blaming(folder / WEIGHTS_FILE), (folder / WEIGHTS_FILE).open("rb") as file:
        return reader.read(reader.plan(options, read_header(file)), file)


def _options(folder: Path) -> Options:
    config = read_config(folder)
    with blaming(folder / CONFIG_FILE):
        return parse_options(config)


def _unless_changed(folder: Path, version: Version, work: Callable[[], Result]) -> Result:
    def confirm() -> None:
        try:
            is_same = present_version(folder) == version
        except AdapterError:
            is_same = False
        if not is_same:
            raise StaleAdapterError(f"{folder} changed after it was checked; try again")

    confirm()
    try:
        return work()
    finally:
        confirm()  # after an error too, which may only be a write in progress


def _settled_version(folder: Path, is_suspect: Callable[[Version], bool]) -> Version:
    """Wait while it looks as if a save is under way."""
    deadline = time.monotonic_ns() + _MAX_WAIT_NS
    while True:
        version = present_version(folder)
        wait_ns = (_STILL_NS if is_suspect(version) else _TICK_NS) - _age_ns(version)
        if wait_ns <= 0 or time.monotonic_ns() > deadline:
            return version
        time.sleep(min(wait_ns, _TICK_NS) / 1e9)


def _age_ns(version: Version) -> int:
    # A file server's clock may be ahead of this one.
    return abs(time.time_ns() - max(stamp.ctime_ns for stamp in version))


def _may_be_half_saved(now: Version, before: object) -> bool:
    # PEFT writes the config last. Both files may differ from `before` and still be of two saves.
    lead_ns = now.weights.ctime_ns - now.config.ctime_ns
    if not isinstance(before, Version):
        return lead_ns > _STILL_NS  # a fresh copy often has its config a little older
    return lead_ns > 0 or now.config == before.config or now.weights == before.weights


def present_version(folder: Path) -> Version:
    return Version(_stamp(folder / CONFIG_FILE), _stamp(folder / WEIGHTS_FILE))


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except FileNotFoundError:
        if path.name == WEIGHTS_FILE and path.with_suffix(".bin").exists():
            raise AdapterError(
                f"{path.with_suffix('.bin')} is a pickle, which is not read; "
                f"load it with PEFT and save it again, which writes {WEIGHTS_FILE}"
            ) from None
        raise AdapterError(
            f"{path.parent} has no {path.name}; pass a folder that PEFT's save_pretrained wrote"
        ) from None
    except OSError as error:
        raise AdapterError(f"{path} cannot be read: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would hang
        raise AdapterError(f"{path} is not a regular file; save the adapter again")
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
