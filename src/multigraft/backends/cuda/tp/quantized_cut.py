"""One rank's inputs of a quantized matrix, with the file's own values."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.backends.cuda.quantized.packing import LEAST_GROUP, PLANE
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.quantized.values import SUPERBLOCK, Quantized


@dataclass(frozen=True, eq=False)
class SomeInputs(EncodedTensor):
    """Where the cut goes through groups, its order names one input past the last, as padding."""

    whole: EncodedTensor
    start: int

    def read_quantized(self, rows: range) -> Quantized:
        values, start, stop = (
            self.whole.read_quantized(rows),
            self.start,
            self.start + self.shape[1],
        )
        own, codes, order = values.format, values.codes, values.order
        if own.group >= codes.shape[1]:
            codes = codes if order is None else codes.take(np.argsort(order), axis=1)
            return replace(values, codes=codes[:, start:stop], order=None)
        if order is not None or start % (SUPERBLOCK if own.has_superblocks else own.group):
            return _regrouped(_without_superblocks(values), start, stop)

        def cut(array: NDArray[Any] | None, size: int) -> Any:
            return None if array is None else array[:, start // size : -(-stop // size)]

        by_group = (cut(each, own.group) for each in (values.scales, values.offsets))
        supers = (cut(each, SUPERBLOCK) for each in (values.super_scales, values.super_minimums))
        return Quantized(own, cut(codes, 1), *by_group, *supers)


def _regrouped(values: Quantized, start: int, stop: int) -> Quantized:
    """What is left of each group is padded to whole shorter groups, which repeat its scale."""
    own, is_ordered = values.format, values.order is None
    inputs = np.arange(values.codes.shape[1]) if values.order is None else values.order
    kept = np.flatnonzero((start <= inputs) & (inputs < stop))
    # Activation order leaves a rank some part of every group, so shorter groups waste less.
    size = math.gcd(own.group, PLANE if is_ordered else LEAST_GROUP)
    counts = np.bincount(kept // own.group)
    repeats = -(-counts // size)
    padding = repeats * size - counts
    places = np.arange(len(kept)) + (padding.cumsum() - padding)[kept // own.group]
    groups = np.arange(len(counts)).repeat(repeats)
    columns = np.zeros(len(groups) * size, np.intp)
    order = np.full(len(columns), stop - start, np.int32)
    columns[places], order[places] = kept, inputs[kept] - start
    return Quantized(
        replace(own, group=size),
        values.codes.take(columns, axis=1),
        values.scales[:, groups],
        None if values.offsets is None else values.offsets[:, groups],
        order=order,
    )


def _without_superblocks(values: Quantized) -> Quantized:
    if not (own := values.format).has_superblocks:
        return values

    def product(array: NDArray[Any] | None, factors: NDArray[Any] | None) -> Any:
        if array is None or factors is None:
            return array
        each = factors.astype(np.float32).repeat(SUPERBLOCK // own.group, axis=1)
        with np.errstate(all="ignore"):
            return array * each[:, : array.shape[1]]

    return Quantized(
        replace(own, scale_dtype="float32", has_superblocks=False),
        values.codes,
        product(values.scales, values.super_scales),
        product(values.offsets, values.super_minimums),
        order=values.order,
    )
