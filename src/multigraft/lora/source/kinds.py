"""An adapter's kind and labels for a listing, which waits for no save and reads no weights."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.peft.head import may_classify
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source.folder import folder_pooler, read_config
from multigraft.lora.source.version import Version, present_version
from multigraft.model.pooling.pooler import Pooler
from multigraft.model.pooling.sentence_files import MODULES

_MAX_FOLDERS = 2**14  # whose kinds are remembered


class Described(NamedTuple):
    kind: str | None = None  # None for the base's
    labels: tuple[str, ...] = ()


def describe(pooler: Pooler | None) -> Described:
    if pooler is None:
        return Described()
    is_plain = pooler.generates and pooler.kind == "embed"
    return Described("generate" if is_plain else pooler.kind, pooler.labels)


class Kinds:
    def __init__(self, reader: AdapterReader) -> None:
        self._reader, self._known = reader, lru_cache(_MAX_FOLDERS)(self._read)

    def of(self, folder: Path) -> Described:
        """A folder that cannot be read has no kind. Its first request gives the reason."""
        with suppress(AdapterError, OverloadedError):
            return self._known(folder, present_version(folder))
        return Described()

    def _read(self, folder: Path, version: Version) -> Described:
        has_modules = any(stamp.name == MODULES for stamp in version.pooling)
        with suppress(AdapterError):
            if not version.is_gguf and (has_modules or may_classify(read_config(folder))):
                return describe(folder_pooler(self._reader, folder, version))
        return Described()
