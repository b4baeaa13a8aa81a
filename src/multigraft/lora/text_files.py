"""The tokenizer, chat template and end tokens that a trainer saves beside an adapter."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from multigraft.adapter import Adapter, AdapterRef, StaleAdapterError, TextFiles
from multigraft.errors import AdapterError, InvalidRequestError
from multigraft.lora.peft import blaming
from multigraft.model.hub import TOKENIZER_FILES

_NAMES = frozenset({*TOKENIZER_FILES, "generation_config.json"})
_MORE_TEMPLATES = "additional_chat_templates"
_MAX_FILE_BYTES = 2**27
TEXT_PATTERNS = (*sorted(_NAMES), f"{_MORE_TEMPLATES}/*.jinja")


def text_names(folder: Path, listing: set[str]) -> list[str]:
    """The files that count, given the names in the folder."""
    more = folder.glob(TEXT_PATTERNS[-1]) if _MORE_TEMPLATES in listing else ()
    return sorted([*(_NAMES & listing), *(f"{_MORE_TEMPLATES}/{path.name}" for path in more)])


def text_in(folder: Path, names: list[str]) -> TextFiles | None:
    """It holds no contents, so that a thousand adapters do not hold a thousand copies."""
    if not names:
        return None
    digest = _digest(_read(folder, names))

    def read() -> dict[str, bytes]:
        try:
            if _digest(files := _read(folder, names)) == digest:
                return files
        except AdapterError:
            pass
        raise StaleAdapterError(f"{folder} changed after it was checked; try again")

    return TextFiles(digest, read)


def text_of(tokenizer: Any) -> TextFiles:
    """A copy of a transformers tokenizer, as it would be saved."""
    if not hasattr(tokenizer, "save_pretrained"):
        raise InvalidRequestError(
            f"tokenizer is of type {type(tokenizer).__name__}; expected one of transformers'"
        )
    with TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        folder = Path(scratch)
        files = _read(folder, text_names(folder, {path.name for path in folder.iterdir()}))
    return TextFiles(_digest(files), lambda: files)


def with_text(ref: AdapterRef, text: TextFiles | None) -> AdapterRef:
    if text is None:
        return ref

    def read() -> Adapter:
        adapter = ref.read()
        return replace(adapter, digest=joint_digest(adapter.digest, text))

    return replace(ref, read=read, text=text)


def joint_digest(of_weights: str, text: TextFiles | None) -> str:
    return hashlib.sha256((of_weights + text.digest).encode()).hexdigest() if text else of_weights


def _read(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    files = {}
    for name in names:
        with blaming(path := folder / name):
            if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
                raise AdapterError(f"expected a regular file of at most {_MAX_FILE_BYTES:,} bytes")
            files[name] = path.read_bytes()
    return files


def _digest(files: Mapping[str, bytes]) -> str:
    parts = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
