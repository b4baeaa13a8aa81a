"""A LoRA in GGUF form: one file that holds both the tensors and what stands for a config."""

import io
import os
import re
import reprlib
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from multigraft.errors import AdapterError
from multigraft.lora.peft.config import FLOAT32_MAX, PeftConfig, parse_peft_config
from multigraft.lora.peft.plan import errors_about
from multigraft.lora.peft.tensor_info import TensorInfo, file_error, tensor_info
from multigraft.model.files.damage import COPY_AGAIN
from multigraft.model.gguf.container import describe_non_model
from multigraft.model.gguf.header import Entry, Header, read_general, read_header

_MAX_HEADER_BYTES = 2**25
_MAX_REMEMBERED = 4096  # files whose kind is known
_HUB_URL = re.compile(r"https?://huggingface\.co/([^/]+/[^/]+)")


def has_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf") and not name.startswith(".")


def lora_files(folder: Path, names: Iterable[str]) -> list[str]:
    """The sorted names that are of LoRAs in GGUF form."""
    return sorted(name for name in names if has_gguf_name(name) and may_be_lora(folder / name))


def may_be_lora(path: Path) -> bool:
    """A damaged file counts, so that it is reported and no other is served in its place."""
    try:
        status = path.stat()
    except OSError:
        return os.path.lexists(path)
    return path.is_file() and not _is_other_kind(path, status.st_ino, status.st_ctime_ns)


def is_unfinished(path: Path) -> bool:
    """The converter writes the file in place, from its header on."""
    try:
        with path.open("rb") as file:
            if not _describe_other_kind(_kind(file)):
                read_header(file, file_error, _MAX_HEADER_BYTES)
    except (AdapterError, OSError):
        return True
    return False


def read_gguf_config(path: Path) -> PeftConfig:
    """The file records no targets and no ranks, which the tensors show."""
    with errors_about(path), path.open("rb") as file:
        metadata = _lora_header(file).metadata
        alpha = metadata.get("adapter.lora.alpha", 0)
        if type(alpha) not in (int, float) or not abs(alpha) < FLOAT32_MAX:
            raise AdapterError(f"adapter.lora.alpha is {reprlib.repr(alpha)}; expected a number")
        if not isinstance(architecture := metadata.get("general.architecture"), str):
            raise file_error("has no general.architecture; convert the adapter again")
        # The converter takes the base from the adapter's model card.
        base = _HUB_URL.fullmatch(str(metadata.get("general.base_model.0.repo_url")))
        config = parse_peft_config(
            {
                "peft_type": "LORA",
                "task_type": "CAUSAL_LM",
                "lora_alpha": alpha,
                "use_rslora": metadata.get("adapter.lora.use_rslora"),
                "alora_invocation_tokens": metadata.get("adapter.alora.invocation_tokens"),
                "base_model_name_or_path": base and base[1],
            }
        )
    return replace(config, origin=config.origin._replace(gguf_architecture=architecture))


def gguf_tensors(file: BinaryIO) -> tuple[list[TensorInfo], list[Entry]]:
    """The tensors in the order of their names. Those that are quantized count as float32."""
    entries = sorted(_lora_header(file).entries, key=lambda entry: entry.name)
    infos = [tensor_info(e.name, "F32" if e.type.format else e.type.name, e.shape) for e in entries]
    return infos, entries


class GgufValues(io.BufferedIOBase):
    """The tensors' values, end to end. One tensor is held at a time."""

    def __init__(
        self, file: BinaryIO, infos: Sequence[TensorInfo], entries: Sequence[Entry]
    ) -> None:
        self._file, self._entries, self._position = file, entries, 0
        self._starts = [0, *accumulate(info.size * info.dtype.itemsize for info in infos)]
        self._held = -1, b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._starts[-1])[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, count = memoryview(buffer), 0
        while count < len(target) and self._position < self._starts[-1]:
            index = bisect_right(self._starts, self._position) - 1
            start = self._position - self._starts[index]
            part = memoryview(self._values(index))[start : start + len(target) - count]
            target[count : count + len(part)] = part
            count, self._position = count + len(part), self._position + len(part)
        return count

    def _values(self, index: int) -> bytes:
        if self._held[0] != index:
            self._file.seek((entry := self._entries[index]).start)
            if len(data := self._file.read(entry.size)) < entry.size:
                raise file_error(f"was cut short while it was read; {COPY_AGAIN}")
            rows = np.frombuffer(data, np.uint8).reshape(-1, entry.type.size(entry.shape[-1:]))
            self._held = index, entry.type.floats(rows).tobytes()
        return self._held[1]


def _lora_header(file: BinaryIO) -> Header:
    if other := _describe_other_kind(_kind(file)):
        raise file_error(other)
    header = read_header(file, file_error, _MAX_HEADER_BYTES)
    if (kind := header.metadata.get("adapter.type")) != "lora":
        raise AdapterError(f"adapter.type is {reprlib.repr(kind)}; expected 'lora'")
    return header


def _kind(file: BinaryIO) -> dict[str, Any]:
    """Metadata that says what the file is. A model's vocabulary is read only if need be."""
    general = read_general(file, file_error)
    if "general.type" in general:
        return general
    return read_header(file, file_error, _MAX_HEADER_BYTES).metadata


def _describe_other_kind(metadata: dict[str, Any]) -> str | None:
    if metadata.get("general.type") == "adapter":
        return None
    if metadata.get("general.architecture") == "controlvector":
        return "is a control vector, which is not supported; pass a LoRA"
    if other := describe_non_model(metadata):
        return f"{other.partition(';')[0]}; pass a LoRA"
    return (
        "is a GGUF model, not an adapter; pass it as the model, or pass a file that "
        "llama.cpp's convert_lora_to_gguf.py wrote"
    )


@lru_cache(_MAX_REMEMBERED)
def _is_other_kind(path: Path, *_version: int) -> bool:
    with suppress(AdapterError, OSError), path.open("rb") as file:
        return bool(_describe_other_kind(_kind(file)))
    return False
