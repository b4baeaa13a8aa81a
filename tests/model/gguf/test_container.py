"""Files from the gguf package's writer, whole and damaged."""

import gc
import io
import os
import pickle
import struct
import time
import tracemalloc
from contextlib import suppress

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGUFValueType as Value
from hypothesis import given
from hypothesis import strategies as st

from multigraft.errors import ModelError
from multigraft.model.files.stored import StoredTensor
from multigraft.model.gguf.container import open_gguf
from multigraft.model.gguf.header import read_general, read_header
from tests.fuzzing import INTEGERS, fuzz
from tests.model.gguf.writing import dequantize, random_blocks, write

FLOATS = np.arange(30, dtype=np.float32).reshape(2, 3, 5)
TENSORS = {
    "f32": FLOATS,
    "f16": FLOATS[0].astype(np.float16),
    "bf16": (FLOATS[1].astype(ml_dtypes.bfloat16).view(np.uint8), "BF16"),
    "vector": (random_blocks("Q8_0", (64,)), "Q8_0"),
    "stack": (random_blocks("Q4_K", (2, 3, 256)), "Q4_K"),
    "rare": (random_blocks("Q3_K", (2, 256)), "Q3_K"),
}
METADATA = {"text": "é\0", "flag": True, "words": ["a", "", "ü"], "numbers": [1, -2], "half": 0.5}


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "m.gguf", TENSORS, METADATA)


@pytest.fixture
def shards(tmp_path):
    write(tmp_path / "m.gguf", TENSORS, METADATA, split_max_tensors=2, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def assert_whole(file):
    assert METADATA.items() <= file.metadata.items()
    assert file.tensors.keys() == TENSORS.keys()
    for name, tensor in pickle.loads(pickle.dumps(file.tensors)).items():
        wanted = TENSORS[name]
        wanted = dequantize(*wanted) if isinstance(wanted, tuple) else wanted
        np.testing.assert_array_equal(tensor.read().astype(np.float32), wanted)
        assert tensor.shape == wanted.shape
        assert isinstance(tensor, StoredTensor) == (name in ("f32", "f16", "bf16"))


def overwrite(path, after, offset, code, value):
    """Changes the number that lies `offset` bytes past the first `after`."""
    data = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", data, data.index(after) + len(after) + offset, value)
    path.write_bytes(data)


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_tensors_and_metadata(tmp_path, alignment):
    assert_whole(open_gguf(write(tmp_path / "m.gguf", TENSORS, METADATA, alignment=alignment)))


def test_every_type_of_number_and_text_that_is_not_utf8(tmp_path):
    numbers = {kind.name: (7, kind) for kind in Value if kind.name[-1].isdigit()}
    metadata = open_gguf(write(tmp_path / "m.gguf", {}, numbers | {"t": [b"\xff"]})).metadata
    assert [metadata[name] for name in numbers] == [7] * 10
    assert metadata["t"] == ["\ufffd"]


def test_version_2(path):
    overwrite(path, b"GGUF", 0, "I", 2)
    assert_whole(open_gguf(path))


def test_rows_of_a_stack(path):
    rows = open_gguf(path).tensors["stack"].rows(1, 0, 2, 2)
    np.testing.assert_array_equal(rows.read(), dequantize(*TENSORS["stack"])[1, ::2])


def test_any_shard_opens_them_all(shards):
    assert len(shards) == 4
    for shard in shards:
        assert_whole(file := open_gguf(shard))
        assert (file.path, file.files) == (shards[0], tuple(shards))


def test_whole_file_with_a_shards_name(path):
    assert_whole(open_gguf(path.rename(path.with_name("m-00001-of-00003.gguf"))))


def test_shard_that_is_missing_renamed_or_misplaced(shards):
    second = shards[1].rename(shards[1].with_name(f"{shards[1].name}.part"))
    with pytest.raises(ModelError, match=r"00002-of-00004.gguf is missing.*unfinished download"):
        open_gguf(shards[0])
    with pytest.raises(ModelError, match=r"is shard 2 of 4.*-00002-of-00004.gguf"):
        open_gguf(second)
    shards[1].write_bytes(shards[2].read_bytes())
    with pytest.raises(ModelError, match=r"00002-of-00004.gguf is shard 3 of 4"):
        open_gguf(shards[0])
    overwrite(shards[1], b"split.no", 4, "H", 1)
    with pytest.raises(ModelError, match=r"repeats 'bf16'.*different releases"):
        open_gguf(shards[0])
    second.replace(shards[1])
    overwrite(shards[0], b"split.tensors.count", 4, "i", 7)
    with pytest.raises(ModelError, match="different releases"):
        open_gguf(shards[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ((b"GGUF", 0, "I", 1), "version 1.*newer release"),
        ((b"GGUF", 0, "I", 4), "version 4"),
        ((b"GGUF", 4, "Q", 2**60), "claims .* tensors"),
        ((b"GGUF", 20, "Q", 2**60), "cut short or damaged"),
        ((b"flag", 0, "I", 13), "'flag' has the impossible type 13"),
        ((b"words", 4, "I", 9), "'words' has the impossible type 9"),
        ((b"words", 8, "Q", 2**40), "'words' takes its metadata over"),
        ((b"flag", -4, "4s", b"text"), "key 'text' twice"),
        ((b"f16", -3, "3s", b"f32"), "tensor 'f32' twice"),
        ((b"vector", 0, "I", 5), "'vector' has 5 axes"),
        ((b"vector", 4, "Q", 48), r"shape \(48,\), which Q8_0 cannot hold"),
        ((b"vector", 12, "I", 144), "'vector' in ggml's type number 144, which is not supported"),
        ((b"vector", 12, "I", 26), "type I32"),
        ((b"vector", 16, "Q", 32), "'vector' overlaps another"),
        ((b"rare", 24, "Q", 2**63), "'rare' is out of its place"),
        ((b"rare", 12, "Q", 2**40), "cut short"),
    ],
)
def test_damaged_header(path, change, cause):
    overwrite(path, *change)
    with pytest.raises(ModelError, match=f"m.gguf .*{cause}"):
        open_gguf(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "HTML page"),
        (bytes(99), "unfinished download"),
        (b"tjgg\3\0\0\0", "GGML format"),
        (b"\2\0\0\0\0\0\0\0{}", "not a GGUF file"),
    ],
)
def test_other_file_in_its_place(path, data, cause):
    path.write_bytes(data)
    with pytest.raises(ModelError, match=f"m.gguf .*{cause}"):
        open_gguf(path)


