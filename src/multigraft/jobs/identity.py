"""What decides an answer besides its request, found from the files and with no engine."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path

from multigraft.config import EngineConfig
from multigraft.errors import AdapterError
from multigraft.jobs.records import Setup
from multigraft.lora.folder import Version, inspect_folder, present_version
from multigraft.lora.locate import find_folder
from multigraft.lora.peft import Reader
from multigraft.lora.text_files import text_names
from multigraft.model.checkpoint import PICKLED, SAFETENSORS
from multigraft.model.hub import Hub
from multigraft.model.load import open_model
from multigraft.server.settings import Settings

_OPTIONS = ("dtype", "quantization", "seed", "generation_config", "logprobs_mode")
_GENERATION = "generation_config.json"


class Identity:
    """No path or time goes into it, so a copy of a model or an adapter is the same one."""

    def __init__(self, config: EngineConfig, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self._hub = Hub(config.download_dir, config.hf_token)
        model = open_model(config.model, self._hub, config.revision, config.max_model_len)
        self._reader = Reader(model, None, None)
        self._locate, self._digest = cache(self._find_folder), cache(self._read_digest)

    @cached_property
    def setup(self) -> Setup:
        """Digests of the base's files, and the options that are not at their defaults."""
        config, template = self._config, self._settings.chat_template
        # The tool parser is left out: adding it is how to mend the lines that needed it.
        reasoning = self._settings.formats.reasoning
        folder = self._hub.folder(config.model, config.revision, ["config.json"])
        weights = (SAFETENSORS if SAFETENSORS.is_in(folder) else PICKLED).files(folder)
        revision = config.tokenizer_revision or (None if config.tokenizer else config.revision)
        text = self._hub.tokenizer_folder(config.tokenizer or config.model, revision)
        names = text_names(text, {path.name for path in text.iterdir()} - {_GENERATION})
        parts = {
            "model": _files_digest(folder, ["config.json", _GENERATION, *weights]),
            "tokenizer": _files_digest(text, names),
            "chat_template": template and _short(ascii(template).encode()),
            "reasoning_parser": reasoning and reasoning.opening,
        }
        for name in _OPTIONS:
            if (value := getattr(config, name)) != getattr(EngineConfig, name):
                parts[name] = value
        return {name: value for name, value in parts.items() if value is not None}

    def adapter(self, name: str) -> str | None:
        """The digest of what its folder holds now, or None if that is no usable adapter."""
        settings = self._settings
        if name in (settings.names or [self._config.model]):
            return None
        try:
            if source := settings.adapters.get(name):
                folder = self._locate(source)
            elif settings.adapter_dir and Path(name).name == name:
                folder = settings.adapter_dir / name
            else:
                return None
            is_there = os.path.isdir(folder)  # noqa: PTH112 (Path's raises for a long name)
            return self._digest(folder, present_version(folder)) if is_there else None
        except AdapterError:
            return None

    def _find_folder(self, source: str) -> Path:
        return find_folder(source, self._hub)

    def _read_digest(self, folder: Path, _: Version) -> str:
        return inspect_folder(self._reader, folder).contents.digest


def _files_digest(folder: Path, names: list[str]) -> str:
    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor() as pool:
        paths = [folder / name for name in names if (folder / name).exists()]
        return _short(b"".join(pool.map(digest, paths)))


def _short(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
