"""What decides an answer besides its request, found from the files and with no engine."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import AdapterError, InvalidRequestError, ModelError, OverloadedError
from multigraft.jobs.migration import first_release_readers
from multigraft.jobs.records import Setup
from multigraft.lora.history.history import unique_digest
from multigraft.lora.history.pins import split_pin
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.remote.url import is_url
from multigraft.lora.source.adapter_dir import open_adapter_dir
from multigraft.lora.source.finder import Finder
from multigraft.lora.source.folder import check_folder, inspect_folder
from multigraft.lora.source.text_files import text_names
from multigraft.lora.source.version import Version, present_version
from multigraft.model.configured import (
    config_file,
    generation_file,
    open_configured,
    outline_configured,
)
from multigraft.model.files.hub import Hub
from multigraft.model.gguf.source import find_gguf
from multigraft.model.pooling.pooler import Pooler
from multigraft.server.settings import ServerSettings
from multigraft.text.tokenizer_files.folder import other_vocabulary_files
from multigraft.text.tokenizer_files.gguf.load import gguf_tokenizer_digest
from multigraft.text.tokenizer_files.source import configured_tokenizer
from multigraft.text.tool_calls.formats import CALL_FORMATS
from multigraft.utils.deferred import run

BY_TEMPLATE = "auto"  # the name of the tool parser where no flag gives one
IMAGE_PROCESSOR = "image_processor"  # in the setup of every line that has images

_OPTIONS = ("dtype", "seed", "generation_config", "logprobs_mode", "reasoning_config")
_IMAGE_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs")
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_GENERATION = "generation_config.json"


class Identity:
    """Digests of a job's model and adapters. They cover content only, so a copy is equal."""

    def __init__(self, config: EngineConfig, settings: ServerSettings) -> None:
        self._config, self._settings = config, settings
        self._hub = Hub(config.download_dir, config.hf_token)
        location, self._finder = settings.adapter_dir, Finder(config, self._hub)
        self._dir = open_adapter_dir(location, config) if location else None
        model = open_configured(config, self._hub)
        self._reader, self._layers = AdapterReader(model, None, None), model.spec.layers
        self._weight_files, self._recipe = model.weight_files, model.recipe
        self._tower_files, self.generation_defaults = model.tower_files, model.generation_defaults
        # Only the lines that pool depend on it.
        self.pooler = _short(model.pooler.digest(model.head).encode())
        self._alike = cache(self._has_same_layers)
        # The engine cuts a context that was not asked for to what its cache holds.
        self.longest_context = config.max_model_len or model.spec.max_positions
        names = (
            name
            for name, call_format in CALL_FORMATS.items()
            if call_format == settings.formats.calls
        )
        self.tool_call_parser = next(names, BY_TEMPLATE)
        self._locate, self._digest = cache(self._finder.folder), cache(self._read_digest)
        self.migrated, self._image_part = cache(self._migrated), cache(self._read_image_part)

    @cached_property
    def setup(self) -> Setup:
        """Digests of the base's files, and the options that are not at their defaults."""
        config, template = self._config, self._settings.chat_template
        reasoning = self._settings.formats.reasoning
        file = config_file(config, self._hub)
        parts = {
            "model": self._model_digest(self._weight_files),
            **_tokenizer_digests(configured_tokenizer(config, self._hub)),
            "chat_template": template and _short(ascii(template).encode()),
            "reasoning_parser": reasoning and reasoning.opening,
            "hf_config_path": file and _files_digest(file.parent, [file.name]),
            "hf_overrides": _canonical(config.config_overrides),
            "override_generation_config": _canonical(config.generation_overrides),
            "quantization": config.integer_format,
            "quantization_config": self._recipe,
            **self._settings.chat.changing_answers(),
        }
        for name in _OPTIONS:
            if (value := getattr(config, name)) != getattr(EngineConfig, name):
                parts[name] = value
        if file := generation_file(config, self._hub):
            parts["generation_config"] = _files_digest(file.parent, [file.name])
        return {name: value for name, value in parts.items() if value is not None}

    def with_images(self, adapters: Iterable[str]) -> Setup:
        """What else decides the answer of a line with images. No other line depends on it."""
        own = {name: part for name in adapters if (part := self._image_part(name))}
        named = {f"tower or image processor of {name}": part for name, part in own.items()}
        return {**self._image_setup, **named}

    @cached_property
    def _image_setup(self) -> Setup:
        config = self._config
        names = [*_PROCESSOR_FILES, *self._tower_files]
        folder = self._hub.folder(config.model, config.revision, names)
        given = {name: getattr(config, name) for name in _IMAGE_OPTIONS}
        options = {name: _canonical(json.loads(text or "{}")) for name, text in given.items()}
        parts = {IMAGE_PROCESSOR: _files_digest(folder, names), **options}
        return {name: value for name, value in parts.items() if value is not None}

    @cached_property
    def model_without_tower(self) -> str | None:
        """The model's digest before an image fetched the files that hold only its tower."""
        names = [name for name in self._weight_files if name not in self._tower_files]
        return self._model_digest(names) if self._tower_files else None

    def adapter(self, name: str, reader: AdapterReader | None = None) -> str | None:
        """Return the digest of the named adapter on disk now, or None if it is not usable."""
        if name in (self._settings.names or [self._config.model]):
            return None
        reader = reader or self._reader
        try:
            if folder := self._folder(name):
                return self._digest(reader, folder, present_version(folder))
            return self._pinned(*split_pin(name), reader)
        except (AdapterError, ModelError, OverloadedError):
            return None

    def adapter_names(self) -> list[str]:
        """Those of the flags in their order, and then the folder's, with numbers in theirs."""
        names = [*self._settings.adapters]
        if self._dir:
            run(self._dir.prepare_names())
            if not (found := self._dir.names()) and not names:
                raise InvalidRequestError(
                    f"{self._settings.adapter_dir} has no adapters; name the folder that holds them"
                )
            names += sorted(found, key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(20), name))
        return [*dict.fromkeys(names)]

    def classifier(self, adapter: str | None) -> Pooler | None:
        """Its pooler, if it classifies texts. An unusable adapter is left to fail its requests."""
        pooler = None
        with suppress(AdapterError, ModelError, OverloadedError):
            if adapter and (folder := self._folder(adapter)):
                pooler = check_folder(self._reader, folder, None).ref.pooler
        pooler = pooler or self._reader.model.pooler
        return pooler if pooler.purpose == "classify" else None

    def computes_as_at(self, context: int) -> bool:
        """LongRoPE has two sets of frequencies, and the context length picks one for all tokens."""
        return context == self.longest_context or self._alike(context)

    def _folder(self, name: str) -> Path | None:
        if source := self._settings.adapters.get(name):
            return self._finder.folder(source) if is_url(source) else self._locate(source)
        if not self._dir:
            return None
        self._dir.fetch(name)
        return self._dir.find(name)

    def _read_digest(self, reader: AdapterReader, folder: Path, _: Version) -> str:
        """The first release, whose readers are the others, read no pooling files."""
        found = inspect_folder(reader, folder)
        return found.summary.digest if reader is self._reader else found.text_digest

    def _read_image_part(self, name: str) -> str | None:
        """An adapter's digest leaves out its tower's scales and its image processor's settings."""
        if name in (self._settings.names or [self._config.model]):
            return None
        with suppress(AdapterError, ModelError, OverloadedError):
            if folder := self._folder(name):
                ref = check_folder(self._reader, folder, None).ref
                if ref.tower_structure or ref.image_settings:
                    parts = [ref.tower_structure, ref.image_settings]
                    return _short(json.dumps(parts, sort_keys=True).encode())
        return None

    def _pinned(self, name: str, prefix: str, reader: AdapterReader) -> str | None:
        if not prefix or not self._folder(name):
            return None
        stored = self._dir.storage.versions(name) if self._dir else []
        digests = {self.adapter(name, reader) or "", *(version.digest for version in stored)}
        return unique_digest(name, prefix, digests)

    def _model_digest(self, weight_files: Sequence[str]) -> str:
        config, names = self._config, list(weight_files)
        if path := find_gguf(config.model, self._hub, config.revision):
            return _files_digest(path.parent, names)
        folder = self._hub.folder(config.model, config.revision, ["config.json"])
        return _files_digest(folder, ["config.json", _GENERATION, *names])

    def _migrated(self, name: str, stored: str | None) -> str | None:
        """The present digest, if the stored one is of the same files."""
        if not stored or stored == (present := self.adapter(name)):
            return stored
        readers = first_release_readers(self._reader.model)
        return present if any(self.adapter(name, each) == stored for each in readers) else stored

    def _has_same_layers(self, context: int) -> bool:
        model = outline_configured(replace(self._config, max_model_len=context), self._hub)
        return model.spec.layers == self._layers


def _canonical(overrides: dict[str, object]) -> str | None:
    return json.dumps(overrides, sort_keys=True) if overrides else None


def _tokenizer_digests(path: Path) -> dict[str, str | None]:
    if not path.is_dir():
        return {"tokenizer": gguf_tokenizer_digest(path)}
    names = text_names(path, {each.name for each in path.iterdir()} - {_GENERATION})
    others = other_vocabulary_files(path)
    return {
        "tokenizer": _files_digest(path, names),
        "vocabulary": _files_digest(path, others) if others else None,
    }


def _files_digest(folder: Path, names: list[str]) -> str:
    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor() as pool:
        paths = [folder / name for name in names if (folder / name).exists()]
        return _short(b"".join(pool.map(digest, paths)))


def _short(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
