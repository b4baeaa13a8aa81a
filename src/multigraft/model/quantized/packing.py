"""What the readers of packed safetensors share: fields of bits, groups, and checks of a part."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.files.stored import StoredTensor

ScaleDtype = Literal["float16", "bfloat16", "float32"]
SCALE_DTYPES: Mapping[str, ScaleDtype] = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def unpack(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` fields of each row, which are counted from its lowest bit."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data[:, :count]
    if bits == 4:
        pairs = data.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)[:, :count]
    # Each `bits` bytes hold eight fields.
    runs = np.pad(data, ((0, 0), (0, -data.shape[1] % bits))).reshape(len(data), -1, bits)
    fields = np.empty((*runs.shape[:2], 8), np.uint8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        fields[..., place] = runs[..., byte] >> shift
        if shift + bits > 8:
            fields[..., place] |= runs[..., byte + 1] << 8 - shift
    fields &= 2**bits - 1
    return fields.reshape(len(data), -1)[:, :count]


def held_bits(bits: int) -> Literal[4, 5, 6, 8]:
    """The narrowest width of `Format` that holds these codes."""
    return 4 if bits <= 4 else 5 if bits == 5 else 6 if bits == 6 else 8


def recentred(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Codes, or their zero points, with the same levels in `held_bits`."""
    shift = 2 ** (held_bits(bits) - 1) - 2 ** (bits - 1)
    return np.ascontiguousarray(codes + np.uint8(shift) if shift else codes)


def sizes(values: Iterable[object]) -> frozenset[int]:
    """The positive integers among a config's values."""
    return frozenset(value for value in values if type(value) is int and value > 0)


def group_size(scales: StoredTensor, length: int, count: int, declared: Collection[int]) -> int:
    """How many of `length` inputs or outputs share each of `count` scales.

    A config's rules for single modules are patterns, and are not run: of the sizes that it names,
    a module has the one that fits its tensors.
    """
    if count in (1, length):
        return length // count
    fitting = [size for size in declared if ceil_div(length, size) == count]
    if not declared and length % count == 0:
        return length // count
    if len(fitting) != 1:
        raise fault(
            scales,
            f"has {count} scales for {length} values; the config's group or block sizes "
            f"{sorted(declared)} must have exactly one that fits",
        )
    return fitting[0]


def input_order(
    g_idx: StoredTensor | None, inputs: int, groups: int
) -> tuple[NDArray[np.int32], int] | None:
    """The inputs sorted by group and the size of a group, if `g_idx` gives each input's."""
    if not g_idx or g_idx.shape == (0,):
        return None
    indices = expect(g_idx, ("I32", "I64", "I16"), (inputs,)).read()
    if indices.min() == indices.max() <= 0:  # Writers leave it so if the inputs are in order.
        return None
    order, group = np.argsort(indices, kind="stable"), int(np.count_nonzero(indices == 0))
    is_even = group and np.array_equal(indices[order], np.arange(inputs) // group)
    if not is_even or ceil_div(inputs, group) != groups:
        raise fault(g_idx, f"does not deal {inputs} inputs evenly into {groups} groups")
    return order.astype(np.int32), group


def unless_sorted(order: NDArray[np.int32]) -> NDArray[np.int32] | None:
    return None if np.array_equal(order, np.arange(len(order))) else order


def take(tensors: dict[str, Any], name: str, beside: StoredTensor) -> StoredTensor:
    """Remove a part that a quantized module must have."""
    if not isinstance(part := tensors.pop(name, None), StoredTensor):
        raise fault(beside, f"is quantized, and the checkpoint lacks its {name}")
    return part


def expect(
    part: StoredTensor, dtypes: Collection[str], shape: tuple[int | None, ...] | None = None
) -> StoredTensor:
    """In `shape`, None stands for any size. No part is empty."""
    if part.dtype not in dtypes:
        raise fault(part, f"is {part.dtype}; expected {' or '.join(dtypes)}")
    shape = (None,) * len(part.shape) if shape is None else shape
    pairs = zip(part.shape, shape, strict=False)
    if len(part.shape) != len(shape) or not all(n and n == (size or n) for n, size in pairs):
        wanted = ", ".join(str(size or "n") for size in shape)
        raise fault(part, f"has shape {part.shape}; its module calls for ({wanted})")
    return part


def fault(part: StoredTensor, problem: str) -> ModelError:
    return ModelError(f"{part.file.path}: {part.name} {problem}")
