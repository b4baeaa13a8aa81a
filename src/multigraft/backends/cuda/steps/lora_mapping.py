"""Which rows of a step have which adapters, as the LoRA kernels read it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from multigraft.backends.cuda.adapters import DeviceAdapter
from multigraft.backends.cuda.kernels import lora
from multigraft.backends.cuda.layers.lora_fallback import Blend, BlendRows
from multigraft.backends.cuda.steps.buckets import Bucket
from multigraft.backends.cuda.steps.staging import Views
from multigraft.backends.cuda.steps.tables import Table, column, padded, spread, starts_of

_GRAPH_BLEND = 4  # adapters that a graph has room for, on average over its tiles
_GRAPH_RANK = 512  # the same for their total rank, on average over its rows
_MEMBER = np.dtype(
    [("address", "u8"), ("strength", "f4"), ("offset", "i4"), ("width", "i4"), ("spare", "i4")]
)


class LoraMapping(NamedTuple):
    tiles: list[lora.LoraTiles]
    fallback: list[BlendRows]


class Blends(NamedTuple):
    """The distinct blends of a batch."""

    of_inputs: Table  # the index of each input's blend
    distinct: list[Blend]
    with_fallback: list[int]
    members: NDArray[np.void]  # the adapters that the LoRA kernels apply, blend after blend
    sizes: Table  # how many of those each blend has
    numbers: list[tuple[float, ...]]  # identify each blend without keeping its adapters alive


def blends_of(adapters: Iterable[Sequence[tuple[Any, float]]]) -> Blends:
    found: dict[Blend, int] = {}
    of_inputs = column([found.setdefault(tuple(each), len(found)) for each in adapters])
    members, sizes, with_fallback = [], [0] * len(found), dict[int, None]()
    numbers: list[tuple[float, ...]] = [()] * len(found)
    for index, blend in enumerate(found):
        for adapter, strength in blend:
            if not isinstance(adapter, DeviceAdapter):
                raise TypeError("an adapter was not prepared by this back end")
            numbers[index] += adapter.number, strength
            if adapter.width:
                members.append((adapter.address, strength, 0, adapter.width, 0))
                sizes[index] += 1
            if adapter.fallback:
                with_fallback[index] = None
    tables = np.array(members, _MEMBER), column(sizes)
    return Blends(of_inputs, [*found], [*with_fallback], *tables, numbers)


class HostLoraMapping:
    """Sorts rows by their blend of adapters, and cuts each blend's rows into tiles.

    Only full tiles are long, which bounds their number in a graph.
    """

    def __init__(self, blends: Blends, counts: Table, bucket: Bucket, max_inputs: int) -> None:
        """`counts` has each input's rows. If they do not `fit` the bucket, nothing is padded."""
        self.sections: dict[str, Table] = {}
        self.fits, self._num_shrunk = True, 0
        self._fallback: list[tuple[Blend, slice]] = []
        if not any(blends.distinct):
            return
        of_rows = blends.of_inputs.repeat(counts)
        num_rows = np.bincount(of_rows, minlength=len(blends.distinct))
        firsts = starts_of(num_rows)
        self._fallback = [
            (blends.distinct[index], slice(firsts[index], firsts[index] + num_rows[index]))
            for index in blends.with_fallback
            if num_rows[index]
        ]
        few, many = (shape.rows for shape in lora.SHAPES)
        in_kernels = num_rows * (blends.sizes > 0)
        num_long = in_kernels // many * bucket.has_long
        owners, places = spread(num_long + (in_kernels - num_long * many + (few - 1)) // few)
        is_long = places < num_long[owners]
        skipped = places * few + np.minimum(places, num_long[owners]) * (many - few)
        rows = np.where(is_long, many, np.minimum(num_rows[owners] - skipped, few))
        sizes = blends.sizes[owners]
        ends = sizes.cumsum()
        tiles = np.array([firsts[owners] + skipped, rows, ends - sizes, ends]).T

        of_members, places = spread(sizes)
        members = blends.members.take(starts_of(blends.sizes)[owners[of_members]] + places)
        shrunk = rows[of_members] * members["width"]
        members["offset"], self._num_shrunk = starts_of(shrunk), int(shrunk.sum())

        size = bucket.rows
        room_short, room_long = min(size // few + max_inputs, size), size // many * bucket.has_long
        room_members = (room_short + room_long) * _GRAPH_BLEND
        has_room = len(members) <= room_members and self._num_shrunk <= size * _GRAPH_RANK
        self.fits = has_room and not self._fallback
        if self.fits:
            self._num_shrunk = size * _GRAPH_RANK
        tables: dict[str, tuple[Table, int]] = {
            "entries": (of_rows.argsort(kind="stable"), size),
            "members": (members.view(np.int32), room_members * lora.MEMBER_FIELDS.value),
            "tiles0": (tiles[~is_long].ravel(), room_short * lora.TILE_FIELDS.value),
            "tiles1": (tiles[is_long].ravel(), room_long * lora.TILE_FIELDS.value),
        }
        self.sections = {k: padded(table, room * self.fits) for k, (table, room) in tables.items()}

    def on_device(self, views: Views) -> LoraMapping:
        if not self.sections:
            return LoraMapping([], [])
        entries, members = views("entries"), views("members")
        tiles = [
            lora.LoraTiles(table, shape, entries, members, self._num_shrunk)
            for index, shape in enumerate(lora.SHAPES)
            if len(table := views(f"tiles{index}"))
        ]
        return LoraMapping(
            tiles, [BlendRows(b, entries[span].to(torch.int64)) for b, span in self._fallback]
        )
