"""However the weights are stored, the same values are read."""

import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from safetensors import safe_open

from multigraft.errors import ModelError
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.program import weights
from tests.model.small import random_module

BIN = "pytorch_model.bin"


def load(folder):
    return open_model(str(folder), Hub(), None, None)


def assert_same_weights(folder, other):
    first, second = load(folder), load(other)
    read = pickle.loads(pickle.dumps(first.read))  # as for another GPU's process
    assert first.program == second.program
    for weight in weights(first.program):
        found = read(weight)
        assert found.flags.c_contiguous
        np.testing.assert_array_equal(found, second.read(weight), strict=True)


def save_whole(state, folder):
    torch.save(state, folder / BIN)


def save_shards(state, folder):
    files = {name: f"pytorch_model-{i % 3}.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / f"{BIN}.index.json").write_text(json.dumps({"weight_map": files}))


def save_views(state, folder):
    """Transposed parts of one storage, as trainers that flatten their parameters leave them."""
    flat = torch.cat([tensor.t().flatten() for tensor in state.values()])
    parts = zip(state.items(), flat.split([t.numel() for t in state.values()]), strict=True)
    save_whole({name: part.view(t.t().shape).t() for (name, t), part in parts}, folder)


def save_old_format(state, folder):
    torch.save(state, folder / BIN, _use_new_zipfile_serialization=False)


def save_compressed(state, folder):
    torch.save(state, plain := folder / "plain.pt")
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(folder / BIN, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name), zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "save", [save_whole, save_shards, save_views, save_old_format, save_compressed]
)
def test_bin_files(tmp_path, save, dtype):
    module = random_module("mpt", tie_word_embeddings=False).to(dtype)
    module.save_pretrained(tmp_path / "safetensors")
    module.config.save_pretrained(tmp_path)
    save(module.state_dict(), tmp_path)
    assert_same_weights(tmp_path, tmp_path / "safetensors")


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gemma3_multimodal"])
def test_layouts_of_the_releases_and_of_transformers_5(tmp_path, family):
    module, names = random_module(family), []
    for original in (True, False):
        module.save_pretrained(folder := tmp_path / str(original), save_original_format=original)
        with safe_open(folder / "model.safetensors", "numpy") as file:
            names.append(set(file.keys()))
    assert names[0] != names[1]
    assert_same_weights(tmp_path / "True", tmp_path / "False")
    module.config.save_pretrained(tmp_path)
    save_whole(module.state_dict(), tmp_path)
    assert_same_weights(tmp_path, tmp_path / "True")


@pytest.mark.parametrize("save", [save_whole, save_old_format])
def test_tied_pair_in_a_bin_file_is_loaded_once(tmp_path, save):
    module = random_module("gemma")
    module.config.save_pretrained(tmp_path)
    save(state := module.state_dict(), tmp_path)
    assert load(tmp_path).spec.tied_head
    save(state | {"lm_head.weight": -state["lm_head.weight"]}, tmp_path)
    assert not load(tmp_path).spec.tied_head


def test_stacked_experts_of_another_shape(tmp_path, edit):
    random_module("mixtral").save_pretrained(tmp_path, save_original_format=False)
    edit(tmp_path / "config.json", intermediate_size=40)
    with pytest.raises(ModelError, match=r"gate_up_proj has shape \(4, 160, 48\).*\(4, 80, 48\)"):
        load(tmp_path)


@pytest.fixture
def pickled(tmp_path):
    module = random_module("mistral")
    module.config.save_pretrained(tmp_path)
    save_whole(module.state_dict(), tmp_path)
    return tmp_path


def test_bin_file_is_read_a_tensor_at_a_time(pickled):
    model = load(pickled)
    assert len(pickle.dumps(model.read)) < (pickled / BIN).stat().st_size / 20
    tracemalloc.start()
    size = model.read(model.program[0].tokens).nbytes
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size <= peak < 1.5 * size


def test_code_in_a_bin_file_does_not_run(pickled):
    class Touch:
        def __reduce__(self):
            return open, (str(pickled / "ran"), "w")

    save_whole({"model.norm.weight": Touch()}, pickled)
    with pytest.raises(ModelError, match="objects other than tensors"):
        load(pickled)
    assert not (pickled / "ran").exists()


@pytest.mark.parametrize("length", [0, 1, 20, -100])
def test_truncated_bin_file(pickled, length):
    (pickled / BIN).write_bytes((pickled / BIN).read_bytes()[:length])
    with pytest.raises(ModelError, match=f"{BIN} is (empty|cut short|damaged)"):
        load(pickled)


def test_bin_file_that_is_cut_after_the_model_is_opened(pickled):
    model = load(pickled)
    (pickled / BIN).write_bytes(b"")
    with pytest.raises(ModelError, match="is empty"):
        model.read(model.program[-2].weight)


def test_quantized_tensor_in_a_bin_file(pickled):
    state = torch.load(pickled / BIN)
    save_whole(state | {"lm_head.weight": state["lm_head.weight"].to(torch.int8)}, pickled)
    with pytest.raises(ModelError, match=r"lm_head.weight is I8"):
        load(pickled)
