"""The files beside an adapter with its labels, its pooling or its image processor's settings."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from multigraft.errors import AdapterError
from multigraft.lora.peft.plan import errors_about
from multigraft.lora.source.presence import raise_if_shortage
from multigraft.lora.source.text_files import read_within
from multigraft.model.files.choose import CONFIG
from multigraft.model.files.damage import describe_renaming
from multigraft.model.pooling.sentence_files import MODULES, TOP_FILES

PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"
_NAMES = CONFIG, *TOP_FILES, *PROCESSOR_FILES
# sentence-transformers names a module's folder after its place and its class.
_IN_MODULES = (
    *(f"*_{kind}/{CONFIG}" for kind in ("Pooling", "Dense", "Normalize", "LogitScore")),
    "*_Dense/model.safetensors",
)
_PLACE = r"[0-9]{1,2}"
_FILE = re.compile("|".join(re.escape(x).replace(r"\*", _PLACE) for x in (*_NAMES, *_IN_MODULES)))
_FOLDER = re.compile(rf"{_PLACE}_(Pooling|Dense|Normalize|LogitScore)")
POOLING_PATTERNS = (*_NAMES, *_IN_MODULES)
# A plain * would also match the modules of every checkpoint in a repository's subfolders.
HUB_PATTERNS = (*_NAMES, *(f"[0-9]{pattern}" for pattern in _IN_MODULES))


def is_pooling_file(name: str) -> bool:
    return bool(_FILE.fullmatch(name))


def is_module_folder(name: str) -> bool:
    return bool(_FOLDER.fullmatch(name))


def pooling_names(folder: Path, listing: set[str]) -> Iterator[str]:
    """Those of the files that the folder has, given its listing."""
    yield from (name for name in _NAMES if name in listing)
    for module in sorted(filter(is_module_folder, listing)) if MODULES in listing else ():
        with suppress(OSError):  # The error comes from the module that misses its files.
            names = sorted(f"{module}/{path.name}" for path in (folder / module).iterdir())
            yield from filter(is_pooling_file, names)


def read_file(folder: Path, present: Collection[str], name: str) -> bytes | None:
    if name in present:
        with errors_about(name):
            try:
                return read_within(folder.resolve(), name)
            except OSError as error:
                raise_if_shortage(error)
                raise
    # Without one of these files, defaults would silently take its place.
    if name in (CONFIG, MODULES) and (advice := describe_renaming(folder, name)):
        raise AdapterError(f"it has no {name}; {advice}")
    return None
