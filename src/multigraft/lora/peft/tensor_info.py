"""The name, dtype and shape of each of an adapter's tensors, whichever format holds them."""

import math
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from multigraft.errors import AdapterError
from multigraft.lora.peft.quantized_copies import quantized_copies
from multigraft.lora.trainers.view import GgufView, Reshaped, View
from multigraft.model.files.safetensors_header import HeaderEntry
from multigraft.model.files.stored import DTYPES

_MAX_NAME_CHARS = 512  # The time to parse a name can grow with the square of its length.


class TensorInfo(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    size: int  # in values
    view: View | GgufView | Reshaped | None = None  # If there is a view, `shape` is the view's.
    gap: int = 0  # the bytes before it in the file that are not read


Named = tuple[str, TensorInfo]  # The name is a path from the root of the bare model.


def tensor_info(name: str, dtype: str, shape: tuple[int, ...]) -> TensorInfo:
    if len(name) > _MAX_NAME_CHARS or not name.isprintable():
        raise AdapterError(
            f"a tensor is named {reprlib.repr(name)}; "
            f"expected at most {_MAX_NAME_CHARS} printable characters"
        )
    if dtype not in DTYPES:
        raise AdapterError(f"{name} is {dtype!r}; expected one of {', '.join(DTYPES)}")
    return TensorInfo(name, DTYPES[dtype], shape, math.prod(shape))


def header_infos(entries: Sequence[HeaderEntry]) -> Iterator[TensorInfo]:
    """The tensors to read, of those that lie end to end in a file."""
    copies = quantized_copies({entry.name: entry.dtype in DTYPES for entry in entries})
    end = entries[0].start if entries else 0
    for name, dtype, shape, start in entries:
        if name not in copies:
            info = tensor_info(name, dtype, shape)
            yield info._replace(gap=start - end) if start > end else info
            end = start + info.size * info.dtype.itemsize


def file_error(damage: str) -> AdapterError:
    """An error about the weights' file, whose path `errors_about` puts in front."""
    return AdapterError(f"it {damage}")
