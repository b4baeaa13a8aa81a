"""Turn a batch into the tables of integers that the kernels read."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from multigraft.backends.cuda.geometry import AttentionKind, Geometry
from multigraft.backends.cuda.kernels import attention
from multigraft.backends.cuda.kernels.recurrent import StateTables
from multigraft.backends.cuda.lora_mapping import HostLoraMapping, LoraMapping
from multigraft.backends.cuda.state_tables import state_sections
from multigraft.backends.cuda.tables import Table, check_range, integers, padded
from multigraft.backends.interface import MAX_ADDED_TOKENS, Batch, SequenceInput

_LEAST_SPLIT, _MOST_SPLITS = 128, 64  # positions in a split of a context, and splits of one

Tiles = dict[AttentionKind, list[attention.AttentionTiles]]


class Selection(NamedTuple):
    """The rows that need logits, and the tables for those rows alone."""

    rows: Tensor
    attention: Tiles
    lora: LoraMapping


class DeviceMetadata(NamedTuple):
    """A step's tables on the device."""

    tokens: Tensor
    positions: Tensor
    slots: dict[int, Tensor]  # where each row's KV goes, by window
    blocks: Tensor  # all the block tables, one after another
    attention: Tiles
    state: StateTables | None
    lora: LoraMapping
    selection: Selection | None  # unless all rows need logits
    vocab_size: int


class _TileSection(NamedTuple):
    name: str
    kind: AttentionKind
    shape: attention.AttentionShape
    num_partials: int


def num_logits(seq_input: SequenceInput) -> int:
    return len(seq_input.targets) + len(seq_input.sample_specs)


def _suits_graph(seq_input: SequenceInput, has_state: bool) -> bool:
    """Whether it decodes or verifies a draft. A graph has room for one state write a row."""
    count, writes = len(seq_input.tokens), seq_input.state_writes
    if has_state and len({position for position, _ in writes}) < len(writes):
        return False
    return count == num_logits(seq_input) and (count == 1 or not seq_input.targets)


