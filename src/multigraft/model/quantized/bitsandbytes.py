"""Read the checkpoints of bitsandbytes: NF4, FP4 and LLM.int8.

The tensors say which modules are quantized and how, so the config's options are not needed.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.files.stored import DTYPES, StoredTensor
from multigraft.model.quantized.bitsandbytes_values import (
    TABLES,
    Floats,
    four_bit_format,
    four_bit_rows,
    int8_format,
    int8_rows,
)
from multigraft.model.quantized.tensor import EncodedTensor, SomeRows, Tensors
from multigraft.model.quantized.values import Quantized

FLOAT_DTYPES = {dtype.name: dtype for dtype in DTYPES.values()}
_STATE = ".quant_state.bitsandbytes__"
_MAX_STATE_BYTES = 2**12
_MAX_BLOCK = 2**16
# FSDP needs all parameters in one dtype, so `quant_storage` may pass the bytes off as another.
_STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}
_SINGLE_EXPERT = re.compile(r"(.+\.experts)\.(gate_up|down)_projs\.(\d+)\.(weight|bias)", re.DOTALL)


def decode(_: Mapping[str, Any], stored: dict[str, StoredTensor]) -> Tensors:
    rest, found = dict(stored), Tensors()
    for name, tensor in stored.items():
        if name not in rest:
            continue
        if _STATE in name:
            weight = name.rpartition(_STATE)[0]
            packed = _four_bit(weight, rest.pop(name), rest)
            # Only gpt-oss has stacks with biases, and it holds their matrices transposed.
            is_transposed = len(packed.shape) == 3 and f"{weight}_bias" in stored
            found[weight] = _Transposed.of(packed) if is_transposed else packed
        elif name.endswith(".SCB"):
            module = name.removesuffix(".SCB")
            found[f"{module}.weight"] = _int8(module, tensor, rest)
    for tensor in rest.values():
        if tensor.dtype in ("U8", "I8"):
            raise _damaged(tensor, "is quantized, and its quant_state or SCB is missing")
    return _with_usual_names({**rest, **found})


class _Nested(NamedTuple):
    """The second level of double quantization."""

    absmax: StoredTensor
    levels: StoredTensor
    block: int
    mean: float


@dataclass(frozen=True, eq=False)
class RoundedTensor(EncodedTensor):
    """bitsandbytes dequantizes to the dtype that it quantized from."""

    dtype: str

    def read_floats(self, rows: range) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            return super().read_floats(rows).astype(FLOAT_DTYPES[self.dtype], copy=False)


@dataclass(frozen=True, eq=False)
class _FourBit(RoundedTensor):
    packed: StoredTensor  # bytes, each with its first code in the high bits
    absmax: StoredTensor
    block: int
    nested: _Nested | None

    def read_quantized(self, rows: range) -> Quantized:
        assert self.format
        start, stop = rows.start * self.shape[-1], rows.stop * self.shape[-1]
        pairs = _covering(self.packed, start, stop, 2).astype("<u2")
        codes = ((pairs >> 4) | ((pairs & 15) << 8)).view(np.uint8)[start % 2 :][: stop - start]
        scales = self._scales(start, stop)
        codes = codes.reshape(len(rows), -1)
        return four_bit_rows(self.format, codes, scales, self.block, start % self.block)

    def _scales(self, start: int, stop: int) -> Floats:
        own = _covering(self.absmax, start, stop, self.block)
        if not (nested := self.nested):
            return own.astype(np.float32)
        factors = _covering(nested.absmax, start, stop, self.block * nested.block)
        factors = factors.astype(np.float32).repeat(nested.block)
        factors = factors[start // self.block % nested.block :][: own.size]
        levels: Floats = nested.levels.read().astype(np.float32)[own]
        with np.errstate(all="ignore"):
            levels *= factors
            return levels + np.float32(nested.mean)


@dataclass(frozen=True, eq=False)
class _Transposed(EncodedTensor):
    """A stack whose blocks run along the outputs, which no kernel takes."""

    stack: _FourBit

    @classmethod
    def of(cls, stack: _FourBit) -> "_Transposed":
        count, inputs, outputs = stack.shape
        return cls(stack.file, stack.name, (count, outputs, inputs), None, stack)

    def read_floats(self, rows: range) -> NDArray[Any]:
        _, outputs, inputs = self.shape
        parts = []
        for index in range(rows.start // outputs, -(-rows.stop // outputs)):
            matrix = self.stack.read_quantized(range(index * inputs, (index + 1) * inputs))
            start, stop = (max(end - index * outputs, 0) for end in (rows.start, rows.stop))
            size = matrix.format.group
            first, last = start // size, -(-stop // size)
            codes, scales = (
                matrix.codes[:, first * size : last * size],
                matrix.scales[:, first:last],
            )
            values = replace(matrix, codes=codes, scales=scales).dequantize()
            parts.append(values.T[start % size :][: stop - start])
        with np.errstate(over="ignore"):
            return np.concatenate(parts).astype(FLOAT_DTYPES[self.stack.dtype])


@dataclass(frozen=True, eq=False)
class _Int8(EncodedTensor):
    levels: StoredTensor
    absmax: StoredTensor

    def read_quantized(self, rows: range) -> Quantized:
        parts = (each.part(rows.start, len(rows)).read() for each in (self.levels, self.absmax))
        return int8_rows(*parts)


def _four_bit(name: str, described: StoredTensor, rest: dict[str, StoredTensor]) -> _FourBit:
    """Take a weight's tensors out of `rest`."""
    state = _State(described)
    shape, block = state.shape(), state.block("blocksize")
    quant_type, dtype = state.choice("quant_type", TABLES), state.choice("dtype", FLOAT_DTYPES)
    size = math.prod(shape)
    blocks, nested = -(-size // block), None
    rest.pop(f"{name}.quant_map", None)  # The library, too, takes the table from the type.

    def take(ending: str, dtypes: Mapping[str, object], count: int) -> StoredTensor:
        return _flat(_take(rest, name + ending, described), dtypes, count)

    if "nested_offset" in state.values or f"{name}.nested_absmax" in rest:
        nested_block = state.block("nested_blocksize")
        factors = take(".nested_absmax", DTYPES, -(-blocks // nested_block))
        nested = _Nested(
            factors, take(".nested_quant_map", DTYPES, 256), nested_block, state.mean()
        )
    absmax = take(".absmax", {"U8": None} if nested else DTYPES, blocks)
    width = _STORAGE_BYTES.get(rest[name].dtype, 1) if name in rest else 1
    packed = take("", _STORAGE_BYTES, -(-size // (2 * width)))
    packed = replace(packed, dtype="U8", shape=(packed.shape[0] * width,))
    form = four_bit_format(quant_type, block, shape[-1])
    return _FourBit(packed.file, name, shape, form, dtype, packed, absmax, block, nested)


class _State:
    """A weight's `quant_state`, which is JSON in a tensor of bytes."""

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor = tensor
        if tensor.dtype != "U8" or len(tensor.shape) != 1 or tensor.shape[0] > _MAX_STATE_BYTES:
            raise _damaged(tensor, f"is {tensor.dtype} of shape {tensor.shape}, not a short text")
        try:
            self.values = json.loads(tensor.read().tobytes())
        except (ValueError, RecursionError) as error:
            raise _damaged(tensor, f"is not valid JSON ({error})") from error
        if not isinstance(self.values, dict):
            raise _damaged(tensor, "is not a JSON object")

    def shape(self) -> tuple[int, ...]:
        shape = self.values.get("shape")
        if not isinstance(shape, list) or not shape or not all(map(_is_count, shape)):
            raise self._bad("shape", "a list of sizes")
        return tuple(shape)

    def block(self, key: str) -> int:
        if not _is_count(size := self.values.get(key)) or size > _MAX_BLOCK:
            raise self._bad(key, f"an integer from 1 to {_MAX_BLOCK}")
        return int(size)

    def choice(self, key: str, choices: Mapping[str, object]) -> str:
        if not isinstance(value := self.values.get(key), str) or value not in choices:
            raise self._bad(key, " or ".join(choices))
        return value

    def mean(self) -> float:
        mean = self.values.get("nested_offset")
        if type(mean) not in (int, float) or not abs(mean) <= float(np.finfo(np.float32).max):
            raise self._bad("nested_offset", "a finite number")
        return float(mean)

    def _bad(self, key: str, expected: str) -> ModelError:
        return _damaged(self._tensor, f"has the {key} {self.values.get(key)!r:.80}, not {expected}")


def _int8(module: str, absmax: StoredTensor, rest: dict[str, StoredTensor]) -> _Int8:
    levels, layout = _take(rest, f"{module}.weight", absmax), f"{module}.weight_format"
    if levels.dtype != "I8" or len(levels.shape) != 2 or not all(levels.shape):
        raise _damaged(levels, f"is {levels.dtype} of shape {levels.shape}, not a matrix of I8")
    if layout in rest and _flat(rest.pop(layout), _STORAGE_BYTES, 1).read().any():
        raise ModelError(
            f"{levels.file.path}: {layout} says that bitsandbytes tiled the weight for one kind of "
            "GPU, which is not supported; load the model in transformers and save it again"
        )
    absmax = _flat(rest.pop(absmax.name), DTYPES, levels.shape[0])
    form = int8_format(levels.shape[1])
    return _Int8(levels.file, levels.name, levels.shape, form, levels, absmax)


def _with_usual_names(tensors: Tensors) -> Tensors:
    """To quantize gpt-oss, Unsloth makes a linear layer of its router and of each expert."""
    named = Tensors()
    for name, tensor in tensors.items():
        if not (match := _SINGLE_EXPERT.fullmatch(name)) or not tensor.shape:
            named[name.replace(".router.linear.", ".router.")] = tensor
            continue
        experts, kind, index, ending = match.groups()
        parts = kind.split("_")  # The gate and up take the outputs in turns.
        for place, part in enumerate(parts):
            rows = range(place, tensor.shape[0], len(parts))
            named[f"{experts}.{index}.{part}_proj.{ending}"] = _some_rows(tensor, rows)
    return named


def _some_rows(tensor: StoredTensor | EncodedTensor, rows: range) -> StoredTensor | EncodedTensor:
    if isinstance(tensor, EncodedTensor):
        return SomeRows.of(tensor, rows)
    if tensor.dtype not in DTYPES:
        raise _damaged(tensor, f"is {tensor.dtype}")
    stack = replace(tensor, shape=(1, *tensor.shape), strides=(0, *tensor.strides))
    return stack.rows(0, rows.start, len(rows), rows.step)


def _take(rest: dict[str, StoredTensor], name: str, namer: StoredTensor) -> StoredTensor:
    if name not in rest:
        raise _damaged(namer, f"calls for {name}, which is missing")
    return rest.pop(name)


def _flat(tensor: StoredTensor, dtypes: Mapping[str, object], count: int) -> StoredTensor:
    if tensor.dtype not in dtypes or math.prod(tensor.shape) != count:
        wanted = f"{count} values of {' or '.join(dtypes)}"
        raise _damaged(tensor, f"is {tensor.dtype} of shape {tensor.shape}, not {wanted}")
    return replace(tensor, shape=(count,), strides=(1,))


def _covering(tensor: StoredTensor, start: int, stop: int, each: int) -> NDArray[Any]:
    """The items, one for `each` weights, that cover the weights from `start` to `stop`."""
    return tensor.part(start // each, -(-stop // each) - start // each).read()


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 2**32


def _damaged(tensor: StoredTensor, problem: str) -> ModelError:
    return ModelError(
        f"{tensor.file.path}: {tensor.name} {problem}; the bitsandbytes checkpoint is damaged, so "
        "download it again, or use its 16-bit base with quantization='bitsandbytes'"
    )
