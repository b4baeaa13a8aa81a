"""A batch as columns, so that a step does little in Python for each input."""

from array import array
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.geometry import Geometry
from multigraft.backends.cuda.steps.device_lists import DeviceLists, checked
from multigraft.backends.cuda.steps.images import read_images
from multigraft.backends.cuda.steps.lora_mapping import Blends, blends_of
from multigraft.backends.cuda.steps.tables import Table, column, integers, spread, starts_of
from multigraft.backends.interface import MAX_ADDED_TOKENS, Batch

_SPARE_BLOCKS = 2**18  # for the tables of sequences that have left


class Inputs(NamedTuple):
    """Each table but `tokens` has a value for each input."""

    batch: Batch
    tokens: Table
    keys: Table
    starts: Table
    counts: Table
    num_samples: Table
    num_logits: Table
    num_hidden: Table
    shifts: Table  # of its rotary positions
    are_visual: NDArray[np.bool_]  # whether it has image rows, or positions that no graph reads
    offsets: Mapping[int, Table]  # of its block tables on the device, by window
    blends: Blends
    vocab_size: int

    @property
    def has_images(self) -> bool:
        return bool(np.count_nonzero(self.are_visual))

    def take(self, indices: Table) -> "Inputs":
        owners, places = spread(self.counts[indices])
        return Inputs(
            [*map(self.batch.__getitem__, indices.tolist())],
            self.tokens[starts_of(self.counts)[indices][owners] + places],
            self.keys[indices],
            self.starts[indices],
            self.counts[indices],
            self.num_samples[indices],
            self.num_logits[indices],
            self.num_hidden[indices],
            self.shifts[indices],
            self.are_visual[indices],
            {window: offsets[indices] for window, offsets in self.offsets.items()},
            self.blends._replace(of_inputs=self.blends.of_inputs[indices]),
            self.vocab_size,
        )

    def advanced(self, count: int) -> "Inputs":
        """The first inputs become their next decodes, with a token of 0. `batch` is emptied."""
        starts, counts = self.starts.copy(), self.counts.copy()
        later = self.tokens[counts[:count].sum() :]
        starts[:count] += counts[:count]
        counts[:count] = 1
        tokens = np.concatenate([np.zeros(count, np.int32), later])
        return self._replace(batch=(), tokens=tokens, starts=starts, counts=counts)

    def rows(self) -> list[range]:
        firsts = starts_of(self.counts)
        return [*map(range, firsts.tolist(), (firsts + self.counts).tolist())]


class Blocks(NamedTuple):
    """What a batch's block tables say of each input."""

    capacities: Table  # the positions that they cover
    are_kept: NDArray[np.bool_]  # whether they have only grown or shrunk since its key's last step


class InputReader:
    """Checks a batch, and brings the device's block tables up to date with it."""

    def __init__(
        self, device: Device, geometry: Geometry, num_blocks: Sequence[int], max_inputs: int
    ) -> None:
        self._geometry, self._num_blocks = geometry, num_blocks
        # Graphs read these in place, so they have room for any batch.
        longest = -(-geometry.max_length // geometry.block_size)
        self.tables = {
            window: DeviceLists(device, max_inputs * longest + _SPARE_BLOCKS, longest=longest)
            for window in geometry.windows
        }

    def forget(self) -> None:
        for lists in self.tables.values():
            lists.clear()

    def read(self, batch: Batch) -> tuple[Inputs, Blocks]:
        geometry = self._geometry
        tokens, positions, tables, adapters, specs, targets, *others = zip(*batch, strict=True)
        _, sizes, _, _, hidden, images, rotary, keys, _ = others
        starts, counts = column(positions), column(map(len, tokens))
        ends, num_samples = starts + counts, column(map(len, specs))
        num_logits = num_samples + (column(map(len, targets)) if any(targets) else 0)
        if (bad := (starts < 0) | (counts < 1) | (ends > geometry.max_length)).any():
            raise ValueError(f"positions {starts[bad][0]} to {ends[bad][0]} are outside the model")
        if (bad := num_logits > counts).any():
            raise ValueError(f"{counts[bad][0]} tokens have no {num_logits[bad][0]} logits")
        num_hidden = column(hidden) if any(hidden) else np.zeros_like(counts)
        if (bad := (num_hidden < 0) | (num_hidden > counts)).any():
            raise ValueError(f"{counts[bad][0]} tokens have no {num_hidden[bad][0]} hidden states")
        if (num_hidden * num_logits).any():
            raise ValueError("a sequence asks for both logits and hidden states")
        vocab_size = max(
            geometry.vocab_size, *sizes, *[spec.vocab_size for own in specs for spec in own]
        )
        check_vocab_size(vocab_size, geometry.vocab_size)
        joined = integers(_joined(tokens))
        if joined.min() < 0 or joined.max() >= geometry.num_embeddings:
            for own, blend in zip(tokens, adapters, strict=True):
                limit = geometry.num_embeddings + MAX_ADDED_TOKENS * bool(blend)
                if not 0 <= min(own) <= max(own) < limit:
                    raise ValueError(f"a token is outside the vocabulary of {limit}")
        if len(set(keys)) < len(keys):  # Then their places in the batch tell the inputs apart.
            keys = (*range(-len(keys), 0),)
        visual = read_images(batch, images, rotary, geometry)
        offsets, blocks = self._update_tables(keys, tables, ends)
        columns = joined, column(keys), starts, counts, num_samples, num_logits, num_hidden
        return Inputs(batch, *columns, *visual, offsets, blends_of(adapters), vocab_size), blocks

    def _update_tables(
        self, keys: Sequence[int], given: Sequence[Sequence[Sequence[int]]], ends: Table
    ) -> tuple[dict[int, Table], Blocks]:
        if set(map(len, given)) != {len(self.tables)}:
            raise ValueError(f"a sequence needs {len(self.tables)} block tables")
        capacities = np.full(len(keys), self._geometry.max_length)
        offsets, are_kept = dict[int, Table](), np.ones(len(keys), np.bool_)
        for index, (window, lists) in enumerate(self.tables.items()):
            tables = [own[index] for own in given]
            held = column(map(len, tables)) * self._geometry.block_size
            if (bad := held < ends).any():
                raise ValueError(f"blocks for {held[bad][0]} tokens cannot hold {ends[bad][0]}")
            encode = partial(checked, "blocks", self._num_blocks[index])
            offsets[window], replaced = lists.update(keys, tables, encode)
            are_kept[replaced] = False
            capacities = np.minimum(capacities, held)
        return offsets, Blocks(capacities, are_kept)


def _joined(lists: Sequence[Sequence[int]]) -> "array[int]":
    joined = array("i")
    for each in lists:
        joined.extend(each)
    return joined


def check_vocab_size(size: int, own: int) -> None:
    if not 0 < size <= own + MAX_ADDED_TOKENS:
        raise ValueError(f"a vocabulary of {size} is not near {own}")
