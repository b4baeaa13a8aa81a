"""Read the values of an adapter's tensors from a file in which they lie end to end."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from io import SEEK_CUR, BufferedIOBase
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import AdapterError
from multigraft.lora.peft.tensor_info import TensorInfo, file_error
from multigraft.model.files.damage import COPY_AGAIN

_HASHED_VALUES = 2**20  # at a time


class Run(NamedTuple):
    """Neighbouring tensors of one dtype. Each read, hash and scan releases the GIL."""

    gap: int  # the bytes to skip first
    dtype: np.dtype[Any]
    size: int
    tensors: Sequence[tuple[str, slice, tuple[int, ...]]]


class StoredArrays(Mapping[str, NDArray[Any]]):
    """Reads a tensor each time that it is asked for. The file stands at the first when given."""

    def __init__(self, runs: Sequence[Run], file: BufferedIOBase) -> None:
        self._file, start = file, file.tell()
        self._places: dict[str, tuple[int, np.dtype[Any], int, tuple[int, ...]]] = {}
        for gap, dtype, size, tensors in runs:
            for name, span, shape in tensors:
                offset = start + gap + span.start * dtype.itemsize
                self._places[name] = offset, dtype, span.stop - span.start, shape
            start += gap + size * dtype.itemsize

    def __getitem__(self, name: str) -> NDArray[Any]:
        offset, dtype, size, shape = self._places[name]
        self._file.seek(offset)
        return _read_values(self._file, dtype, size).reshape(shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def runs_of(infos: Sequence[TensorInfo]) -> Iterator[Run]:
    skipped = zip(accumulate(info.gap for info in infos), infos, strict=True)
    for (_, dtype), run in groupby(skipped, lambda pair: (pair[0], pair[1].dtype)):
        tensors, gap, end = [], 0, 0
        for _, info in run:
            tensors.append((info.name, slice(end, end := end + info.size), info.shape))
            gap += info.gap
        yield Run(gap, dtype, end, tensors)


def read_arrays(
    seed: bytes, runs: Sequence[Run], file: BufferedIOBase
) -> tuple[str, dict[str, NDArray[Any]]]:
    """The digest, and the tensors by name."""
    digest, arrays = hashlib.sha256(seed), {}
    for run in runs:
        if run.gap:
            file.seek(run.gap, SEEK_CUR)
        values = _read_values(file, run.dtype, run.size)
        digest.update(values.view(np.uint8).data)
        arrays.update({name: values[span].reshape(shape) for name, span, shape in run.tensors})
        _require_finite(run, values, 0)
    return digest.hexdigest(), arrays


def hash_values(seed: bytes, runs: Sequence[Run], file: BufferedIOBase, checks: bool) -> str:
    """The digest that `read_arrays` gives and, with `checks`, its errors. No tensor is held."""
    digest = hashlib.sha256(seed)
    for run in runs:
        if run.gap:
            file.seek(run.gap, SEEK_CUR)
        for start in range(0, run.size, _HASHED_VALUES):
            values = _read_values(file, run.dtype, min(run.size - start, _HASHED_VALUES))
            digest.update(values.view(np.uint8).data)
            if checks:
                _require_finite(run, values, start)
    return digest.hexdigest()


def _read_values(file: BufferedIOBase, dtype: np.dtype[Any], size: int) -> NDArray[Any]:
    values = np.empty(size, dtype)
    if file.readinto(values.view(np.uint8).data) != values.nbytes:
        raise file_error(f"is cut short before its last tensor; {COPY_AGAIN}")
    values.flags.writeable = False
    return values


def _require_finite(run: Run, values: NDArray[Any], start: int) -> None:
    """`values` are those of the run from `start` on."""
    if not _is_finite(values):
        name = next(
            name
            for name, span, _ in run.tensors
            if not _is_finite(values[: max(span.stop - start, 0)][max(span.start - start, 0) :])
        )
        raise AdapterError(f"{name} holds NaN or infinity; use an earlier checkpoint")


def _is_finite(values: NDArray[Any]) -> bool:
    """Comparing the bits needs no temporary, and is as fast for 16-bit floats as for any."""
    width = values.itemsize
    infinity = int(np.array(np.inf, values.dtype).view(f"u{width}"))  # NaNs lie above it
    positive, negative = (int(values.view(f"{kind}{width}").max(initial=0)) for kind in "iu")
    return max(positive, negative - 2 ** (8 * width - 1)) < infinity
