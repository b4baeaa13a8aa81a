"""Take a tensor as PEFT would hold it out of one that another trainer saved."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class View(NamedTuple):
    expert: int | None = None  # the index along the first axis
    is_transposed: bool = False
    head_grid: tuple[int, int] | None = None  # Each head's rows form this grid, read by column.

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.expert is not None:
            array = array[self.expert]
        if self.head_grid:
            heads = array.reshape(-1, *self.head_grid, *array.shape[1:])
            array = heads.swapaxes(1, 2).reshape(array.shape)
        return np.ascontiguousarray(array.T if self.is_transposed else array)


class Reshaped(NamedTuple):
    shape: tuple[int, ...]

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.reshape(self.shape)


class GgufView(NamedTuple):
    """The steps apply in this order. They are plain values, since they enter the digest."""

    expert: int | None = None  # the index along the first axis
    span: tuple[int, int] | None = None  # of the rows
    rows: tuple[int, ...] | None = None
    columns: tuple[int, ...] | None = None
    is_transposed: bool = False
    shift: float = 0.0  # which the converter added

    def of(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.expert is not None:
            array = array[self.expert]
        if self.span:
            array = array[slice(*self.span)]
        for axis, order in enumerate((self.rows, self.columns)):
            array = array.take(order, axis) if order else array
        if self.shift:
            array = array.astype(np.float32) - np.float32(self.shift)
        return np.ascontiguousarray(array.T if self.is_transposed else array)
