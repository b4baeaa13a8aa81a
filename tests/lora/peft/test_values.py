"""A check reads an adapter a part at a time."""

import tracemalloc

import pytest
from safetensors.torch import load_file, save_file

from multigraft.errors import AdapterError
from multigraft.lora.peft import values
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source.folder import inspect_folder
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model


@pytest.fixture
def reader(tiny_model, monkeypatch):
    monkeypatch.setattr(values, "_HASHED_VALUES", 1000)
    return AdapterReader(open_model(str(tiny_model), Hub(), None, None), None, None)


def test_a_check_holds_little_of_the_adapter(reader, tiny_model, make_adapter):
    inspect_folder(reader, folder := make_adapter(tiny_model, rank=512))
    tracemalloc.start()
    found = inspect_folder(reader, folder)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < found.num_bytes / 3
    assert found.summary.digest == found.checked.ref.read().digest


@pytest.mark.parametrize(("index", "place"), [(0, 0), (5, 0), (5, -1), (-1, -1)])
def test_the_tensor_with_a_nan_is_named(reader, tiny_model, make_adapter, index, place):
    tensors = load_file(path := make_adapter(tiny_model) / "adapter_model.safetensors")
    name = sorted(tensors)[index]
    tensors[name].view(-1)[place] = float("nan")
    save_file(tensors, path)
    with pytest.raises(AdapterError, match=f"{name} holds NaN"):
        inspect_folder(reader, path.parent)
