"""A checkpoint's tensor whose values are not stored as they are used."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from multigraft.model.files.stored import StoredTensor
from multigraft.model.files.weight_file import WeightFile
from multigraft.model.operands import rows_per_part
from multigraft.model.quantized.values import Format, Quantized

# In AWQ and GPTQ, any range of outputs is spread over the whole tensor. So a thread keeps the
# packed words of the one tensor that it is reading, until it has read the last row.
reading = threading.local()


@contextmanager
def partial_reads() -> Iterator[None]:
    """Around reads that may stop before a tensor's last row."""
    try:
        yield
    finally:
        vars(reading).clear()


@dataclass(frozen=True, eq=False)
class EncodedTensor:
    """Each kind of file has a subclass, which holds no values and can be pickled.

    A matrix's shape is (outputs, inputs), even where its module stores floats transposed. Rows
    count through all axes but the last, so a stack of experts has the rows of each in turn.
    """

    file: WeightFile
    name: str
    shape: tuple[int, ...]
    format: Format | None  # None if it can be read only as floats

    def read_quantized(self, rows: range) -> Quantized:
        """Neighbouring rows, of a tensor that has a format."""
        raise NotImplementedError

    def read_floats(self, rows: range) -> NDArray[Any]:
        """Neighbouring rows, in float32, float16 or bfloat16."""
        return self.read_quantized(rows).dequantize()

    def parts(self) -> Iterator[range]:
        """Every read takes these same parts, since a file knows its bytes by their ranges."""
        rows = range(math.prod(self.shape[:-1]))
        count = rows_per_part((len(rows), self.shape[-1]))
        return (rows[first : first + count] for first in rows[::count])

    def read(self) -> NDArray[Any]:
        values = None
        for rows in self.parts():
            part = self.read_floats(rows)
            values = np.empty(self.shape, part.dtype) if values is None else values
            values.reshape(-1, self.shape[-1])[rows.start : rows.stop] = part
        return np.empty(self.shape, np.float32) if values is None else values

    def rows(self, index: int, first: int, count: int, step: int = 1) -> "EncodedTensor":
        """`tensor[index, first::step][:count]`, of a stack of matrices."""
        start = index * self.shape[1] + first
        return SomeRows.of(self, range(start, start + count * step, step))


Tensors = dict[str, StoredTensor | EncodedTensor]


@dataclass(frozen=True, eq=False)
class SomeRows(EncodedTensor):
    """A matrix made of another tensor's rows, in any order."""

    whole: EncodedTensor
    chosen: range | NDArray[np.intp]

    @classmethod
    def of(cls, whole: EncodedTensor, chosen: range | NDArray[np.intp]) -> Self:
        shape = len(chosen), whole.shape[-1]
        return cls(whole.file, whole.name, shape, whole.format, whole, chosen)

    def read_quantized(self, rows: range) -> Quantized:
        span, places = self._span(rows)
        return self.whole.read_quantized(span).take(places)

    def read_floats(self, rows: range) -> NDArray[Any]:
        span, places = self._span(rows)
        return self.whole.read_floats(span)[places]

    def _span(self, rows: range) -> tuple[range, slice | NDArray[np.intp]]:
        chosen = self.chosen[rows.start : rows.stop]
        if isinstance(chosen, range):
            return range(chosen[0], chosen[-1] + 1), slice(None, None, chosen.step)
        first = int(chosen.min())
        return range(first, int(chosen.max()) + 1), chosen - first
