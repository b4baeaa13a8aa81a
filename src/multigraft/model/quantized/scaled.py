"""Read the modules of compressed-tensors, FP8, MXFP4 and ModelOpt, which store rows of codes.

They differ in the endings of their parts' names, and a module's dtypes tell its kind.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from multigraft.model.files.stored import DTYPES, StoredTensor
from multigraft.model.quantized import packing
from multigraft.model.quantized.packing import SCALE_DTYPES, ceil_div, expect, fault, take
from multigraft.model.quantized.scaled_tensor import (
    BYTE_SCALES,
    ScaledTensor,
    StackedTensor,
    zero_points,
)
from multigraft.model.quantized.tensor import EncodedTensor, Tensors
from multigraft.model.quantized.values import Format

_E2M1 = np.array([sign * level for sign in (1, -1) for level in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_SCALES = "_scale", "_scale_inv", "_scales", "_weight_scale"  # Each of them multiplies.
_SCALE_DTYPES: Mapping[str, packing.ScaleDtype] = {
    **SCALE_DTYPES,
    "U8": "bfloat16",
    "F8_E8M0": "bfloat16",
    "F8_E4M3": "float16",
}
_CODES = re.compile(r"(.*(?:\.weight|_proj))(_packed|_blocks)?", re.DOTALL)
_MAX_EXPERTS = 2**16


@dataclass(frozen=True)
class _Declared:
    """The sizes that a config names, for any of its modules, and its kind of activations."""

    bits: frozenset[int]
    heights: frozenset[int]
    groups: frozenset[int]
    has_fp8_inputs: bool


def decode(options: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> Tensors:
    tensors: dict[str, Any] = dict(stored)
    declared = _declared(options)
    for name, codes in stored.items():
        match = _CODES.fullmatch(name)
        if match and (match[2] or codes.dtype not in DTYPES):
            if match[2] and match[1] in tensors:
                raise fault(codes, "is stored beside a weight of the same module; keep one")
            del tensors[name]
            tensors[match[1]] = _module(match[1], codes, tensors, declared)
    return tensors


def config_groups(options: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if isinstance(groups := options.get("config_groups"), dict):
        yield from (group for group in groups.values() if isinstance(group, dict))


def _declared(options: Mapping[str, Any]) -> _Declared:
    rules = [options, *(group.get("weights") for group in config_groups(options))]
    tables = [rule for rule in rules if isinstance(rule, Mapping)]
    keys = "block_structure", "weight_block_size", "group_size"
    values = [table.get(key) for table in tables for key in keys]
    blocks = [value for value in values if isinstance(value, list) and len(value) == 2]
    integers = (table.get("num_bits") for table in tables if table.get("type", "int") == "int")
    return _Declared(
        packing.sizes(integers) & frozenset(range(1, 9)),
        packing.sizes(block[0] for block in blocks),
        packing.sizes([*values, *(block[1] for block in blocks)]),
        _has_fp8_inputs(options),
    )


def _has_fp8_inputs(options: Mapping[str, Any]) -> bool:
    """Whether the config gives FP8 activations to every module that has FP8 weights."""

    def is_fp8(rule: object) -> bool:
        return isinstance(rule, Mapping) and (rule.get("type"), rule.get("num_bits")) == (
            "float",
            8,
        )

    if groups := [group for group in config_groups(options) if is_fp8(group.get("weights"))]:
        return all(is_fp8(group.get("input_activations")) for group in groups)
    return (
        options.get("activation_scheme") in ("static", "dynamic")
        or options.get("quant_method") == "fbgemm_fp8"
        or str(options.get("quant_algo")).lower() in ("fp8", "fp8_per_channel_per_token")
    )


def _module(
    name: str, codes: StoredTensor, tensors: dict[str, Any], declared: _Declared
) -> EncodedTensor:
    expect(codes, ("F8_E4M3", "I8", "U8", "I32"))
    if codes.name.endswith("_blocks"):  # (experts, outputs, groups, bytes)
        experts, outputs, groups, _ = expect(codes, ["U8"], (None, None, None, 16)).shape
        codes = _reshaped(codes, (experts, outputs, 16 * groups))
    if len(codes.shape) not in (2, 3) or math.prod(codes.shape[:-2]) > _MAX_EXPERTS:
        raise fault(codes, f"has shape {codes.shape}; expected a matrix or a stack of experts")
    ending = next((ending for ending in _SCALES if name + ending in tensors), _SCALES[0])
    scales = _grid(expect(take(tensors, name + ending, codes), _SCALE_DTYPES), codes)
    bits, inputs = _bits_and_inputs(name, codes, tensors, declared)
    (*stack, outputs, _), (blocks, groups) = codes.shape, scales.shape[-2:]
    order, factors = None, _global_scales(name, codes, scales, tensors)
    if codes.dtype == "U8":
        group = 16 if scales.dtype == "F8_E4M3" else 32  # NVFP4 or MXFP4
        expect(scales, BYTE_SCALES, (*stack, outputs, ceil_div(inputs, group)))
    elif found := packing.input_order(tensors.pop(f"{name}_g_idx", None), inputs, groups):
        order, group = packing.unless_sorted(found[0]), found[1]
    else:
        is_microscaled = scales.dtype in BYTE_SCALES and not declared.groups  # MXFP8
        group = packing.group_size(
            scales, inputs, groups, [32] if is_microscaled else declared.groups
        )
    height = packing.group_size(scales, outputs, blocks, declared.heights)
    zeros = _zeros(tensors.pop(f"{name}_zero_point", None), codes, scales, bits)
    held = packing.held_bits(bits), group, _SCALE_DTYPES[scales.dtype]
    is_fp8 = codes.dtype == "F8_E4M3"
    form = Format(*held, "zero_points" if zeros else None, is_fp8=is_fp8)
    form = replace(form, has_fp8_inputs=is_fp8 and declared.has_fp8_inputs)

    def matrix(index: int) -> ScaledTensor:
        def own(part: StoredTensor) -> StoredTensor:
            return part.rows(index, 0, part.shape[1]) if stack else part

        table = tuple((_E2M1 * factors[index]).tolist()) if factors else None
        return ScaledTensor(
            codes.file,
            codes.name,
            (outputs, inputs),
            replace(form, table=table),
            bits,
            own(codes),
            own(scales),
            height,
            zeros and own(zeros),
            order,
            range(outputs),
        )

    if not stack:
        return matrix(0)
    matrices = tuple(map(matrix, range(stack[0])))
    return StackedTensor(codes.file, codes.name, (*stack, outputs, inputs), None, matrices)


def _bits_and_inputs(
    name: str, codes: StoredTensor, tensors: dict[str, Any], declared: _Declared
) -> tuple[int, int]:
    width = codes.shape[-1]
    if codes.dtype != "I32":
        tensors.pop(f"{name}_shape", None)
        return (4, 2 * width) if codes.dtype == "U8" else (8, width)
    shape = expect(take(tensors, f"{name}_shape", codes), ("I64", "I32"))
    inputs = int(shape.read().flat[-1])
    fitting = [bits for bits in declared.bits if ceil_div(inputs * bits, 32) == width]
    if len(fitting) != 1:
        raise fault(
            codes,
            f"has {width} words for {inputs} inputs; the config's num_bits "
            f"{sorted(declared.bits)} must have exactly one that fits",
        )
    return fitting[0], inputs


def _grid(part: StoredTensor, codes: StoredTensor) -> StoredTensor:
    """Scales or zero points with the axes of the codes, of which writers drop some."""
    (*stack, outputs, _), size = codes.shape, math.prod(part.shape)
    if len(part.shape) == len(codes.shape) and list(part.shape[:-2]) == stack:
        return part
    if size == 1:
        return replace(part, shape=(*stack, 1, 1), strides=(0,) * len(codes.shape))
    each, rest = divmod(size, math.prod(stack))
    if not rest and len(part.shape) < len(codes.shape):
        if each % outputs == 0:
            return _reshaped(part, (*stack, outputs, each // outputs))
        if stack and each <= 2:  # An expert's gate and up may have a scale each.
            return _reshaped(part, (*stack, each, 1))
    raise fault(part, f"has shape {part.shape}, which does not fit codes of shape {codes.shape}")


def _zeros(
    zeros: StoredTensor | None, codes: StoredTensor, scales: StoredTensor, bits: int
) -> StoredTensor | None:
    """The zero points, unless they are those of symmetric codes."""
    if not zeros:
        return None
    expect(zeros, ("I8", "I32", "F8_E4M3", *DTYPES))
    if codes.dtype not in ("I8", "I32") or zeros.dtype not in ("I8", "I32"):
        if zeros.read().astype(np.float32).any():
            raise fault(zeros, "is not zero, which is supported only for integers")
        return None
    *stack, blocks, groups = scales.shape
    height = blocks if zeros.dtype == "I8" else ceil_div(blocks * bits, 32)
    zeros = expect(_grid(zeros, codes), ("I8", "I32"), (*stack, height, groups))
    each = [zeros.rows(index, 0, height) for index in range(stack[0])] if stack else [zeros]
    middle = 2 ** (bits - 1)
    is_symmetric = all((zero_points(one, bits, range(blocks)) == middle).all() for one in each)
    return None if is_symmetric else zeros


def _global_scales(
    name: str, codes: StoredTensor, scales: StoredTensor, tensors: dict[str, Any]
) -> list[float]:
    """What multiplies the levels of each matrix, if its codes are FP4."""
    count = math.prod(codes.shape[:-2])
    if codes.dtype != "U8" or scales.dtype != "F8_E4M3":
        return [1.0] * count * (codes.dtype == "U8")
    # compressed-tensors divides by its global scale, and ModelOpt multiplies.
    multiplies = f"{name}_scale_2" in tensors
    part = take(tensors, name + ("_scale_2" if multiplies else "_global_scale"), codes)
    values = _grid(expect(part, DTYPES), codes).read().astype(np.float64).reshape(count, -1)
    if not ((values > 1e-36) & (values < 1e36) & (values == values[:, :1])).all():
        raise fault(part, "must be one positive number for each matrix")
    return [float(value if multiplies else 1 / value) for value in values[:, 0]]


def _reshaped(part: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    def strides(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    axes = zip(part.shape, part.strides, strides(part.shape), strict=True)
    if any(size > 1 and stride != wanted for size, stride, wanted in axes):
        raise fault(part, "is not contiguous; save the model as safetensors")
    return replace(part, shape=shape, strides=strides(shape))
