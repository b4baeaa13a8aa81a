"""The image rows and rotary positions of a step."""

from collections.abc import Iterable, Sequence
from itertools import compress, count, repeat
from operator import is_not
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.geometry import Geometry
from multigraft.backends.cuda.steps.attention_tiles import Spans
from multigraft.backends.cuda.steps.tables import Table, column, starts_of
from multigraft.backends.interface import Batch, ImageRows, SequenceInput


class EarlyImageRows(ImageRows):
    """A bidirectional image whose rows go on past the input's end. The cache has their KV."""


def read_images(
    batch: Batch, images: Sequence[object], rotary: Sequence[Any], geometry: Geometry
) -> tuple[Table, NDArray[np.bool_]]:
    """The `shifts` and `are_visual` of `Inputs`, from the batch and two of its columns."""
    shifts, are_visual = np.zeros(len(batch), np.int64), np.zeros(len(batch), np.bool_)
    for index in compress(count(), images) if any(images) else ():
        _check_rows(batch[index], geometry)
        are_visual[index] = True
    # An array has no truth value, and a text's shift is the one object that is 0.
    for index in compress(count(), map(is_not, rotary, repeat(0))):
        positions, length = rotary[index], len(batch[index].tokens)
        if not isinstance(positions, np.ndarray):
            shifts[index] = positions
            if positions and not geometry.has_mrope:
                are_visual[index] = True
        elif positions.shape == (3, length):
            are_visual[index] = True
        else:
            raise ValueError(f"{length} tokens have rotary positions of shape {positions.shape}")
    return shifts, are_visual


def _check_rows(seq_input: SequenceInput, geometry: Geometry) -> None:
    end, length = 0, len(seq_input.tokens)
    for image in seq_input.images:
        first, shape = image.first, image.embeddings.shape
        if shape[1:] != (geometry.image_width,):
            raise ValueError(f"the model takes no image embeddings of shape {shape}")
        is_early = isinstance(image, EarlyImageRows)
        if first < end or not shape[0] or first + (1 if is_early else shape[0]) > length:
            raise ValueError(f"an image's rows overlap another's, or lie outside {length} tokens")
        end = first + shape[0]


def upload_images(batch: Batch, counts: Table, device: Device) -> tuple[Tensor, Tensor] | None:
    """The rows that images have, and their embeddings."""
    found = [
        (first_row + first, embeddings[: len(each.tokens) - first])
        for each, first_row in zip(batch, starts_of(counts).tolist(), strict=True)
        for first, embeddings in each.images
    ]
    if not found:
        return None
    rows = np.concatenate([np.arange(first, first + len(each)) for first, each in found])
    values = np.concatenate([each for _, each in found])
    return device.tensor(rows, torch.int64), device.tensor(values, torch.float32)


def by_axis(shifted: Table, batch: Batch, counts: Table) -> Table:
    """The rotary positions of all the rows, as (3, rows)."""
    positions = np.tile(shifted, (3, 1))
    for each, first in zip(batch, starts_of(counts).tolist(), strict=True):
        if isinstance(each.rotary_positions, np.ndarray):
            positions[:, first : first + len(each.tokens)] = each.rotary_positions
    return positions


def cut_at_images(spans: Spans, batch: Batch) -> Spans:
    """Make a span of each image's rows, and of the text between them."""
    pieces = [
        (index, *piece)
        for index, (each, num_rows) in enumerate(zip(batch, spans.counts.tolist(), strict=True))
        for piece in _pieces(each, num_rows)
    ]
    owners, counts, ends, reaches = map(column, zip(*pieces, strict=True))
    offsets = {window: each[owners] for window, each in spans.offsets.items()}
    return Spans(counts, ends, offsets, reaches)


def _pieces(seq_input: SequenceInput, num_rows: int) -> Iterable[Sequence[int]]:
    """The count, end and reach of each piece of the input's last rows."""
    start, end = seq_input.start, seq_input.start + len(seq_input.tokens)
    cuts, position = [], end - num_rows
    for first, embeddings in seq_input.images:
        reach = start + first + len(embeddings)
        cuts += [(start + first, 0), (min(reach, end), reach)]
    for stop, reach in (*cuts, (end, 0)):
        if stop > position:
            yield stop - position, stop, reach
            position = stop
