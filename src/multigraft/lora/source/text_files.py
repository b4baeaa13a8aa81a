"""The tokenizer, chat template and end tokens that a trainer saves beside an adapter."""

import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from multigraft.core.adapter import Adapter, AdapterRef, StaleAdapterError, TextFiles
from multigraft.errors import AdapterError, InvalidRequestError
from multigraft.lora.peft.plan import errors_about
from multigraft.model.files.damage import describe_renaming
from multigraft.model.files.hub import TOKENIZER_FILES

_NAMES = frozenset({*TOKENIZER_FILES, "generation_config.json"})
_MORE_TEMPLATES = "additional_chat_templates"
_MAX_FILE_BYTES = 2**27
TEXT_PATTERNS = (*sorted(_NAMES), f"{_MORE_TEMPLATES}/*.jinja")
# Each of these files makes the files listed with it needless.
_SUPERSEDED = {
    "tokenizer.json": {"tokenizer.model", "vocab.json", "merges.txt", "qwen.tiktoken"},
    "chat_template.jinja": {"chat_template.json"},
}
# If one of these files were renamed, the base's file would silently take its place.
_ESSENTIAL = "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"


def text_names(folder: Path, listing: set[str]) -> list[str]:
    """The tokenizer, template and generation files among the names in the folder."""
    more = folder.glob(TEXT_PATTERNS[-1]) if _MORE_TEMPLATES in listing else ()
    names = sorted([*(_NAMES & listing), *(f"{_MORE_TEMPLATES}/{path.name}" for path in more)])
    spare = _spare(names)
    return [n for n in names if n not in spare or os.path.isfile(f"{folder}/{n}")]  # noqa: PTH113


def text_in(folder: Path, names: list[str]) -> TextFiles | None:
    """The result reads the files on demand, so a thousand adapters hold no thousand copies."""
    _refuse_renamed(folder)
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


def _refuse_renamed(folder: Path) -> None:
    with errors_about(folder):
        listing = set(os.listdir(folder))  # noqa: PTH208
    if any(name.lower().startswith(("chat_", "tokenizer")) for name in listing - _NAMES):
        for name in _ESSENTIAL:
            if name not in listing and (advice := describe_renaming(folder, name)):
                raise AdapterError(f"{folder} has no {name}; {advice}")


def _spare(names: Sequence[str]) -> set[str]:
    """The files whose damage does not matter. macOS keeps its metadata in files named `._*`."""
    superseded = (other for name in names for other in _SUPERSEDED.get(name, ()))
    return {*superseded, *(name for name in names if "/._" in name)}


def _read(folder: Path, names: Sequence[str]) -> dict[str, bytes]:
    files, spare, folder = {}, _spare(names), folder.resolve()
    for name in names:
        try:
            with errors_about(folder / name):
                files[name] = read_within(folder, name)
        except AdapterError:
            if name not in spare:
                raise
    return files


def read_within(folder: Path, name: str) -> bytes:
    """A client can see what these files hold, so a link must not lead to the server's own."""
    path = Path(os.path.realpath(folder / name))
    if not path.is_relative_to(folder) and not any(map(path.is_relative_to, _caches(folder))):
        raise AdapterError(
            "it links to a file outside the adapter's folder and the hub's cache; "
            "put a copy of that file in its place"
        )
    # The flags hold if a link or a pipe takes the file's place after that check.
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
            raise AdapterError(f"expected a regular file of at most {_MAX_FILE_BYTES:,} bytes")
        return file.read()


def _caches(folder: Path) -> Iterator[Path]:
    """The hub's usual cache, and the files of any other that the folder is a snapshot in."""
    for parent in folder.parents:
        if parent.match("models--*/snapshots"):
            yield from (parent.parent, parent.parent.with_name("blobs"))
    from huggingface_hub import constants

    # Only the repositories count, since the cache is often HF_HOME, which holds the hub's token.
    cache = Path(constants.HF_HUB_CACHE).resolve()
    yield from (cache / "blobs", *cache.glob("models--*"))


def _digest(files: Mapping[str, bytes]) -> str:
    parts = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
