"""List the tensors in a file of weights, so that each can be read alone."""

import math
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.files.damage import COPY_AGAIN, describe_damage
from multigraft.model.files.safetensors_header import parse_header, read_header
from multigraft.model.files.weight_file import WeightFile
from multigraft.model.operands import rows_per_part

# In the order in which safetensors writes them.
DTYPES: Mapping[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
}
# Quantized checkpoints also hold these.
_ALL_DTYPES: Mapping[str, np.dtype[Any]] = {
    **DTYPES,
    **{f"{kind.upper()}{8 * n}": np.dtype(f"{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(np.uint8),  # as its exponents
}
_TORCH_DTYPES = {
    f"torch.{dtype.name}": name for name, dtype in _ALL_DTYPES.items() if name != "F8_E8M0"
}
_COMPARED_VALUES = 2**22
_MAX_SWELLING = 16  # Trained weights hardly compress.


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's place and layout in its file."""

    file: WeightFile
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in values
    start: int  # in bytes
    in_memory: NDArray[np.uint8] | None = None  # read in place of the file

    @property
    def location(self) -> tuple[object, ...]:
        """A value that is equal for two names of one tensor."""
        address = self.in_memory is not None and self.in_memory.ctypes.data
        return self.file, self.start, self.strides, address

    def rows(self, index: int, first: int, count: int, step: int = 1) -> Self:
        """`tensor[index, first::step][:count]`"""
        values = index * self.strides[0] + first * self.strides[1]
        start = self.start + values * _ALL_DTYPES[self.dtype].itemsize
        strides = step * self.strides[1], *self.strides[2:]
        return replace(self, shape=(count, *self.shape[2:]), strides=strides, start=start)

    def swapped(self) -> Self:
        """The tensor with its last two axes exchanged."""
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def equals(self, other: Self) -> bool:
        """Whether the values are equal, in any dtypes. Rows are read a part at a time."""
        if self.shape != other.shape or not {self.dtype, other.dtype} <= DTYPES.keys():
            return False
        if self.location == other.location:
            return True
        count = max(_COMPARED_VALUES // math.prod(self.shape[1:]), 1)
        return all(
            np.array_equal(self._floats(first, count), other._floats(first, count))
            for first in range(0, self.shape[0], count)
        )

    def _floats(self, first: int, count: int) -> NDArray[np.float32]:
        return self.part(first, count).read().astype(np.float32, copy=False)

    def part(self, first: int, count: int) -> Self:
        """`tensor[first : first + count]`"""
        start = self.start + first * self.strides[0] * _ALL_DTYPES[self.dtype].itemsize
        shape = min(count, self.shape[0] - first), *self.shape[1:]
        return replace(self, shape=shape, start=start)

    def read(self) -> NDArray[Any]:
        dtype = _ALL_DTYPES[self.dtype]
        strides = [stride * dtype.itemsize for stride in self.strides]
        span = dtype.itemsize + sum((n - 1) * s for n, s in zip(self.shape, strides, strict=True))
        if self.in_memory is None:
            step = rows_per_part(self.shape) * max(math.prod(self.shape[1:]), 1) * dtype.itemsize
            data = self.file.read(self.start, max(span, 0), step)  # Empty axes count below zero.
        elif (data := self.in_memory[self.start : self.start + span].copy()).size < span:
            raise ModelError(f"{self.file.path} ends inside {self.name}; {COPY_AGAIN}")
        return np.ndarray(self.shape, dtype, data, strides=strides)


def list_safetensors(path: Path) -> Iterator[StoredTensor]:
    def error(damage: str) -> ModelError:
        return ModelError(f"{path} {damage}")

    with _explaining_errors(path, OSError):
        file = WeightFile(path)
        with path.open("rb") as opened:
            entries = parse_header(read_header(opened, error), error)
    for name, dtype, shape, start in entries:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        yield StoredTensor(file, name, dtype, shape, strides, start)


def list_pickled(path: Path) -> Iterator[StoredTensor]:
    """List the tensors in a file of `torch.save`. No code in the file runs."""
    import torch

    with _explaining_errors(path, Exception):  # Unpickling raises errors of many kinds.
        file, in_place = WeightFile(path), _is_plain_zip(path)
        try:
            state = torch.load(path, "meta" if in_place else "cpu", weights_only=True)
        except pickle.UnpicklingError:
            # PyTorch's message advises running the file's code.
            damage = describe_damage(path) or (
                "is damaged or holds objects other than tensors, which are not read because they "
                "could run code; save the model with save_pretrained"
            )
            raise ModelError(f"{path} {damage}") from None
    if not isinstance(state, dict):
        raise ModelError(f"{path} holds a {type(state).__name__}; expected tensors by name")
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            continue
        storage: Any = tensor.untyped_storage()
        start, in_memory = int(tensor.storage_offset()) * tensor.element_size(), None
        if in_place:
            start += storage._checkpoint_offset
        else:
            in_memory = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        dtype = _TORCH_DTYPES.get(str(tensor.dtype), str(tensor.dtype))
        yield StoredTensor(
            file, str(name), dtype, tuple(tensor.shape), tensor.stride(), start, in_memory
        )


def _is_plain_zip(path: Path) -> bool:
    """Whether the file is an uncompressed zip, as since PyTorch 1.6. Others are read whole."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return False
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    size, claimed = path.stat().st_size, sum(each.file_size for each in members)
    if claimed > _MAX_SWELLING * max(size, 2**20):
        raise ModelError(
            f"{path} has {size} bytes and would unpack to {claimed} bytes, over {_MAX_SWELLING} "
            "times as many; save it again without compression"
        )
    return all(each.compress_type == zipfile.ZIP_STORED for each in members)


@contextmanager
def _explaining_errors(path: Path, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except kind as error:
        damage = describe_damage(path) or (
            f"is missing, cut short or damaged ({error}); {COPY_AGAIN}"
        )
        raise ModelError(f"{path} {damage}") from error
