"""What ops read and write: activations, and the tensors of a checkpoint."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

_PART_VALUES = 2**21
_PART_ROWS_MULTIPLE = 64  # the CPU back end packs this many outputs together


def rows_per_part(shape: tuple[int, ...]) -> int:
    """A large tensor is read in parts, or loading would hold it twice: as read and as packed."""
    values = _PART_ROWS_MULTIPLE * max(math.prod(shape[1:]), 1)
    return _PART_ROWS_MULTIPLE * max(_PART_VALUES // values, 1)


@dataclass(frozen=True)
class Buffer:
    """Activations of shape (rows, width)."""

    name: str
    width: int
    narrow: bool = False  # A GEMM's input, which may have the GEMM's precision.

    def columns(self, start: int = 0, width: int | None = None) -> "Columns":
        return Columns(self, start, self.width - start if width is None else width)

    def split(self, *widths: int) -> list["Columns"]:
        starts = accumulate(widths, initial=0)
        return [Columns(self, start, width) for start, width in zip(starts, widths, strict=False)]


class Columns(NamedTuple):
    """Neighbouring columns of a buffer."""

    buffer: Buffer
    start: int
    width: int


@dataclass(frozen=True)
class Weight:
    """A checkpoint tensor. A matrix's shape is (outputs, inputs), however it is stored.

    It is read as (stored + offset) * factor. A weight that is not stored counts as zeros there.
    """

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    offset: float = 0.0
    factor: float = 1.0
    is_stored: bool = True
    rows: range | None = None  # to read only these
    stored_shape: tuple[int, ...] | None = None  # if it has other axes, as a conv's kernel has

    def parts(self) -> list["Weight"]:
        """Ranges of its rows, in order, that are each small enough to read at once."""
        rows, count = range(self.shape[0]), rows_per_part(self.shape)
        if self.transposed or self.stored_shape or len(rows) <= count:
            return [self]
        return [replace(self, rows=rows[first : first + count]) for first in rows[::count]]

    @property
    def module(self) -> str:
        """The name by which adapters find an embedding or a norm."""
        return self.name.removesuffix(".weight")


@dataclass(frozen=True)
class Projection:
    """One linear module. Adapters find it by the module's name."""

    module: str
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Stack:
    """A tensor in which transformers holds the same projections of all of a layer's experts.

    Its shape is (experts, outputs, inputs), and its biases' is (experts, outputs).
    """

    name: str
    parts: tuple[int, ...]  # the places, in an expert, of the projections that share the outputs
    transposed: bool = False  # stored as (experts, inputs, outputs)
    interleaved: bool = False  # the parts take the outputs in turns, not one half each

    @property
    def bias_name(self) -> str:
        return f"{self.name}_bias"
