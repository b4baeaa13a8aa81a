"""Which rows of a step have which adapters, as the LoRA kernels read it."""

import struct
from array import array
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from multigraft.backends.cuda.adapters import DeviceAdapter
from multigraft.backends.cuda.kernels import lora
from multigraft.backends.cuda.lora_fallback import Blend, BlendRows
from multigraft.backends.cuda.tables import Table, integers, padded
from multigraft.backends.interface import Batch, SequenceInput

_GRAPH_BLEND, _GRAPH_RANK = 4, 512  # what a graph has room for, on average over its rows


class LoraMapping(NamedTuple):
    tiles: list[lora.LoraTiles]
    fallback: list[BlendRows]


class HostLoraMapping:
    """Sorts rows by their blend of adapters, and cuts each blend's rows into tiles."""

    def __init__(self, name: str, batch: Batch, rows: Iterable[range], graphed: bool) -> None:
        groups: dict[Blend, list[int]] = {}
        for seq_input, own in zip(batch, rows, strict=True):
            if seq_input.adapters and own:
                groups.setdefault(blend_of(seq_input), []).extend(own)
        self._name, self.entries, self._members = name, array("i"), array("i")
        self._tiles, self._num_shrunk = [array("i") for _ in lora.SHAPES], 0
        self._fallback: list[tuple[Blend, slice]] = []
        for blend, members in groups.items():
            span = slice(len(self.entries), len(self.entries) + len(members))
            self.entries.extend(members)
            if any(adapter.fallback for adapter, _ in blend):
                self._fallback.append((blend, span))
            if in_kernels := tuple(each for each in blend if each[0].width):
                self._cut(in_kernels, span, not graphed and len(members) > lora.SHAPES[0].rows)

    def fits(self, size: int) -> bool:
        return (
            not self._fallback
            and self._num_members() <= size * _GRAPH_BLEND
            and self._num_shrunk <= size * _GRAPH_RANK
        )

    def sections(self, size: int) -> dict[str, Table]:
        if not self.entries:
            return {}
        self._num_shrunk = max(self._num_shrunk, size * _GRAPH_RANK)
        tables = {
            "entries": (self.entries, size),
            "members": (self._members, size * _GRAPH_BLEND * lora.MEMBER_FIELDS.value),
            "tiles0": (self._tiles[0], size * lora.TILE_FIELDS.value),
            "tiles1": (self._tiles[1], 0),
        }
        return {f"{self._name}.{k}": padded(integers(v), room) for k, (v, room) in tables.items()}

    def on_device(self, views: Mapping[str, Tensor]) -> LoraMapping:
        if not self.entries:
            return LoraMapping([], [])
        entries, members = views[f"{self._name}.entries"], views[f"{self._name}.members"]
        tiles = [
            lora.LoraTiles(table, shape, entries, members, self._num_shrunk)
            for index, shape in enumerate(lora.SHAPES)
            if len(table := views[f"{self._name}.tiles{index}"])
        ]
        return LoraMapping(
            tiles, [BlendRows(b, entries[span].to(torch.int64)) for b, span in self._fallback]
        )

    def _cut(self, blend: Blend, span: slice, long: bool) -> None:
        step = lora.SHAPES[long].rows
        for first in range(span.start, span.stop, step):
            count, index = min(step, span.stop - first), self._num_members()
            self._tiles[long].extend((first, count, index, index + len(blend)))
            for adapter, strength in blend:
                fields = adapter.memory.data_ptr(), strength, self._num_shrunk, adapter.width
                self._members.frombytes(struct.pack("Qfii4x", *fields))
                self._num_shrunk += count * adapter.width

    def _num_members(self) -> int:
        return len(self._members) // int(lora.MEMBER_FIELDS.value)


def blend_of(seq_input: SequenceInput) -> Blend:
    blend = tuple((each, s) for each, s in seq_input.adapters if isinstance(each, DeviceAdapter))
    if len(blend) < len(seq_input.adapters):
        raise TypeError("an adapter was not prepared by this back end")
    return blend
