"""Cut a step's rows into the tiles that the attention kernel takes."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from multigraft.backends.cuda.geometry import AttentionKind, Geometry
from multigraft.backends.cuda.kernels import attention, prompts
from multigraft.backends.cuda.steps.buckets import LONGEST_SHORT, Bucket
from multigraft.backends.cuda.steps.staging import Views
from multigraft.backends.cuda.steps.tables import Table, padded, spread, starts_of

_LEAST_SPLIT, _MOST_SPLITS = 128, 64  # positions in a split of a context, and splits of one

Tiles = dict[AttentionKind, list[attention.AttentionTiles | prompts.Prompt]]


class Spans(NamedTuple):
    """For each input: its rows, the position after them, and by window where its blocks start."""

    counts: Table
    ends: Table
    offsets: Mapping[int, Table]
    reaches: Table  # as in a tile


class HostTiles:
    def __init__(
        self,
        geometry: Geometry,
        kinds: Iterable[AttentionKind],
        whole: Spans,
        by_image: Spans,
        bucket: Bucket,
        max_inputs: int,
    ) -> None:
        """`by_image` has the same rows, with a span of its own for each image."""
        self.sections: dict[str, Table] = {}
        self._launches: list[tuple[str, AttentionKind, attention.AttentionShape, int]] = []
        self._prompts: dict[AttentionKind, list[prompts.Prompt]] = {}
        for index, kind in enumerate(kinds):
            spans = by_image if kind.is_bidirectional else whole
            tiled = np.ones(len(spans.counts), bool)
            if kind in geometry.sdpa_kinds and not bucket.rows:
                tiled = spans.counts < prompts.LEAST_TOKENS
                self._prompts[kind] = _prompts(spans, ~tiled, kind.window)
            shapes, ample = geometry.tilings[kind].shapes, geometry.tilings[kind].ample_tiles
            is_long = (spans.counts > LONGEST_SHORT) & bucket.has_long
            for long in (False, True)[: 1 + bucket.has_long]:
                name, step = f"attention{index}.{long}", shapes[long].queries // kind.group
                least = _LEAST_SPLIT * (4 if long else 1)
                chosen = tiled & (is_long == long)
                table, num_partials = _cut(spans, chosen, kind.window, step, ample, least)
                if size := bucket.rows:
                    # Each input may end in a tile that is not full.
                    num_inputs = size // (LONGEST_SHORT + 1) if long else max_inputs
                    num_tiles = min(size // step + num_inputs, size)
                    num_partials = min(ample, num_tiles * _MOST_SPLITS)
                    table = padded(table, (num_tiles + num_partials) * attention.TILE_FIELDS.value)
                if len(table):
                    self.sections[name] = table
                    self._launches.append((name, kind, shapes[long], num_partials))

    def on_device(self, views: Views) -> Tiles:
        tiles: Tiles = {kind: [*own] for kind, own in self._prompts.items()}
        for name, kind, shape, count in self._launches:
            table = views(name)
            arrivals = table.new_zeros(max(count, 1) * kind.num_kv_heads)
            own = attention.AttentionTiles(table, shape, count, arrivals)
            tiles.setdefault(kind, []).append(own)
        return tiles


def _prompts(spans: Spans, chosen: NDArray[np.bool], window: int) -> list[prompts.Prompt]:
    fields = starts_of(spans.counts), spans.counts, spans.ends - spans.counts, spans.offsets[window]
    return [*map(prompts.Prompt._make, np.array([*fields, spans.reaches]).T[chosen].tolist())]


def _cut(
    spans: Spans, chosen: Table, window: int, step: int, ample_tiles: int, least_split: int
) -> tuple[Table, int]:
    """The chosen inputs' tiles of `step` rows, and the number of their partial results."""
    num_tiles = (spans.counts + (step - 1)) // step * chosen
    inputs, places = spread(num_tiles)
    skipped = (num_tiles[inputs] - 1 - places) * step  # An input's longest tile goes first.
    left = spans.counts[inputs] - skipped
    counts, starts = np.minimum(left, step), spans.ends[inputs] - left
    reaches = spans.reaches[inputs]
    later = np.maximum(counts, reaches - starts)
    lengths = (np.minimum(starts, window) if window else starts) + later
    share = max(-(-int(lengths.sum()) // ample_tiles), least_split)
    splits = np.minimum(np.maximum(lengths // share, 1), _MOST_SPLITS)
    partials = splits * (splits > 1)
    rows, offsets = starts_of(spans.counts)[inputs] + skipped, spans.offsets[window][inputs]
    tiles, split = spread(splits)
    fields = rows, counts, starts, offsets, splits, splits, starts_of(partials), reaches
    table = np.array(fields).T[tiles]
    table[:, 4] = split
    return table.ravel(), int(partials.sum())
