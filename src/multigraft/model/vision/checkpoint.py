"""Find a tower's weights in a model's files, when the first of them is wanted."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.checkpoint import (
    Checkpoint,
    CheckpointFormat,
    checked_as,
    is_zero_bias,
    read_weight,
)
from multigraft.model.files.choose import Fetch
from multigraft.model.files.stored import StoredTensor
from multigraft.model.files.weight_file import WeightFile
from multigraft.model.operands import Weight
from multigraft.model.program import weights
from multigraft.model.quantized.schemes import Found, decode_all
from multigraft.model.quantized.tensor import EncodedTensor, Tensors
from multigraft.model.vision.tower import Vision


class TowerCheckpoint:
    """Its errors name no folder, since the client that sent an image may see them."""

    def __init__(
        self,
        vision: Vision,
        folder: Path,
        file_format: CheckpointFormat,
        stored: Mapping[str, StoredTensor],
        scheme: Found | None,
        fetch: Fetch,
    ) -> None:
        """`stored` has the tensors of the files that the decoder needs."""
        self.vision, self._folder, self._format = vision, folder, file_format
        self._scheme, self._fetch = scheme, fetch
        self._stored = {name: each for name, each in stored.items() if vision.own_name(name)}
        shards = {file for n, file in file_format.weight_map(folder).items() if vision.own_name(n)}
        self.own_shards = sorted(shards.difference(file_format.needed_files(folder)))
        self._opened: list[WeightFile] = []
        for shard in self.own_shards:
            with suppress(OSError):  # It may be fetched or copied later.
                self._opened.append(WeightFile(folder / shard))

    @property
    def is_absent(self) -> bool:
        return not (self._stored or self.own_shards)

    def locate(self, weight: Weight) -> StoredTensor | EncodedTensor:
        with self._hiding_folder():
            return checked_as(weight, self._tensors[weight.name])

    @cached_property
    def _tensors(self) -> Tensors:
        """All are checked together, so that no tower is ever loaded in part."""
        vision, stored = self.vision, self._stored | self._list_own_shards()
        decoded = decode_all(stored, self._scheme, self._folder)
        tensors = {vision.own_name(name) or name: each for name, each in decoded.items()}
        wanted = {
            w.name: w for w in (*weights(vision.tower.ops), vision.tower.table) if w.is_stored
        }
        for name, weight in sorted(wanted.items()):
            if name not in tensors:
                raise ModelError(
                    f"the model's files lack {name}, which config.json calls for; "
                    "for images, use a checkpoint with the whole vision tower"
                )
            checked_as(weight, tensors[name])
        for name, tensor in sorted(tensors.items()):
            if not (name in wanted or vision.is_unused(name) or is_zero_bias(tensor)):
                raise ModelError(
                    f"{tensor.file.path} holds {tensor.name!r}, which no module of the vision "
                    "tower in config.json takes, so its answers would be wrong; "
                    "check config.json against the weights"
                )
        return tensors

    def _list_own_shards(self) -> dict[str, StoredTensor]:
        if not self.own_shards:
            return {}
        if missing := [shard for shard in self.own_shards if not (self._folder / shard).exists()]:
            self._fetch(missing)
        for file in self._opened:
            file.read(0, 1)  # This raises if the shard may no longer belong to the decoder's.
        listed = self._format.tensors(self._folder, self.own_shards)
        return {name: each for name, each in listed.items() if self.vision.own_name(name)}

    @contextmanager
    def _hiding_folder(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            message = str(error).replace(f"{self._folder}{os.sep}", "")
            raise ModelError(message.replace(str(self._folder), "the model's folder")) from error


@dataclass(frozen=True)
class WholeCheckpoint:
    """A class, since the processes of a GPU back end get it pickled."""

    decoder: Checkpoint
    tower: TowerCheckpoint

    def locate(self, weight: Weight) -> StoredTensor | EncodedTensor:
        part = self.tower if self.tower.vision.own_name(weight.name) else self.decoder
        return part.locate(weight)

    def read(self, weight: Weight) -> NDArray[Any]:
        return read_weight(weight, self.locate)
