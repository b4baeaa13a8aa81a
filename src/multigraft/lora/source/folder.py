"""Check and read an adapter's folder, which a trainer may be rewriting at any moment.

A LoRA in GGUF form needs no folder, so here `folder` may also be that file.
"""

import os
import reprlib
import stat
import time
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from multigraft.core.adapter import Adapter, AdapterRef, StaleAdapterError, TextFiles
from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.peft.config import PeftConfig, parse_peft_config
from multigraft.lora.peft.plan import AdapterPlan, AdapterReader, WeightsSummary, errors_about
from multigraft.lora.source.gguf import (
    has_gguf_name,
    is_unfinished,
    lora_files,
    may_be_lora,
    read_gguf_config,
)
from multigraft.lora.source.pooling import Pooling, pooling_of
from multigraft.lora.source.pooling_files import pooling_names, read_file
from multigraft.lora.source.presence import raise_if_shortage
from multigraft.lora.source.text_files import (
    joint_digest,
    text_in,
    text_names,
    with_text,
)
from multigraft.lora.source.weights import WEIGHTS_FILE, WEIGHTS_FILES, open_weights
from multigraft.lora.trainers.config import as_peft_config
from multigraft.model.damage import describe_absence, describe_damage
from multigraft.model.gguf.source import is_gguf
from multigraft.model.json_file import read_json
from multigraft.model.pooling.pooler import Pooler

CONFIG_FILE = "adapter_config.json"

_MAX_CONFIG_BYTES = 2**22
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
    def is_gguf(self) -> bool:
        """Such a file is its own config."""
        return self.config.name != CONFIG_FILE


class CheckedAdapter(NamedTuple):
    ref: AdapterRef
    base: str | None  # the model that the adapter records
    revision: str | None = None  # of that model


class Inspection(NamedTuple):
    checked: CheckedAdapter
    plan: AdapterPlan
    summary: WeightsSummary
    num_bytes: int  # of the weights' file


def is_adapter(folder: Path) -> bool:
    """Whether the folder is meant as an adapter. A missing file is an error on use."""
    if any(os.path.lexists(folder / name) for name in (CONFIG_FILE, *WEIGHTS_FILES)):
        return True
    try:
        return len(lora_files(folder, os.listdir(folder))) == 1  # noqa: PTH208
    except OSError:
        return has_gguf_name(folder.name) and may_be_lora(folder)


def check_folder(
    reader: AdapterReader, folder: Path, known: CheckedAdapter | None
) -> CheckedAdapter:
    """Check the folder once no save is under way. `known` is the version that was there before."""
    before = known.ref.version if known else None
    version = _settled_version(folder, partial(_may_be_half_saved, folder, before=before))
    return _unless_changed(folder, version, partial(_check, reader, folder, version))


def has_other_weights(folder: Path | str | None, version: Version) -> bool:
    """Whether the weights' file is gone or has changed, at the cost of one `stat`."""
    try:
        status = os.stat(f"{folder}/{version.weights.name}".rstrip("/"))  # noqa: PTH116 (for speed)
    except OSError:
        return True
    return (status.st_ino, status.st_ctime_ns) != (version.weights.inode, version.weights.ctime_ns)


def inspect_folder(reader: AdapterReader, folder: Path) -> Inspection:
    """Read all of the adapter. The base's weights are read only if A and B have no effect."""

    def inspect() -> Inspection:
        checked, peft_config = _check(reader, folder, version), _peft_config(folder, version)
        with open_weights(folder / version.weights.name, version.is_gguf) as (infos, values):
            summary = reader.inspect(plan := reader.plan(peft_config, infos), values())
        pooling = _pooling(reader, folder, version, plan, checked.ref.text)
        digest = joint_digest(pooling.digest(summary.digest), checked.ref.text)
        return Inspection(checked, plan, summary._replace(digest=digest), version.weights.size)

    version = settled_version(folder)
    return _unless_changed(folder, version, inspect)


def settled_version(folder: Path) -> Version:
    return _settled_version(folder, partial(_may_be_half_saved, folder, before=None))


def folder_digest(reader: AdapterReader, ref: AdapterRef, version: Version) -> str:
    folder = Path(ref.source)

    def digest() -> str:
        peft_config = _peft_config(folder, version)
        with open_weights(folder / version.weights.name, version.is_gguf) as (infos, values):
            of_weights = reader.digest(plan := reader.plan(peft_config, infos), values())
        pooling = _pooling(reader, folder, version, plan, ref.text)
        return joint_digest(pooling.digest(of_weights), ref.text)

    return _unless_changed(folder, version, digest)


def folder_pooler(reader: AdapterReader, folder: Path, version: Version) -> Pooler | None:
    """Without the pad token of the folder's tokenizer, which is not read."""
    with open_weights(folder / version.weights.name, version.is_gguf) as (infos, _):
        plan = reader.plan(_peft_config(folder, version), infos)
    return _pooling(reader, folder, version, plan, None).pooler


def planned_ref(
    source: str, version: Hashable, plan: AdapterPlan, read: Callable[[], Adapter]
) -> AdapterRef:
    return AdapterRef(
        *(source, version, plan.num_values, read, plan.vocab_size, plan.features, plan.blends),
        last_trained_token=plan.last_trained_token,
        invocation=plan.invocation,
    )


