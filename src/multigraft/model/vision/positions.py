"""Where a crop's patches lie: their rows in a position table, and their rotary angles.

Coordinates are computed in float32, as in transformers, where a rounding can pick another row.
"""

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.vision.tower import Floats, Grid, TableRows


def exact_rows(side: int, merge_size: int, grid: Grid) -> TableRows:
    """The table has a row for each patch of one square grid."""
    if grid != (side, side):
        raise _unfit(grid, f"only {side} by {side}")
    y, x = _coordinates(grid, merge_size)
    return _summed(y * side + x)


def bucketed_rows(side: int, merge_size: int, grid: Grid) -> TableRows:
    """The grid is stretched over a square table, and a patch takes the cell of its corner."""
    bounds = (1 / side + np.arange(side - 1) * (1 / side)).astype(np.float32)
    y, x = (
        np.searchsorted(bounds, index.astype(np.float32) * (1 / np.float32(count)), side="right")
        for index, count in zip(_coordinates(grid, merge_size), grid, strict=True)
    )
    return _summed(y * side + x)


def axial_rows(length: int, merge_size: int, grid: Grid) -> TableRows:
    """The table has `length` rows for the columns, and then as many for the rows."""
    if max(grid) > length:
        raise _unfit(grid, f"at most {length} along a side")
    y, x = _coordinates(grid, merge_size)
    return _summed(x, length + y)


def bilinear_rows(side: int, merge_size: int, grid: Grid) -> TableRows:
    """The grid's corners lie on a square table's, and a patch mixes the four rows around it."""

    def neighbours(index: NDArray[np.intp], count: int) -> tuple[NDArray[np.intp], Floats]:
        place = index.astype(np.float32) * (side - 1) / max(count - 1, 1)
        share, below = np.modf(place)
        indices = np.minimum(below.astype(np.intp)[:, None] + [0, 1], side - 1)
        return indices, np.stack([1 - share, share], axis=1)

    (y, y_shares), (x, x_shares) = map(neighbours, _coordinates(grid, merge_size), grid)
    indices, weights = y[:, :, None] * side + x[:, None], y_shares[:, :, None] * x_shares[:, None]
    return TableRows(indices.reshape(-1, 4), weights.reshape(-1, 4))


def axial_angles(
    frequencies: tuple[float, ...], merge_size: int, columns_first: bool, grid: Grid
) -> Floats:
    """Half of a head's pairs turn with the patch's row, and half with its column."""
    y, x = (each.astype(np.float32) for each in _coordinates(grid, merge_size))
    turns = np.array(frequencies, np.float32)
    angles = np.hstack([np.outer(each, turns) for each in ((x, y) if columns_first else (y, x))])
    return np.hstack([np.cos(angles), np.sin(angles)])


def _coordinates(grid: Grid, merge_size: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each patch's row and column, in the order of `Patches`."""
    if grid.height % merge_size or grid.width % merge_size:
        raise _unfit(grid, f"only multiples of {merge_size}")
    blocks = np.arange(grid.size).reshape(-1, merge_size, grid.width // merge_size, merge_size)
    return np.divmod(blocks.swapaxes(1, 2).ravel(), grid.width)


def _summed(*terms: NDArray[np.intp]) -> TableRows:
    indices = np.stack(terms, axis=1)
    return TableRows(indices, np.ones(indices.shape, np.float32))


def _unfit(grid: Grid, expected: str) -> ModelError:
    return ModelError(
        f"the image processor gave {grid.height} by {grid.width} patches, and the vision tower "
        f"takes {expected}; check mm_processor_kwargs and the processor's config"
    )
