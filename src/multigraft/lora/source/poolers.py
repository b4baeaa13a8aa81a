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
# A classifier that is refused must not be listed as one that writes text.
_BY_TASK = {
    "SEQ_CLS": Pooler(kind="classify", generates=False),
    "TOKEN_CLS": Pooler(kind="token_classify", generates=False),
    "FEATURE_EXTRACTION": Pooler(generates=False),
}


class Poolers:
    def __init__(self, reader: AdapterReader) -> None:
        self._reader, self._known = reader, lru_cache(_MAX_FOLDERS)(self._read)

    def of(self, folder: Path) -> Pooler | None:
        """None for the base's. A bad folder has at most a kind; a request gives the reason."""
        with suppress(AdapterError, OverloadedError):
            return self._known(folder, present_version(folder))
        return None

    def _read(self, folder: Path, version: Version) -> Pooler | None:
        has_modules = any(stamp.name == MODULES for stamp in version.pooling)
        task = None
        with suppress(AdapterError):
            if not version.is_gguf:
                task = (config := read_config(folder)).get("task_type")
                if has_modules or may_classify(config):
                    return folder_pooler(self._reader, folder, version)
        return _BY_TASK.get(str(task))
