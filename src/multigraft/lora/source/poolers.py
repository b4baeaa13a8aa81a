"""An adapter's pooler for a listing, which waits for no save and reads no weights."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.peft.head import may_classify
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source.folder import folder_pooler, read_config
from multigraft.lora.source.version import Version, present_version
from multigraft.model.pooling.pooler import Pooler
from multigraft.model.pooling.sentence_files import MODULES

_MAX_FOLDERS = 2**14  # whose poolers are remembered


class Poolers:
    def __init__(self, reader: AdapterReader) -> None:
        self._reader, self._known = reader, lru_cache(_MAX_FOLDERS)(self._read)

    def of(self, folder: Path) -> Pooler | None:
        """None for the base's, and for a bad folder, whose first request gives the reason."""
        with suppress(AdapterError, OverloadedError):
            return self._known(folder, present_version(folder))
        return None

    def _read(self, folder: Path, version: Version) -> Pooler | None:
        has_modules = any(stamp.name == MODULES for stamp in version.pooling)
        with suppress(AdapterError):
            if not version.is_gguf and (has_modules or may_classify(read_config(folder))):
                return folder_pooler(self._reader, folder, version)
        return None
