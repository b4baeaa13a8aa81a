"""Tensors that undo the converter's changes as they are read."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.model.files.stored import StoredTensor
from multigraft.model.gguf.blocks import ROUNDED, rounded
from multigraft.model.gguf.places import Order
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.quantized.values import Format, Quantized

Tensor = StoredTensor | EncodedTensor
_MAX_GAP = 8  # Reading this many unwanted rows costs less than another read.


@dataclass(frozen=True, eq=False)
class Restored(EncodedTensor):
    """A vector, or a convolution's kernel."""

    stored: StoredTensor  # of the same shape
    rows_held: range | Order
    offset: float
    is_decay: bool  # stored as -exp of itself

    def read_floats(self, rows: range) -> NDArray[Any]:
        values = self.stored.read().astype(np.float32)[np.argsort(self.rows_held)]
        with np.errstate(all="ignore"):  # A value that is not finite ends the requests it reaches.
            values = np.log(-values) if self.is_decay else values - np.float32(self.offset)
        return np.asarray(values.reshape(-1, self.shape[-1])[rows.start : rows.stop])


@dataclass(frozen=True, eq=False)
class Gathered(EncodedTensor):
    """A matrix made of other matrices' rows."""

    sources: tuple[Tensor, ...]
    chosen: NDArray[np.intp]  # each row's place among those of all the sources
    columns: Order | None  # the input that each of their columns belongs to

    @property
    def is_rounded(self) -> bool:
        """Whether its format cannot hold the values of some source."""
        return bool(self.format) and not all(_fits(each, self.format) for each in self.sources)

    def read_quantized(self, rows: range) -> Quantized:
        runs, places = self._runs(rows)
        parts = [
            _widened(source.read_quantized(run), self.format)
            if isinstance(source, EncodedTensor) and self.format and _fits(source, self.format)
            else rounded(read_rows(source, run))
            for source, run in runs
        ]
        names = (f.name for f in fields(Quantized) if f.name not in ("format", "order"))
        arrays = {name: [getattr(part, name) for part in parts] for name in names}
        joined: dict[str, Any] = {
            name: np.concatenate(each)[places]
            for name, each in arrays.items()
            if each[0] is not None
        }
        return replace(parts[0], **joined, order=self.columns)

    def read_floats(self, rows: range) -> NDArray[Any]:
        runs, places = self._runs(rows)
        parts = [read_rows(source, run) for source, run in runs]
        dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else np.float32
        values = np.concatenate([part.astype(dtype, copy=False) for part in parts])[places]
        return values if self.columns is None else values.take(np.argsort(self.columns), axis=1)

    def _runs(self, rows: range) -> tuple[list[tuple[Tensor, range]], NDArray[np.intp]]:
        """What to read, and where each of `rows` is in that. They may lie far apart."""
        chosen = self.chosen[rows.start : rows.stop]
        runs, held, start = [], [], 0
        for source in self.sources:
            own = np.sort(chosen[(start <= chosen) & (chosen < start + source.shape[0])]) - start
            for run in np.split(own, np.flatnonzero(np.diff(own) > _MAX_GAP) + 1):
                if run.size:
                    runs.append((source, range(run[0], run[-1] + 1)))
                    held.append(np.arange(run[0], run[-1] + 1) + start)
            start += source.shape[0]
        return runs, np.searchsorted(np.concatenate(held), chosen)


def shared_format(sources: tuple[Tensor, ...]) -> Format | None:
    """The widest of their formats if that holds all their values, and otherwise int8."""
    formats = [each.format for each in sources if isinstance(each, EncodedTensor) and each.format]
    if len(formats) < len(sources):
        return None
    widest = max(formats, key=lambda each: each.bits)
    return widest if all(_fits(each, widest) for each in sources) else ROUNDED


def _fits(source: Tensor, wider: Format | None) -> bool:
    own = source.format if isinstance(source, EncodedTensor) else None
    return bool(own and wider and replace(own, bits=max(own.bits, wider.bits)) == wider)


def _widened(values: Quantized, wider: Format) -> Quantized:
    """Without offsets, codes count from the middle of their range."""
    shift = 0 if wider.offsets else (2**wider.bits - 2**values.format.bits) // 2
    codes = values.codes + np.uint8(shift) if shift else values.codes
    return replace(values, format=wider, codes=codes)


def read_rows(matrix: Tensor, rows: range) -> NDArray[Any]:
    if isinstance(matrix, StoredTensor):
        return matrix.part(rows.start, len(rows)).read()
    return matrix.read_floats(rows)
