"""Quantize a model as it loads, to the values that transformers gets from bitsandbytes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.api.options.quantization import Recipe
from multigraft.model.files.stored import DTYPES, StoredTensor
from multigraft.model.model import Model
from multigraft.model.operands import Projection, Weight
from multigraft.model.ops import Experts, Linear
from multigraft.model.quantized import bitsandbytes_values as bnb
from multigraft.model.quantized.bitsandbytes import FLOAT_DTYPES, RoundedTensor
from multigraft.model.quantized.tensor import EncodedTensor
from multigraft.model.quantized.values import Quantized

_BLOCK, _NESTED_BLOCK = 64, 256


def quantized_at_load(model: Model, recipe: Recipe, dtype: str) -> Model:
    """`dtype` is what the weights are cast to first, as in `from_pretrained`."""
    assert model.locate
    if dtype == "auto":
        dtype = str(model.settings.get("dtype") or model.settings.get("torch_dtype"))
    tensors: dict[Weight, EncodedTensor] = {}
    for part in _linear_layers(model):
        stored = model.locate(part.weight)
        if isinstance(stored, StoredTensor) and not _is_skipped(model, recipe, part, stored):
            source = stored.swapped() if part.weight.transposed else stored
            cast = dtype if dtype in FLOAT_DTYPES else DTYPES[stored.dtype].name
            tensors[part.weight] = _quantizing(source, recipe, cast)
    read = _Reader(model.read, {weight.name: tensor for weight, tensor in tensors.items()})
    return replace(model, read=read, quantized=tensors, recipe=recipe.to_json())


def _linear_layers(model: Model) -> Iterator[Projection]:
    """transformers quantizes only `nn.Linear` and `Conv1D`, which experts and routers are not."""
    routers = {op.router for op in model.program if isinstance(op, Experts)}
    for op in model.program:
        if isinstance(op, Linear):
            # Gemma 4's router holds a linear layer.
            yield from (p for p in op.parts if op.dst not in routers or p.module.endswith(".proj"))


def _is_skipped(model: Model, recipe: Recipe, part: Projection, stored: StoredTensor) -> bool:
    patterns = recipe.llm_int8_skip_modules
    if part.module == model.spec.names.head and (patterns is None or model.spec.tied_head):
        return True
    names = part.module, stored.name.removesuffix(".weight")
    return any(_matches(pattern, name) for pattern in patterns or () for name in names)


def _matches(pattern: str, module: str) -> bool:
    """A pattern names the end of a module's name, or the module or one that holds it."""
    stems = (module[: end.end()] for end in re.finditer(r"[^.]+|\.", module))
    return module.endswith(pattern) or any(re.fullmatch(pattern, stem) for stem in stems)


@dataclass(frozen=True)
class _Reader:
    """A class, since the processes of a GPU back end get it pickled."""

    read_stored: Callable[[Weight], NDArray[Any]]
    tensors: Mapping[str, EncodedTensor]

    def __call__(self, weight: Weight) -> NDArray[Any]:
        if not (tensor := self.tensors.get(weight.name)):
            return self.read_stored(weight)
        return tensor.read_floats(weight.rows) if weight.rows else tensor.read()


def _quantizing(source: StoredTensor, recipe: Recipe, dtype: str) -> EncodedTensor:
    place, inputs = (source.file, source.name, source.shape), source.shape[1]
    if recipe.load_in_8bit:
        return _Int8(*place, bnb.int8_format(inputs), source, dtype)
    form = bnb.four_bit_format(recipe.bnb_4bit_quant_type, _BLOCK, inputs)
    return _FourBit(*place, form, dtype, source, recipe)


@dataclass(frozen=True, eq=False)
class _FourBit(RoundedTensor):
    source: StoredTensor
    recipe: Recipe

    def read_quantized(self, rows: range) -> Quantized:
        assert self.format
        inputs = self.shape[1]
        step = _BLOCK // math.gcd(_BLOCK, inputs)  # the rows that hold whole blocks
        whole = range(rows.start // step * step, -(-rows.stop // step) * step)
        values = _read(self.source, whole, self.dtype).reshape(-1)
        with np.errstate(all="ignore"):
            scales = bnb.absmax(values, _BLOCK)
            codes = bnb.four_bit_codes(values, scales, _BLOCK, self.recipe.bnb_4bit_quant_type)
            if self.recipe.bnb_4bit_use_double_quant:
                mean, nested = self._nested
                blocks = whole.start * inputs // _BLOCK + np.arange(scales.size)
                scales = bnb.double_quantized(scales, mean, nested[blocks // _NESTED_BLOCK])
        made = bnb.four_bit_rows(self.format, codes.reshape(-1, inputs), scales, _BLOCK, 0)
        return made.take(slice(rows.start - whole.start, rows.stop - whole.start))

    @cached_property
    def _nested(self) -> tuple[np.float32, bnb.Floats]:
        """The mean is over the whole tensor, so it takes a pass of its own."""
        parts = (_read(self.source, rows, self.dtype).reshape(-1) for rows in self.parts())
        largest = np.concatenate([bnb.absmax(part, _BLOCK) for part in parts])
        mean = np.float32(largest.mean(dtype=np.float64))
        return mean, bnb.absmax(largest - mean, _NESTED_BLOCK)


@dataclass(frozen=True, eq=False)
class _Int8(EncodedTensor):
    source: StoredTensor
    dtype: str

    def read_quantized(self, rows: range) -> Quantized:
        with np.errstate(all="ignore"):
            values = _read(self.source, rows, self.dtype).astype(np.float16)  # as the library does
            largest = bnb.absmax(values.reshape(-1), self.shape[1])
            levels = np.rint(values * np.where(largest, 1 / largest * 127, 0)[:, None])
            return bnb.int8_rows(levels.astype(np.int8), largest)


def _read(source: StoredTensor, rows: range, dtype: str) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(source.part(rows.start, len(rows)).read(), FLOAT_DTYPES[dtype])
