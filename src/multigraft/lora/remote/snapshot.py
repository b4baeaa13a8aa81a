"""The objects that make up one version of an adapter, and a consistent copy of them."""

import reprlib
import time
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from multigraft.errors import AdapterError
from multigraft.lora.remote import store
from multigraft.lora.remote.pointer import POINTER_FILE, target_of
from multigraft.lora.remote.store import Objects
from multigraft.lora.source.gguf import has_gguf_name
from multigraft.lora.source.pooling_files import is_pooling_file
from multigraft.lora.source.text_files import TEXT_PATTERNS
from multigraft.lora.source.version import CONFIG_FILE
from multigraft.lora.source.weights import WEIGHTS_FILES

SETTLE_SECONDS = 3.0  # how long an uploader gets for a small file
WEIGHTS_SECONDS = 30.0  # and for the weights, while an earlier version serves
_TOGETHER_SECONDS = 2.0  # Files whose times are this close count as one upload.


class Snapshot(NamedTuple):
    url: str  # of the folder that holds the files
    files: Objects  # only those that serving needs; none if there is no adapter

    def download(self, folder: Path) -> bool:
        """Whether every file was as listed."""
        for name in config_last(self.files):
            (file := folder / name).parent.mkdir(exist_ok=True)
            size = self.files[name].size
            if not store.download(f"{self.url}/{name}", file, size) or file.stat().st_size != size:
                return False
        return True

    def seconds_to_settle(self, before: "Snapshot | None", is_patient: bool) -> float:
        """How much longer to wait for files that seem to be left from an earlier upload."""
        if not self.files or self == before:
            return 0
        newest = max(stamp.modified for stamp in self.files.values())
        if before and before.url == self.url:
            new = {name for name, stamp in self.files.items() if stamp != before.files.get(name)}
        else:
            new = {n for n, s in self.files.items() if newest - s.modified <= _TOGETHER_SECONDS}
        has_gguf = any(map(has_gguf_name, new))
        lacks_weights = not has_gguf and new.isdisjoint(WEIGHTS_FILES)
        if len(new) == len(self.files) and not lacks_weights and (has_gguf or CONFIG_FILE in new):
            return 0
        seconds = WEIGHTS_SECONDS if lacks_weights and is_patient else SETTLE_SECONDS
        return max(seconds - abs(time.time() - newest), 0)  # The store's clock may be ahead.


def config_last(names: Iterable[str]) -> list[str]:
    """PEFT writes the config last, so files in that order do not look half saved."""
    return sorted(names, key=lambda name: name == CONFIG_FILE)


def take_snapshot(url: str) -> Snapshot:
    objects = store.list_objects(url)
    if _is_pointer_newest(objects) and (pointer := store.read(f"{url}/{POINTER_FILE}")) is not None:
        objects = store.list_objects(url := target_of(url, pointer))
    folder, _, name = url.rpartition("/")
    if "" in objects and has_gguf_name(name):
        return Snapshot(folder, {name: objects[""]})
    return Snapshot(url, {name: objects[name] for name in _needed(url, objects)})


def _is_pointer_newest(objects: Objects) -> bool:
    """Weights that are uploaded after a push take the name back."""
    times = (
        objects[name].modified for name in objects if name in WEIGHTS_FILES or has_gguf_name(name)
    )
    return POINTER_FILE in objects and objects[POINTER_FILE].modified >= max(times, default=0)


def _needed(url: str, objects: Objects) -> list[str]:
    weights = [name for name in WEIGHTS_FILES if name in objects][:1]
    if not weights:
        weights = sorted(name for name in objects if "/" not in name and has_gguf_name(name))
    if weights[1:]:  # They may be whole models, so none is fetched to find out.
        raise AdapterError(
            f"{url} has several GGUF files, {reprlib.repr(weights)}; "
            "add a slash and the name of one"
        )
    names = [*weights, *([CONFIG_FILE] if CONFIG_FILE in objects else [])]
    return [*names, *filter(_is_text, objects), *filter(is_pooling_file, objects)] if names else []


def _is_text(name: str) -> bool:
    folder, _, pattern = TEXT_PATTERNS[-1].partition("/")
    parent, _, last = name.rpartition("/")
    if parent == folder:
        return bool(last) and PurePosixPath(last).match(pattern)
    return name in TEXT_PATTERNS