class HostMetadata:
    """A step's tables on the host. For a CUDA graph, all but the last have fixed lengths."""

    def __init__(
        self,
        batch: Batch,
        geometry: Geometry,
        num_blocks: Sequence[int],
        graph_sizes: Sequence[int],
    ) -> None:
        self._batch, self._geometry = batch, geometry
        self.sections: dict[str, Table] = {}
        self._vocab_size = max(
            geometry.vocab_size,
            *(seq_input.target_vocab_size for seq_input in batch),
            *(spec.vocab_size for seq_input in batch for spec in seq_input.sample_specs),
        )
        ends = np.cumsum([len(seq_input.tokens) for seq_input in batch]).tolist()
        rows = [range(end - len(w.tokens), end) for w, end in zip(batch, ends, strict=True)]
        size = next((size for size in graph_sizes if size >= ends[-1]), 0)
        if not all(_suits_graph(seq_input, geometry.has_state) for seq_input in batch):
            size = 0
        self._lora = HostLoraMapping("all", batch, rows, graphed=bool(size))
        if size and not (self._lora.fits(size) and self._vocab_size == geometry.vocab_size):
            size = 0
        self.graph_size, self.has_adapters = size, bool(self._lora.entries)

        self._ends = [seq_input.start + len(seq_input.tokens) for seq_input in batch]
        blocks, self._offsets = self._place_rows(num_blocks)
        self._tiles = self._tile_all("all", geometry.tilings, rows)
        self.sections |= self._lora.sections(size)
        if geometry.has_state:
            self.sections |= state_sections(batch, rows, size)
        if any(num_logits(seq_input) < len(seq_input.tokens) for seq_input in batch):
            self._select(rows)
        self.sections["blocks"] = blocks

    def on_device(self, views: Mapping[str, Tensor]) -> DeviceMetadata:
        state = selection = None
        if self._geometry.has_state:
            state = StateTables(*(views[f"state.{name}"] for name in StateTables._fields))
        if "selected" in self.sections:
            tiles = _tiles_on_device(self._selected_tiles, views)
            selection = Selection(views["selected"], tiles, self._selected_lora.on_device(views))
        return DeviceMetadata(
            views["tokens"],
            views["positions"],
            {window: views[f"slots{window}"] for window in self._geometry.windows},
            views["blocks"],
            _tiles_on_device(self._tiles, views),
            state,
            self._lora.on_device(views),
            selection,
            self._vocab_size,
        )

    def _place_rows(self, num_blocks: Sequence[int]) -> tuple[Table, dict[int, list[int]]]:
        """Return all the blocks and, by window, where each sequence's table starts among them."""
        geometry, size, batch = self._geometry, self._geometry.block_size, self._batch
        tokens, positions = array("i"), array("i")
        for seq_input in batch:
            start, end = seq_input.start, seq_input.start + len(seq_input.tokens)
            if not 0 <= start < end <= geometry.max_length:
                raise ValueError(f"positions {start} to {end} are outside the model")
            if len(seq_input.blocks) != len(num_blocks):
                raise ValueError(f"a sequence needs {len(num_blocks)} block tables")
            limit = geometry.num_embeddings + MAX_ADDED_TOKENS * bool(seq_input.adapters)
            if not 0 <= min(seq_input.tokens) <= max(seq_input.tokens) < limit:
                raise ValueError(f"a token is outside the vocabulary of {limit}")
            tokens.extend(iter(seq_input.tokens))
            positions.extend(range(start, end))
        places, lengths = integers(positions), [len(seq_input.tokens) for seq_input in batch]
        self.sections["tokens"] = padded(integers(tokens), self.graph_size)
        self.sections["positions"] = padded(places, self.graph_size)

        blocks, offsets = array("i"), {window: list[int]() for window in geometry.windows}
        for index, own in enumerate(offsets.values()):
            for seq_input in batch:
                table, needed = seq_input.blocks[index], geometry.num_blocks(seq_input)
                if needed > len(table):
                    raise ValueError(f"a sequence needs {needed} blocks, and has {len(table)}")
                own.append(len(blocks))
                blocks.extend(iter(table[:needed]))
            check_range("blocks", integers(blocks[own[0] :]), num_blocks[index])
        joined = integers(blocks)
        for window, own in offsets.items():
            slots = joined[np.repeat(own, lengths) + places // size] * size + places % size
            self.sections[f"slots{window}"] = padded(slots, self.graph_size, -1)
        return joined, offsets

    def _tile_all(
        self, name: str, kinds: Iterable[AttentionKind], rows: Sequence[range]
    ) -> list[_TileSection]:
        """`rows` holds each sequence's last rows, or all of them."""
        return [
            self._tile(f"{name}.attention{index}.{long}", kind, rows, long)
            for index, kind in enumerate(kinds)
            for long in (False, True)
        ]

    def _tile(
        self, name: str, kind: AttentionKind, rows: Sequence[range], long: bool
    ) -> _TileSection:
        """List the attention tiles of one shape, and count their partial results."""
        shapes, ample_tiles = self._geometry.tilings[kind]
        few, many = (shape.queries // kind.group for shape in shapes)
        step = many if long else few
        # A graph launches only short tiles, so a long draft takes several.
        longest = self.graph_size or few
        found = [
            (own[first], min(step, len(own) - first), end - len(own) + first, offset)
            for end, own, offset in zip(self._ends, rows, self._offsets[kind.window], strict=True)
            if (len(own) > longest) == long
            for first in reversed(range(0, len(own), step))  # the longest first
        ]
        lengths = [min(start, kind.window or start) + count for _, count, start, _ in found]
        share = max(sum(lengths) / ample_tiles, _LEAST_SPLIT * (4 if long else 1))
        table, num_partials = array("i"), 0
        for tile, length in zip(found, lengths, strict=True):
            splits = min(max(int(length / share), 1), _MOST_SPLITS)
            for split in range(splits):
                table.extend((*tile, split, splits, num_partials))
            num_partials += splits if splits > 1 else 0
        room = 0
        if self.graph_size and not long:
            num_partials = min(ample_tiles, self.graph_size * _MOST_SPLITS)
            room = (self.graph_size + num_partials) * attention.TILE_FIELDS.value
        self.sections[name] = padded(integers(table), room)
        return _TileSection(name, kind, shapes[long], num_partials)

    def _select(self, rows: Sequence[range]) -> None:
        selected, kept = array("i"), []
        for seq_input, own in zip(self._batch, rows, strict=True):
            count = num_logits(seq_input)
            kept.append(range(len(selected), len(selected) + count))
            selected.extend(own[len(own) - count :])
        self._selected_tiles = self._tile_all("selected", self._geometry.selected_kinds, kept)
        self._selected_lora = HostLoraMapping("selected", self._batch, kept, graphed=False)
        self.sections |= self._selected_lora.sections(0) | {"selected": integers(selected)}


def _tiles_on_device(sections: Iterable[_TileSection], views: Mapping[str, Tensor]) -> Tiles:
    tiles: Tiles = {}
    for name, kind, shape, count in sections:
        if len(table := views[name]):
            arrivals = table.new_zeros(max(count, 1) * kind.num_kv_heads)
            own = attention.AttentionTiles(table, shape, count, arrivals)
            tiles.setdefault(kind, []).append(own)
    return tiles
