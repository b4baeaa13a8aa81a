"""Read GPTQ's and AWQ's modules, which store (inputs, outputs) as `qweight`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from multigraft.model.files.stored import StoredTensor
from multigraft.model.quantized import packing
from multigraft.model.quantized.packing import SCALE_DTYPES, ceil_div, expect, fault, take
from multigraft.model.quantized.tensor import EncodedTensor, Tensors, reading
from multigraft.model.quantized.values import Format, Quantized

Packing = Literal["gptq", "gptq_v2", "awq"]
BITS = 2, 3, 4, 8
_AWQ_SHIFTS = 0, 16, 4, 20, 8, 24, 12, 28  # where a word has each of its eight outputs
_STRIP = 16  # words in a cache line


@dataclass(frozen=True, eq=False)
class ColumnTensor(EncodedTensor):
    format: Format
    packing: Packing
    bits: int
    words: StoredTensor
    scales: StoredTensor  # (groups, outputs)
    zeros: StoredTensor
    order: NDArray[np.int32] | None

    def read_quantized(self, rows: range) -> Quantized:
        if getattr(reading, "tensor", None) is not self:
            vars(reading).clear()
            zeros = _zero_points(self.zeros, self.packing, self.bits, self.shape[0])
            reading.arrays, reading.tensor = (self.words.read(), self.scales.read(), zeros), self
        (words, scales, zeros), own = reading.arrays, slice(rows.start, rows.stop)
        if rows.stop >= self.shape[0]:
            vars(reading).clear()
        if self.packing == "awq":
            codes = _awq_rows(words, rows)
        else:
            codes = packing.unpack(_transposed(words[:, own]), self.bits, self.shape[1])
        if self.order is not None:
            codes = codes.take(self.order, axis=1)
        return Quantized(
            self.format,
            packing.recentred(codes, self.bits),
            np.ascontiguousarray(scales[:, own].T),
            packing.recentred(zeros[own], self.bits) if self.format.offsets else None,
            order=self.order,
        )


def decode(
    kind: Packing, options: Mapping[str, Any], stored: Mapping[str, StoredTensor]
) -> Tensors:
    tensors: dict[str, Any] = dict(stored)
    tables = (options.get(key) for key in ("dynamic", "extra_config"))
    rules = [rule for table in tables if isinstance(table, dict) for rule in table.values()]
    rules = [options, *(rule for rule in rules if isinstance(rule, dict))]
    groups = packing.sizes(rule.get(k) for rule in rules for k in ("group_size", "q_group_size"))
    for name, words in stored.items():
        if name.endswith(".act.scales"):
            raise fault(words, "is AWQ's scaling of an activation, which is not supported")
        if name.endswith(".qweight"):
            module = name.removesuffix(".qweight")
            if f"{module}.weight" in stored:
                raise fault(words, "is stored beside a weight of the same module; keep one")
            tensors[f"{module}.weight"] = _module(kind, options, groups, module, tensors)
    return tensors


def _module(
    kind: Packing,
    options: Mapping[str, Any],
    declared: frozenset[int],
    module: str,
    tensors: dict[str, Any],
) -> ColumnTensor:
    words = expect(tensors.pop(f"{module}.qweight"), ["I32"], (None, None))
    outputs = words.shape[1] * (8 if kind == "awq" else 1)
    scales = expect(take(tensors, f"{module}.scales", words), SCALE_DTYPES, (None, outputs))
    groups, g_idx = scales.shape[0], tensors.pop(f"{module}.g_idx", None)
    zeros = expect(take(tensors, f"{module}.qzeros", words), ["I32"], (groups, None))
    if kind == "awq":
        bits, inputs = 4, words.shape[0]
        expect(zeros, ["I32"], (groups, words.shape[1]))
    else:
        bits, inputs = _bits_and_inputs(words, zeros, g_idx, options.get("bits"))
    order = None
    if found := packing.input_order(g_idx, inputs, groups):
        order, group = packing.unless_sorted(found[0]), found[1]
    elif not g_idx and groups > 1 and options.get("desc_act") and not options.get("static_groups"):
        raise fault(words, "has activation order (desc_act), and the checkpoint lacks its g_idx")
    else:
        group = packing.group_size(scales, inputs, groups, declared)
    points, middle = _zero_points(zeros, kind, bits, outputs), 2 ** (bits - 1)
    # A file that has `sym` needs no zero points, so some have those of the format's other version.
    slack = options.get("sym") is True and kind != "awq"
    is_symmetric = points.min() == points.max() and abs(int(points.min()) - middle) <= slack
    held = packing.held_bits(bits), group, SCALE_DTYPES[scales.dtype]
    form, shape = Format(*held, None if is_symmetric else "zero_points"), (outputs, inputs)
    return ColumnTensor(
        words.file, words.name, shape, form, kind, bits, words, scales, zeros, order
    )


def _bits_and_inputs(
    words: StoredTensor, zeros: StoredTensor, g_idx: StoredTensor | None, usual: object
) -> tuple[int, int]:
    """From the shapes, since a module may have other bits than the config's `usual` ones."""
    height, outputs = words.shape
    listed = g_idx.shape[0] if g_idx and g_idx.shape else 0
    fitting = [
        bits
        for bits in BITS
        if zeros.shape[1] == ceil_div(outputs * bits, 32)
        and height == ceil_div((listed or 32 * height // bits) * bits, 32)
    ]
    if len(fitting := [bits for bits in fitting if bits == usual] or fitting) != 1:
        others = f"qzeros {zeros.shape}" + (f" and g_idx {g_idx.shape}" if g_idx else "")
        raise fault(words, f"has shape {words.shape}, with {others}; expected 2, 3, 4 or 8 bits")
    return fitting[0], listed or 32 * height // fitting[0]


def _zero_points(zeros: StoredTensor, kind: Packing, bits: int, outputs: int) -> NDArray[np.uint8]:
    """Of shape (outputs, groups)."""
    words = zeros.read()
    if kind == "awq":
        return _awq_rows(words, range(outputs))
    if kind == "gptq_v2":
        return packing.unpack(words, bits, outputs).T
    # The first version stores each zero point less one.
    if bits == 3:
        return (packing.unpack(words, bits, outputs).T + np.uint8(1)) & np.uint8(7)
    # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next.
    ones = np.uint32((2**32 - 1) // (2**bits - 1))
    return packing.unpack(words.view(np.uint32) + ones, bits, outputs).T


def _awq_rows(words: NDArray[np.int32], rows: range) -> NDArray[np.uint8]:
    own = _transposed(words[:, rows.start // 8 : ceil_div(rows.stop, 8)])
    codes = np.empty((len(own), 8, own.shape[1]), np.uint8)
    for place, shift in enumerate(_AWQ_SHIFTS):
        np.right_shift(own, shift, out=codes[:, place], casting="unsafe")
    codes &= 15
    return codes.reshape(-1, own.shape[1])[rows.start % 8 :][: len(rows)]


def _transposed(words: NDArray[np.int32]) -> NDArray[np.int32]:
    """In strips, since the rows of a whole column would push each other out of the cache."""
    result = np.empty(words.shape[::-1], words.dtype)
    for first in range(0, len(words), _STRIP):
        result[:, first : first + _STRIP] = words[first : first + _STRIP].T
    return result
