"""Read an adapter's tokenizer files. What its folder lacks comes from the base's."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from multigraft.errors import ModelError, OverloadedError
from multigraft.model.files.json_file import read_json
from multigraft.model.load import token_ids
from multigraft.text.tokenizer import Tokenizer
from multigraft.text.tokenizer_files.folder import (
    FAST,
    LEGACY_FILES,
    OTHER_VOCABULARIES,
    PIECES,
    SETTINGS,
    VOCABULARIES,
    is_template_file,
    read_chat_template,
    read_settings,
)
from multigraft.text.tokenizer_files.load import load_tokenizer

VOCABULARY_FILES = frozenset(name for names in VOCABULARIES for name in names)
_ADVICE = "Save the tokenizer there again, or remove its files to use the base's."
_GENERATION = "generation_config.json"
# transformers would open the paths that these settings hold, wherever they lead.
_PATH_SETTINGS = "init_inputs", "merges", "vocab"
# Any other class would keep only the vocabulary of a tokenizer.json, and not its rules.
_AS_SAVED = {"tokenizer_class": "TokenizersBackend", "auto_map": {}}


class AdapterText(NamedTuple):
    """An adapter's files, parted into what is small and what many adapters have in common."""

    chat_template: object  # None for the base's
    end_tokens: frozenset[int]  # that its generation_config.json names
    tokenizer_files: Mapping[str, bytes]  # without any template; empty for the base's

    def tokenizer_digest(self) -> str:
        parts = {name: hashlib.sha256(v).hexdigest() for name, v in self.tokenizer_files.items()}
        return json.dumps(parts, sort_keys=True)


def split_files(files: Mapping[str, bytes], base: Tokenizer) -> AdapterText:
    small = {
        name: data
        for name, data in files.items()
        if is_template_file(name) or name in (SETTINGS, _GENERATION)
    }
    with _scratch_folder(small) as folder:
        settings = read_settings(folder)
        if any("/" in name for name in files) and "chat_template.json" not in files:
            # Templates with names of their own leave the default as it was.
            settings["chat_template"] = settings.get("chat_template") or _default_template(base)
        try:
            template = read_chat_template(folder, settings)
        except ModelError as error:
            raise ModelError(f"it has no usable chat template: {error}. {_ADVICE}") from error
        path = folder / _GENERATION
        generation = read_json(path, ModelError) if _GENERATION in files else {}
        end_tokens = token_ids(generation.get("eos_token_id"), path)
    rest = {name: data for name, data in files.items() if name not in small}
    if SETTINGS in files:
        if settings.get("fast_tokenizer_files"):
            raise ModelError(f"{SETTINGS} has fast_tokenizer_files; save just one, as {FAST}")
        rest[SETTINGS] = _safe_settings(settings)
    return AdapterText(template, end_tokens, rest)


def load_adapter_tokenizer(files: Mapping[str, bytes], base: Tokenizer) -> Tokenizer:
    """`files` are the `tokenizer_files` of `split_files`."""
    if base.is_gguf:
        with _scratch_folder(_completed_from_gguf(files, base)) as folder:
            return Tokenizer(folder, base, _ADVICE)
    borrowed, completed = {"config.json"}, dict(files)
    if VOCABULARY_FILES.isdisjoint(files):
        borrowed |= {*VOCABULARY_FILES, *OTHER_VOCABULARIES, "added_tokens.json"}
    if SETTINGS not in files:
        settings = json.loads(base.files.get(SETTINGS, b"{}"))
        borrowed.add("special_tokens_map.json")
        if not files.keys().isdisjoint((FAST, *LEGACY_FILES)):
            settings.pop("added_tokens_decoder", None)  # It would hide the adapter's tokens.
        if FAST in files:
            settings |= _AS_SAVED
            borrowed.remove("config.json")
        completed[SETTINGS] = _safe_settings(settings)
    of_base = {name: data for name, data in base.files.items() if name in borrowed}
    with _scratch_folder(of_base | completed) as folder:
        return Tokenizer(folder, base, _ADVICE)


def _completed_from_gguf(files: Mapping[str, bytes], base: Tokenizer) -> dict[str, bytes]:
    """A GGUF base has no files to lend, nor a config.json by which transformers picks a class."""
    completed = dict(files)
    settings = json.loads(files[SETTINGS]) if SETTINGS in files else dict(base.special_tokens)
    if VOCABULARY_FILES.isdisjoint(files):
        completed[FAST] = base.backend.to_str().encode()
    elif FAST not in files and "tokenizer_class" not in settings:
        # An older vocabulary file has no rules of its own, so it takes the base's.
        reader = "LlamaTokenizer" if PIECES in files else "GPT2Tokenizer"
        named = {SETTINGS: _safe_settings(settings | {"tokenizer_class": reader})}
        with _scratch_folder(completed | named) as folder:
            backend = load_tokenizer(folder, _ADVICE).backend_tokenizer
        for rule in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
            setattr(backend, rule, getattr(base.backend, rule))
        completed[FAST] = backend.to_str().encode()
    completed[SETTINGS] = _safe_settings(settings | _AS_SAVED if FAST in completed else settings)
    return completed


@contextmanager
def _scratch_folder(files: Mapping[str, bytes]) -> Iterator[Path]:
    """transformers reads only folders, and the adapter's own may change at any moment."""
    try:
        with TemporaryDirectory() as scratch:
            for name, data in files.items():
                Path(scratch, name).parent.mkdir(exist_ok=True)
                Path(scratch, name).write_bytes(data)
            yield Path(scratch)
    except ModelError as error:
        message = str(error).replace(scratch + os.sep, "").replace(scratch, "it")
        raise ModelError(message) from error
    except OSError as error:
        raise OverloadedError(
            "the adapter's tokenizer files cannot be copied to the temporary folder "
            f"({error.strerror}); make room there, or set TMPDIR to another"
        ) from error


def _safe_settings(settings: Mapping[str, Any]) -> bytes:
    left_out = "chat_template", *_PATH_SETTINGS
    safe = {k: v for k, v in settings.items() if k not in left_out and "_file" not in k}
    return json.dumps(safe).encode()


def _default_template(base: Tokenizer) -> object:
    template = base.chat_template
    return template.get("default") if isinstance(template, dict) else template
