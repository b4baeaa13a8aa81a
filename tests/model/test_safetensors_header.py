"""The header parser agrees with the safetensors library."""

import io
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.torch import save

from multigraft.errors import ModelError
from multigraft.model.files.safetensors_header import parse_header, read_header
from tests.fuzzing import edited, fuzz, json_values


def parsed(data):
    return parse_header(read_header(io.BytesIO(data), ModelError), ModelError)


def test_every_dtype_lies_where_the_library_put_it():
    names = "bool uint8 int16 int32 uint64 float16 bfloat16 float32 float64 complex64"
    names += " float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    tensors = {
        name: torch.arange(at, at + 48, dtype=torch.uint8).view(getattr(torch, name))
        for at, name in enumerate(names.split())
    }
    data = save(tensors | {"empty": torch.ones(0, 3), "scalar": torch.tensor(1.0)}, {"a": "b"})
    wanted, entries = dict(deserialize(data)), parsed(data)
    assert {entry.name for entry in entries} == wanted.keys()
    for name, dtype, shape, start in entries:
        assert (dtype, list(shape)) == (wanted[name]["dtype"], wanted[name]["shape"])
        assert data[start:].startswith(wanted[name]["data"])


@fuzz(200)
@given(st.data())
def test_a_header_that_the_library_takes_is_read_alike(data):
    header = {
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "b": {"dtype": "BF16", "shape": [4], "data_offsets": [24, 32]},
    }
    words = ["__metadata__", "dtype", "shape", "data_offsets", "F32", "F16", "I32"]
    text = json.dumps(edited(data.draw, header, words, json_values(words))).encode()
    file = len(text).to_bytes(8, "little") + text + bytes(32)
    try:
        wanted = {name: tuple(each["shape"]) for name, each in deserialize(file)}
    except SafetensorError:
        return
    assert {entry.name: entry.shape for entry in parsed(file)} == wanted


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"data_offsets": [0, 4]}, "offsets"),
        ({"data_offsets": [5, 9]}, "offsets"),
        ({"shape": [2]}, "offsets"),
        ({"shape": [True]}, "shape"),
        ({"dtype": "float"}, "dtype"),
    ],
    ids=["overlap", "gap", "too short", "shape", "dtype"],
)
def test_an_impossible_entry_is_named(edit, cause):
    entry = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    text = json.dumps({"a": entry, "b": entry | {"data_offsets": [4, 8]} | edit}).encode()
    with pytest.raises(ModelError, match=f"'b' has the impossible {cause}"):
        parsed(len(text).to_bytes(8, "little") + text + bytes(8))
