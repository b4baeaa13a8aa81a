"""The tables of integers that the host builds for the kernels."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.integer[Any]]


def integers(values: "array[int]") -> Table:
    return np.frombuffer(values, np.int32)


def column(values: Iterable[int]) -> Table:
    return np.fromiter(values, np.int64)


def starts_of(counts: Table) -> Table:
    starts: Table = counts.cumsum() - counts
    return starts


def spread(counts: Table) -> tuple[Table, Table]:
    """For each of the counted items, the index of its count and its own place within that."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - starts_of(counts)[owners]


def padded(values: Table, length: int, filler: int = 0) -> Table:
    """Fill a table up to the fixed length that a graph needs. A length of 0 leaves it as it is."""
    if not length:
        return values
    result = np.full(length, filler, np.int32)
    result[: len(values)] = values
    return result
