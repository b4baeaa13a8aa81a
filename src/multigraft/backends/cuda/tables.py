"""The tables of integers that the host builds for the kernels."""

from array import array

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int32]


def integers(values: "array[int]") -> Table:
    return np.frombuffer(values, np.int32)


def check_range(name: str, values: Table, limit: int) -> None:
    if len(values) and not 0 <= values.min() <= values.max() < limit:
        raise ValueError(f"{name} run from {values.min()} to {values.max()}, outside [0, {limit})")


def padded(values: Table, length: int, filler: int = 0) -> Table:
    """Fill a table up to the fixed length that a graph needs. A length of 0 leaves it as it is."""
    if not length:
        return values
    result = np.full(length, filler, np.int32)
    result[: len(values)] = values
    return result
