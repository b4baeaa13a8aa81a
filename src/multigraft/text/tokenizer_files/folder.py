"""Check the files that a tokenizer needs, and hand them over as transformers reads them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.files.damage import describe_damage, describe_renaming
from multigraft.model.files.json_file import read_json
from multigraft.text.tokenizer_files import qwen1

FAST, SETTINGS = "tokenizer.json", "tokenizer_config.json"
# transformers reads these two only if the settings do not list the added tokens.
LEGACY_FILES = "added_tokens.json", "special_tokens_map.json"
PIECES, _MERGES = "tokenizer.model", "merges.txt"
VOCABULARIES = (FAST,), (qwen1.VOCABULARY,), (PIECES,), ("vocab.json", _MERGES)  # best first
OTHER_VOCABULARIES = "tekken.json", "tiktoken.model"  # Only a model may have these.
_TEMPLATE, _PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
_PROCESSOR = "processor_config.json"
# Their tokenizers may keep the template of the language model from which they began.
_OWN_TURNS = "Idefics3Processor", "SmolVLMProcessor"
_NAMED_TEMPLATES = "additional_chat_templates"


def vocabulary_files(folder: Path) -> tuple[str, ...]:
    """The files that the vocabulary comes from. The others of their kind are never read."""
    return next((names for names in VOCABULARIES if _present(folder, *names)), ())


def other_vocabulary_files(folder: Path) -> list[str]:
    """The files that a model's vocabulary comes from where it has none of the usual ones."""
    return [] if vocabulary_files(folder) else _present(folder, *OTHER_VOCABULARIES)


def read_settings(folder: Path) -> dict[str, Any]:
    if _present(folder, SETTINGS):
        return read_json(folder / SETTINGS, ModelError)
    if advice := describe_renaming(folder, SETTINGS):
        raise ModelError(advice)
    return {}


@contextmanager
def readable_folder(folder: Path) -> Iterator[Path]:
    """The folder itself if transformers reads it rightly, and otherwise a stand-in."""
    settings, vocabulary = read_settings(folder), vocabulary_files(folder)
    legacy = () if "added_tokens_decoder" in settings else LEGACY_FILES
    small = _present(folder, "config.json", *legacy)
    for name in small:
        read_json(folder / name, ModelError)
    texts, listed = _template_texts(folder, settings), _template_files(folder)
    templates = [name for name in listed if name in texts]
    for name in vocabulary:
        _check(folder, name)
    # tokenizers splits merges.txt at LF alone, so it would skip a file with CRs as one comment.
    recoded = [
        name
        for name in (*_present(folder, SETTINGS), *small, *vocabulary, *templates)
        if name == _MERGES or (name != PIECES and _encoding(folder / name) != "utf-8")
    ]
    if not recoded and texts.keys() == {*listed}:
        yield folder
        return
    texts |= {name: _read_text(folder / name) for name in recoded}
    with TemporaryDirectory() as scratch:
        Path(scratch, _NAMED_TEMPLATES).mkdir()
        for name, text in texts.items():
            Path(scratch, name).write_text(text, "utf-8")
        for path in folder.iterdir():
            if not Path(scratch, path.name).exists():
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)


def borrowable_files(folder: Path) -> dict[str, bytes]:
    """A base's files that stand in for those that an adapter lacks."""
    files, vocabulary = {}, vocabulary_files(folder) or OTHER_VOCABULARIES
    for name in ("config.json", SETTINGS, *LEGACY_FILES, *vocabulary):
        if (folder / name).is_file():
            with suppress(OSError):  # The tokenizer has loaded, so it does not need this file.
                files[name] = (folder / name).read_bytes()
    return files


def is_template_file(name: str) -> bool:
    return name in (_TEMPLATE, _PROCESSOR_TEMPLATE) or name.startswith(f"{_NAMED_TEMPLATES}/")


def read_chat_template(folder: Path, settings: dict[str, Any]) -> object:
    """The template that a tokenizer loaded from here would have: a text, texts by name, or None."""
    texts = _template_texts(folder, settings)
    named = {"default" if name == _TEMPLATE else Path(name).stem: texts[name] for name in texts}
    if named:
        return named["default"] if [*named] == ["default"] else named
    if not isinstance(template := settings.get("chat_template"), list):
        return template
    try:
        return {each["name"]: each["template"] for each in template}
    except (KeyError, TypeError):
        raise ModelError(f"each chat_template in {SETTINGS} needs a name and a template") from None


def _template_files(folder: Path) -> list[str]:
    named = (f"{_NAMED_TEMPLATES}/{p.name}" for p in folder.glob(f"{_NAMED_TEMPLATES}/*.jinja"))
    return [*_present(folder, _TEMPLATE), *named]


def _template_texts(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """By file name. macOS keeps its metadata in files named `._*`."""
    names = (name for name in _template_files(folder) if "/._" not in name)
    texts = {name: _read_text(folder / name) for name in names}
    if _TEMPLATE not in texts and (default := _default_template(folder, settings, bool(texts))):
        texts[_TEMPLATE] = default
    return texts


def _default_template(folder: Path, settings: dict[str, Any], has_named: bool) -> str | None:
    """A template that transformers would miss: a processor's, or one that named ones hide."""
    template = settings.get("chat_template")
    yields = not template or settings.get("processor_class") in _OWN_TURNS
    if yields and (own := _processor_template(folder)):
        return own
    return template if has_named and isinstance(template, str) else None


def _processor_template(folder: Path) -> str | None:
    if not _present(folder, _PROCESSOR_TEMPLATE):
        with suppress(ModelError, OSError):  # Text needs nothing else of this file.
            older = read_json(folder / _PROCESSOR, ModelError).get("chat_template")
            return older if isinstance(older, str) else None
        return None
    template = read_json(folder / _PROCESSOR_TEMPLATE, ModelError).get("chat_template")
    if not isinstance(template, str):
        raise ModelError(f"{_PROCESSOR_TEMPLATE} needs a string under the key chat_template")
    return template


def _check(folder: Path, name: str) -> None:
    if not _present(folder, name):
        raise ModelError(describe_renaming(folder, name) or f"{name} is missing")
    if damage := describe_damage(folder / name):
        raise ModelError(f"{name} {damage}")
    if name == PIECES and _head(folder / name).startswith(b"\r\n"):
        raise ModelError(f"{name} had its line endings converted; copy it again as a binary file")


def _read_text(path: Path) -> str:
    _check(path.parent, path.name)
    try:
        return path.read_text(_encoding(path))
    except UnicodeError:
        raise ModelError(f"{path.name} is not UTF-8; save it as UTF-8") from None


def _encoding(path: Path) -> str:
    return json.detect_encoding(_head(path))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def _present(folder: Path, *names: str) -> list[str]:
    """A broken link counts, so that it gets an error and no other file silently stands in."""
    return [name for name in names if os.path.lexists(folder / name)]
