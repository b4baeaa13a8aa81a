"""Open a GGUF file and its other shards: their metadata, and where each tensor is."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.files.damage import COPY_AGAIN, describe_damage, describe_renaming
from multigraft.model.files.stored import StoredTensor
from multigraft.model.files.weight_file import WeightFile
from multigraft.model.gguf.blocks import Bytes, TensorType
from multigraft.model.gguf.header import Entry, Header, read_header
from multigraft.model.gguf.ollama import respelled
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.quantized.values import Quantized

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf\Z)", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class BlockTensor(EncodedTensor):
    """A tensor whose rows are runs of blocks."""

    type: TensorType
    start: int  # in bytes

    def read_quantized(self, rows: range) -> Quantized:
        return self.type.quantized(self._read(rows))

    def read_floats(self, rows: range) -> NDArray[Any]:
        return self.type.floats(self._read(rows))

    def _read(self, rows: range) -> Bytes:
        size = self.type.size(self.shape[-1:])
        return self.file.read(self.start + rows.start * size, len(rows) * size).reshape(-1, size)


@dataclass(frozen=True)
class GgufFile:
    """The metadata holds the vocabulary, so nothing that outlives start-up may refer to it."""

    path: Path  # of the first shard
    files: tuple[Path, ...]
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, StoredTensor | EncodedTensor] = field(repr=False)

    @property
    def rare_types(self) -> tuple[str, ...]:
        types = {each.type for each in self.tensors.values() if isinstance(each, BlockTensor)}
        return tuple(sorted(each.name for each in types if each.is_rare))

    @property
    def name(self) -> str | None:
        return name if isinstance(name := self.metadata.get("general.name"), str) else None


def shard_names(name: str) -> list[str]:
    """The names of all the shards, given that of any one."""
    if not (match := SHARD.search(name)) or not 0 < int(match[1]) <= int(match[2]):
        return [name]
    before, after = name[: match.start(1)], name[match.end(1) :]
    return [f"{before}{number + 1:05}{after}" for number in range(int(match[2]))]


def describe_non_model(metadata: dict[str, Any]) -> str | None:
    """What the file is if it is no language model, as words that follow its name."""
    kind = metadata.get("general.type")
    if kind == "adapter":
        return "is an adapter; pass its base model as the model, and this file as an adapter"
    if kind in ("mmproj", "clip-vision") or metadata.get("general.architecture") == "clip":
        return "is a multimodal projector (mmproj); pass the language model's file"
    return "is an importance matrix (imatrix); pass the model's file" if kind == "imatrix" else None


def open_gguf(path: Path) -> GgufFile:
    """Check the headers of the file and of its other shards. No file stays open."""
    paths = [path.with_name(name) for name in shard_names(path.name)]
    first = _open(path)
    if first[1].metadata.get("split.count", 0) in (0, 1):  # A merged file may keep a shard's name.
        paths = [path]
    metadata: dict[str, Any] = {}
    tensors: dict[str, StoredTensor | EncodedTensor] = {}
    for index, each in enumerate(paths):
        file, header = first if each == path else _open(each)
        _check_place(each, header.metadata, index, len(paths))
        metadata = metadata if index else header.metadata
        for entry in header.entries:
            if entry.name in tensors:
                raise ModelError(f"{each} repeats {entry.name[:200]!r}; {_MIXED}")
            tensors[entry.name] = _tensor(file, entry)
    if paths[1:] and metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ModelError(f"{paths[0]} calls for other than {len(tensors)} tensors; {_MIXED}")
    return GgufFile(paths[0], tuple(paths), *respelled(metadata, tensors))


_MIXED = "its shards may be of different releases, so download them all again"


def _open(path: Path) -> tuple[WeightFile, Header]:
    try:
        if not path.is_file():
            advice = describe_renaming(path.parent, path.name) or COPY_AGAIN
            raise ModelError(f"{path} {describe_damage(path) or f'is missing; {advice}'}")
        file = WeightFile(path)
        with path.open("rb") as opened:
            return file, read_header(opened, lambda damage: ModelError(f"{path} {damage}"))
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from error


def _check_place(path: Path, metadata: dict[str, Any], index: int, count: int) -> None:
    number, total = metadata.get("split.no", 0), metadata.get("split.count", 0) or 1
    if type(number) is not int or type(total) is not int:
        raise ModelError(f"{path} is damaged, since it has no number as a shard; {COPY_AGAIN}")
    if (number, total) != (index, count):
        raise ModelError(
            f"{path} is shard {number + 1} of {total}; keep the shards in one folder, with this "
            f"one's name ending in -{number + 1:05}-of-{total:05}.gguf"
        )


def _tensor(file: WeightFile, entry: Entry) -> StoredTensor | EncodedTensor:
    name, kind, shape, start = entry
    if kind.format:
        return BlockTensor(file, name, shape, kind.format, kind, start)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return StoredTensor(file, name, kind.name, shape, strides, start)
