"""What the weights of two models say about whether they are one model."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from multigraft.model.model import Model
from multigraft.model.operands import Weight, rows_per_part
from multigraft.model.program import projections
from multigraft.model.quantized.tensor import EncodedTensor, partial_reads
from multigraft.model.quantized.values import Quantized

_NUMBER = re.compile(r"\.\d+\.")  # of a layer or an expert
_MAX_VALUES = 2**16  # compared in each tensor
# A copy may have been rounded to bfloat16, or to float16, whose smallest values are coarse.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 2**-7, 1e-7
# Scales are rounded after the codes are chosen, which moves the levels by up to this share.
_SCALE_ERROR = 2**-5
_MIN_ROUNDED = 0.998  # the share of a quantized matrix's values that are at their nearest level
_MIN_COSINE = 0.3  # between a matrix and any quantization or fine-tune of it


class _Sample(NamedTuple):
    values: NDArray[np.float32]
    quantized: Quantized | None = None


@partial_reads()
def same_by_weights(
    one: Model, other: Model, may_be_quantized: bool, by_name: bool | None
) -> bool | None:
    """None means that the weights do not tell.

    GPTQ and AWQ move weights as far as a fine-tune does, so only rounding to the nearest level
    shows that a quantized model is of another. No quantizer changes the final norm, though, but to
    fold it into the head, or by training, as a release with its base's name may have had.
    """
    matrices = _last_matrices(one), _last_matrices(other)
    shapes = [[weight.shape for weight in each] for each in matrices]
    if len(one.spec.layers) != len(other.spec.layers) or shapes[0] != shapes[1]:
        return False
    norms = _final_norm(one), _final_norm(other)
    pairs = zip(*matrices, strict=True)
    if not (may_be_quantized or _is_quantized(one) or _is_quantized(other)):
        return _are_close(*norms) and all(
            _are_close(_spread_sample(one, a), _spread_sample(other, b)) for a, b in pairs
        )
    samples = [(_first_rows(one, a), _first_rows(other, b)) for a, b in pairs]
    if _are_close(*norms):
        return all(_is_rounding(a, b) or _is_rounding(b, a) for a, b in samples) or None
    if not all(map(np.ptp, norms)):
        return None
    return bool(by_name) and any(_cosine(a.values, b.values) > _MIN_COSINE for a, b in samples)


def _is_quantized(model: Model) -> bool:
    """Whether its files are. A model that was quantized at load is compared by its files."""
    return not model.recipe and bool(model.quantized or model.scheme)


def _last_matrices(model: Model) -> list[Weight]:
    """The last matrix of each kind, since a merge may have changed only one kind."""
    last = {_NUMBER.sub(".", name): p.weight for name, p in projections(model.program).items()}
    del last[model.spec.names.head]  # A trainer may have added tokens to its copy.
    return [*last.values()]


def _final_norm(model: Model) -> NDArray[np.float32]:
    norm = Weight(f"{model.spec.names.final_norm}.weight", (model.spec.hidden_size,))
    return model.read(norm).astype(np.float32)


def _spread_sample(model: Model, weight: Weight) -> NDArray[np.float32]:
    assert model.locate
    values = model.locate(weight).read().reshape(-1)
    return values[:: -(-values.size // _MAX_VALUES)].astype(np.float32)


def _first_rows(model: Model, weight: Weight) -> _Sample:
    """A whole part is read, since a file knows its bytes by the ranges that were first read."""
    assert model.locate
    tensor, rows = model.locate(weight), slice(-(-_MAX_VALUES // weight.shape[1]))
    if not isinstance(tensor, EncodedTensor):
        part = tensor if weight.transposed else tensor.part(0, rows_per_part(weight.shape))
        return _Sample((part.read().T if weight.transposed else part.read())[rows].astype("f4"))
    if not tensor.format:
        return _Sample(tensor.read_floats(next(tensor.parts()))[rows].astype(np.float32))
    quantized = tensor.read_quantized(next(tensor.parts())).take(rows)
    return _Sample(quantized.dequantize(), quantized)


def _is_rounding(rounded: _Sample, exact: _Sample) -> bool:
    if not rounded.quantized or exact.quantized:
        return _are_close(rounded.values, exact.values)
    with np.errstate(all="ignore"):
        least = error = np.abs(rounded.values - exact.values)
        for other in _other_levels(rounded.quantized):
            least = np.fmin(least, np.abs(other - exact.values))
        return bool(np.mean(error - least <= _SCALE_ERROR * np.abs(exact.values)) >= _MIN_ROUNDED)


def _other_levels(quantized: Quantized) -> Iterator[NDArray[np.float32]]:
    """The values of codes among which each code's neighbours are."""
    codes, top = quantized.codes.astype(np.int16), 2**quantized.format.bits - 1
    for step in range(-top, top + 1) if quantized.format.table else (-1, 1):
        yield replace(quantized, codes=(codes + step).clip(0, top).astype(np.uint8)).dequantize()


def _are_close(one: NDArray[np.float32], other: NDArray[np.float32]) -> bool:
    return one.shape == other.shape and np.allclose(one, other, _RELATIVE_ERROR, _ABSOLUTE_ERROR)


def _cosine(one: NDArray[np.float32], other: NDArray[np.float32]) -> float:
    with np.errstate(all="ignore"):
        return float(np.vdot(one, other) / (np.linalg.norm(one) * np.linalg.norm(other)))