def read_config(folder: Path) -> dict[str, Any]:
    """The config under PEFT's names, whichever trainer wrote it. GGUF gives only the base."""
    if not os.path.lexists(folder / CONFIG_FILE) and (version := present_version(folder)).is_gguf:
        return {"base_model_name_or_path": _peft_config(folder, version).base_model_name_or_path}
    _stamp(folder, CONFIG_FILE)  # This call gives the best error for a missing config.
    config = read_json(folder / CONFIG_FILE, AdapterError, _MAX_CONFIG_BYTES)
    with errors_about(folder / CONFIG_FILE):
        return as_peft_config(config)


def _check(reader: AdapterReader, folder: Path, version: Version) -> CheckedAdapter:
    peft_config = _peft_config(folder, version)
    with open_weights(folder / version.weights.name, version.is_gguf) as (infos, _):
        plan = reader.plan(peft_config, infos)
    text = text_in(folder, [stamp.name for stamp in version.text]) if version.weights.name else None
    # A read makes the plan again. That takes a millisecond, and keeps a thousand refs small.
    read = partial(_unless_changed, folder, version, partial(_read, reader, folder, version, text))
    ref = with_text(planned_ref(str(folder), version, plan, read), text)
    ref = _pooling(reader, folder, version, plan, text).ref(ref)
    return CheckedAdapter(ref, peft_config.base_model_name_or_path, peft_config.revision)


def _read(reader: AdapterReader, folder: Path, version: Version, text: TextFiles | None) -> Adapter:
    peft_config = _peft_config(folder, version)
    with open_weights(folder / version.weights.name, version.is_gguf) as (infos, values):
        adapter = reader.read(plan := reader.plan(peft_config, infos), values())
    return _pooling(reader, folder, version, plan, text).adapter(adapter)


def _pooling(
    reader: AdapterReader, folder: Path, version: Version, plan: AdapterPlan, text: TextFiles | None
) -> Pooling:
    names = {stamp.name for stamp in (*version.text, *version.pooling)}
    with errors_about(folder):
        return pooling_of(reader.model, plan, partial(read_file, folder, names), text)


def _peft_config(folder: Path, version: Version) -> PeftConfig:
    if version.is_gguf:
        return read_gguf_config(folder / version.config.name)
    config = read_config(folder)
    with errors_about(folder / CONFIG_FILE):
        return parse_peft_config(config, folder)


def _unless_changed(folder: Path, version: Version, work: Callable[[], Result]) -> Result:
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


def _settled_version(folder: Path, is_suspect: Callable[[Version], bool]) -> Version:
    """The folder's version, after a bounded wait for any save that seems to be under way."""
    deadline = time.monotonic_ns() + _MAX_WAIT_NS
    while True:
        version = present_version(folder)
        wait_ns = (_SETTLE_NS if is_suspect(version) else _TICK_NS) - _age_ns(version)
        if wait_ns <= 0 or time.monotonic_ns() > deadline:
            return version
        time.sleep(min(wait_ns, _TICK_NS) / 1e9)


def _age_ns(version: Version) -> int:
    stamps = version.config, version.weights, *version.text, *version.pooling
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
    # Trainer writes the tokenizer after the config, so an old tokenizer file may yet be replaced.
    if any(each in before.text and each.ctime_ns >= before.config.ctime_ns for each in now.text):
        return True
    return lead_ns > 0 or now.config == before.config or now.weights == before.weights


def present_version(folder: Path) -> Version:
    try:
        names = set(os.listdir(folder))  # noqa: PTH208 (every request pays for this)
    except OSError as error:
        raise_if_shortage(error)
        if isinstance(error, NotADirectoryError) and is_gguf(folder):
            return Version(file := _stamp(folder, ""), file, ())
        _stamp(folder, CONFIG_FILE)  # This call gives the best error for a missing folder.
        raise AdapterError(f"{folder} cannot be read: {error.strerror}") from error
    weights = next((name for name in WEIGHTS_FILES if name in names), None)
    gguf = None if weights else _gguf_in(folder, names)
    config = _stamp(folder, gguf or CONFIG_FILE)
    text = tuple(_stamp(folder, name) for name in text_names(folder, names))
    if gguf:
        return Version(config, config, text)
    pooling = tuple(_stamp_of_any(folder, name) for name in pooling_names(folder, names))
    return Version(config, _stamp(folder, weights or WEIGHTS_FILE), text, pooling)


def _gguf_in(folder: Path, names: set[str]) -> str | None:
    """The folder's one LoRA, or else another GGUF file, whose error will say what it is."""
    if len(loras := lora_files(folder, names)) > 1:
        raise AdapterError(
            f"{folder} holds several adapters, {reprlib.repr(loras)}; name one of those files"
        )
    others = () if CONFIG_FILE in names else filter(has_gguf_name, names)
    return loras[0] if loras else min(others, default=None)


def _stamp(folder: Path, name: str) -> FileStamp:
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
        return _stamp(folder, name)
    except AdapterError:
        return FileStamp(name, 0, 0, 0, 0)


def _absent(folder: Path, name: str) -> AdapterError:
    if damage := describe_damage(folder / name):
        return AdapterError(f"{folder / name} {damage}")
    spellings = WEIGHTS_FILES if name == WEIGHTS_FILE else (name,)
    hints = filter(None, (describe_absence(folder, each) for each in spellings))
    advice = next(hints, "pass a folder that PEFT's save_pretrained or mlx-lm wrote")
    return AdapterError(f"{folder} has no {name}; {advice}")