def test_big_endian_file_pipe_and_broken_link(tmp_path):
    write(tmp_path / "big-endian", {"a": FLOATS.copy()}, endianess=gguf.GGUFEndian.BIG)
    os.mkfifo(tmp_path / "not a regular file")
    (tmp_path / "broken symbolic link").symlink_to("absent")
    for path in tmp_path.iterdir():
        with pytest.raises(ModelError, match=f" is (a )?{path.name}"):
            open_gguf(path)


def test_file_cut_at_any_byte(path):
    data = path.read_bytes()
    last = read_header(io.BytesIO(data), ModelError).entries[-1]
    for size in range(4, last.start + last.size):
        with pytest.raises(ModelError, match="is cut short"):
            read_header(io.BytesIO(data[:size]), ModelError)


def test_header_over_the_callers_limit(path):
    with path.open("rb") as file, pytest.raises(ModelError, match="limit of 100 bytes"):
        read_header(file, ModelError, 100)


def test_file_that_is_replaced_gives_no_other_values(path):
    tensor = open_gguf(path).tensors["stack"]
    before = tensor.read()
    path.touch()
    np.testing.assert_array_equal(tensor.read(), before)
    write(path, TENSORS | {"stack": (random_blocks("Q4_K", (2, 3, 256), 1), "Q4_K")}, METADATA)
    with pytest.raises(ModelError, match="has changed"):
        tensor.read()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    metadata = METADATA | {"split.no": 0, "split.count": 1}
    path = write(tmp_path_factory.mktemp("fuzz") / "m.gguf", TENSORS, metadata, alignment=32)
    return path, path.read_bytes()


_NUMBERS = st.tuples(INTEGERS, st.sampled_from([1, 4, 8])).map(
    lambda pair: (pair[0] % 256 ** pair[1]).to_bytes(pair[1], "little")
)


@fuzz(300)
@given(st.lists(st.tuples(st.integers(4, 620), _NUMBERS, st.integers(0, 8)), max_size=3))
def test_fuzzed_header_gives_tensors_or_a_model_error(clean, edits):
    path, data = clean[0], bytearray(clean[1])
    for place, new, removed in edits:
        data[place : place + (len(new) if removed > 1 else removed)] = new
    path.write_bytes(data)
    gc.disable()  # A full collection can take a second.
    start = time.thread_time()
    tracemalloc.start()
    try:
        with suppress(ModelError):
            read_general(io.BytesIO(data), ModelError)
        with suppress(ModelError):
            for tensor in open_gguf(path).tensors.values():
                assert tensor.read().shape == tensor.shape
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert time.thread_time() - start < 2
