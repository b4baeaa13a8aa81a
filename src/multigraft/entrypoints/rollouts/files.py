"""What a push sends of a folder, a GGUF file, a hub id, a URL or a live model."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import AdapterError
from multigraft.lora.history.pushed_files import GGUF_FILE, TORCHTUNE_MARK, stored_name
from multigraft.lora.peft.head import may_classify
from multigraft.lora.peft.plan import errors_about
from multigraft.lora.remote.url import is_url, path_or_url
from multigraft.lora.source.finder import Finder
from multigraft.lora.source.folder import read_config
from multigraft.lora.source.hub import find_folder
from multigraft.lora.source.image_settings import processor_files
from multigraft.lora.source.in_memory import classifier_files, saved_state
from multigraft.lora.source.pooling_files import PROCESSOR_FILES
from multigraft.lora.source.text_files import read_within, text_in, text_of
from multigraft.lora.source.version import CONFIG_FILE, present_version, settled_version
from multigraft.lora.source.weights import PICKLED_FILE, WEIGHTS_FILE, open_weights
from multigraft.lora.trainers.config import origin_of
from multigraft.model.files.choose import CONFIG
from multigraft.model.files.hub import Hub

_CHUNK_BYTES = 1 << 20


class File(NamedTuple):
    name: str
    size: int
    source: Path | bytes

    def chunks(self) -> Iterator[bytes]:
        starts = range(0, self.size, _CHUNK_BYTES)
        if isinstance(self.source, bytes):
            yield from (self.source[start : start + _CHUNK_BYTES] for start in starts)
            return
        with errors_about(self.source), self.source.open("rb") as file:
            yield from (file.read(min(_CHUNK_BYTES, self.size - start)) for start in starts)


class Contents(NamedTuple):
    files: list[File]
    confirm: Callable[[], None] = lambda: None  # raises if the files have changed


def folder_contents(source: str, tokenizer: object) -> Contents:
    """The files that serving the folder would read, and no others."""
    if is_url(source := path_or_url(source)):
        folder = Finder(EngineConfig(), Hub()).folder(source, fresh=True)
    else:
        folder = find_folder(source, Hub(), fresh=True)
    folder = folder.resolve() if folder.is_dir() else folder
    version = settled_version(folder)

    def confirm() -> None:
        if present_version(folder) != version:
            raise AdapterError(f"{folder} changed while it was sent; push it once its save ends")

    path, texts = folder / version.weights.name, {}
    if version.weights.name and (text := text_in(folder, [each.name for each in version.text])):
        texts = {name: data for name, data in text.read().items() if "/._" not in name}
    if tokenizer is not None:
        ends = {name: data for name, data in texts.items() if name == "generation_config.json"}
        texts = {**text_of(tokenizer).read(), **ends}
    if version.is_gguf:
        return Contents([*_held(texts), File(GGUF_FILE, version.weights.size, path)], confirm)
    config = read_config(folder)
    for name in (stamp.name for stamp in version.pooling):
        if name != CONFIG or may_classify(config):
            with errors_about(folder / name):
                texts[name] = read_within(folder, name)
    if own := processor_files(tokenizer):
        texts = {name: data for name, data in texts.items() if name not in PROCESSOR_FILES} | own
    if origin_of(config, folder).has_torchtune_copy:
        texts[TORCHTUNE_MARK] = b""
    files = [*_held(texts), File(CONFIG_FILE, version.config.size, folder / CONFIG_FILE)]
    if path.name == PICKLED_FILE:
        return Contents([*files, *_held({WEIGHTS_FILE: _unpickled(path)})], confirm)
    return Contents([*files, File(path.name, version.weights.size, path)], confirm)


def live_contents(
    source: Any, tokenizer: object, vocab_size: int, base_ends: frozenset[int]
) -> Contents:
    """The files that PEFT would save, and the model's end tokens if the base lacks any of them."""
    config, arrays, ends = saved_state(source, vocab_size)
    files = {} if tokenizer is None else dict(text_of(tokenizer).read())
    files |= classifier_files(source) | processor_files(tokenizer)
    if ends - base_ends:
        files["generation_config.json"] = json.dumps({"eos_token_id": sorted(ends)}).encode()
    files[CONFIG_FILE] = json.dumps(config, indent=2).encode()
    return Contents(_held(files | {WEIGHTS_FILE: _as_safetensors(arrays)}))


def _held(files: Mapping[str, bytes]) -> list[File]:
    return [File(stored_name(name), len(data), data) for name, data in files.items()]


def _unpickled(path: Path) -> bytes:
    """The server takes no pickle, so its tensors go as safetensors, with the same digest."""
    with open_weights(path) as (infos, values):
        assert isinstance(infos, list)
        stream, arrays = values(), {}
        for info in infos:
            data = stream.read(info.size * info.dtype.itemsize)
            arrays[info.name] = np.frombuffer(data, info.dtype).reshape(info.shape)
    return _as_safetensors(arrays)


def _as_safetensors(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    from safetensors.numpy import save

    return save({name: np.asarray(x, order="C") for name, x in arrays.items()}, {"format": "pt"})
