"""Blocks of random bytes, against the gguf package's decoding."""

import gguf
import numpy as np
import pytest

from multigraft.model.gguf.blocks import find_type
from tests.model.gguf.writing import KEPT, RARE, dequantize, random_blocks


def find(name):
    return find_type(gguf.GGMLQuantizationType[name].value)


@pytest.mark.parametrize("name", KEPT)
def test_common_type_keeps_its_values(name):
    data, kind = random_blocks(name, (201, 768)), find(name)
    assert (kind.name, kind.size((201, 768)), kind.is_rare) == (name, data.nbytes, False)
    values, format = kind.quantized(data), kind.format
    np.testing.assert_array_equal(values.dequantize(), dequantize(data, name))
    np.testing.assert_array_equal(kind.floats(data), dequantize(data, name))
    assert values.codes.dtype == np.uint8 and values.codes.max() == 2**format.bits - 1
    assert values.scales.shape == (201, 768 // format.group)
    assert values.scales.dtype.name == ("int8" if format.has_superblocks else format.scale_dtype)
    held = values.codes.size * format.bits / 8
    parts = values.scales, values.offsets, values.super_scales, values.super_minimums
    assert held + sum(part.nbytes for part in parts if part is not None) < 1.12 * data.nbytes


@pytest.mark.parametrize("name", RARE)
def test_rare_type_is_exact_as_floats_and_rounded_to_8_bits(name):
    data, kind = random_blocks(name, (64, 512)), find(name)
    wanted = dequantize(data, name)
    np.testing.assert_array_equal(kind.floats(data), wanted)
    values = kind.quantized(data)
    assert kind.is_rare and (values.format.bits, values.format.group) == (8, 32)
    wanted, got = wanted.reshape(-1, 32), values.dequantize().reshape(-1, 32)
    largest = np.abs(wanted).max(axis=1)
    assert not np.isfinite(got[~np.isfinite(largest)]).any()
    usual = (largest == 0) | ((largest > 0.01) & (largest < 1e6))
    assert usual.mean() > 0.4
    assert (np.abs(got[usual] - wanted[usual]).max(axis=1) <= 0.501 / 127 * largest[usual]).all()


def test_type_that_cannot_be_decoded_is_named():
    assert (find("I32"), find_type(4), find_type(144)) == ("I32", "number 4", "number 144")
