"""Hand an op list, its weights and its adapters to the native code."""

from collections.abc import Callable
from functools import cache
from typing import Any, assert_never

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from multigraft.backends.cpu import _native
from multigraft.model import ops


def exported(array: NDArray[Any]) -> NDArray[Any]:
    array = np.ascontiguousarray(array)
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array


def bind(
    model: _native.Model, program: ops.Program, read: Callable[[ops.Weight], NDArray[Any]]
) -> None:
    @cache
    def buffer(of: ops.Buffer) -> _native.Buffer:
        return model.buffer(of.width, of.narrow)

    @cache  # so that a tied head is packed once
    def matrix(weight: ops.Weight) -> _native.Matrix:
        return model.pack(exported(read(weight)))

    def vector(weight: ops.Weight | None) -> list[float]:
        return read(weight).astype(np.float32).tolist() if weight else []

    for op in program:
        match op:
            case ops.Embed(dst, tokens, positions):
                model.embed(buffer(dst), matrix(tokens), matrix(positions) if positions else None)
            case ops.Angles(dst, rotary):
                model.angles(buffer(dst), rotary.frequencies, rotary.magnitude)
            case ops.Norm(src, dst, weight, bias, eps, centred):
                model.norm(buffer(src), buffer(dst), vector(weight), vector(bias), eps, centred)
            case ops.Linear(src, dst, parts, accumulate):
                packed = [_native.Projection(matrix(p.weight), vector(p.bias)) for p in parts]
                model.linear(buffer(src), buffer(dst), packed, accumulate)
            case ops.Rope(qkv, angles, num_heads, head_size):
                model.rope(buffer(qkv), buffer(angles), num_heads, head_size)
            case ops.Attend(qkv, dst, _, num_heads, num_kv_heads, head_size, scale):
                model.attend(buffer(qkv), buffer(dst), num_heads, num_kv_heads, head_size, scale)
            case ops.Activate(src, dst, function):
                model.activate(buffer(src), buffer(dst), _native.Activation[function])
            case ops.Select(buffers):
                model.select([buffer(each) for each in buffers])
            case _:
                assert_never(op)
