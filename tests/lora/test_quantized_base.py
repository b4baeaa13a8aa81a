"""An adapter goes with any quantization of its base, and with none of another model."""

import json
import shutil

import pytest
import torch

from multigraft.api.engine_config import EngineConfig
from multigraft.entrypoints.base_model import chosen_model
from multigraft.lora.base_model.check import BaseModelId, is_same
from multigraft.lora.base_model.names import same_by_inner_name, same_by_name
from multigraft.model.configured import open_configured
from multigraft.model.files.hub import Hub
from tests.model.gguf.convert import convert
from tests.model.quantized import bitsandbytes_files as files


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    return files.save_base(folder, hidden_size=64, intermediate_size=96)


def quantized(base, folder, **recipe):
    return files.save(files.quantize(base, **recipe), folder)


def changed(base, folder, change):
    torch.manual_seed(0)
    with files.edited_copy(base, folder, is_quantized=False) as tensors:
        tensors |= {name: change(name, tensor) for name, tensor in tensors.items()}
    return folder


def verdict(one, other):
    one, other = BaseModelId(str(one)), BaseModelId(str(other))
    same = is_same(one, other, Hub())
    assert is_same(other, one, Hub()) is same
    return same


@pytest.mark.parametrize("recipe", [{}, {"load_in_4bit": True}, {"load_in_8bit": True}])
def test_a_rounding_is_the_same_model_under_any_name(base, tmp_path, recipe):
    assert verdict(base, quantized(base, tmp_path / "small", **recipe)) is True


def nudge(kind):
    return lambda name, t: t + 0.05 * t.std() * torch.randn_like(t) if kind in name else t


@pytest.mark.parametrize(
    ("change", "under_other_name", "under_its_name"),
    [
        (nudge("o_proj"), None, True),  # a merged adapter, or GPTQ
        (nudge("weight"), False, True),  # a fine-tune, or training for quantization
        (lambda name, t: torch.randn_like(t), False, False),
        # A rotation folds the norms into the matrices.
        (lambda name, t: torch.ones_like(t) if t.ndim == 1 else t.flip(1), None, True),
    ],
)
def test_other_weights(base, tmp_path, change, under_other_name, under_its_name):
    folder = quantized(changed(base, tmp_path / "changed", change), tmp_path / "small")
    assert verdict(base, folder) is under_other_name
    assert verdict(base, folder.rename(tmp_path / "tiny-bnb-4bit")) is under_its_name


def test_other_shapes_are_another_model_under_any_name(base, tmp_path):
    other = files.save_base(tmp_path / "other", hidden_size=64, intermediate_size=128)
    assert verdict(base, quantized(other, tmp_path / "tiny-bnb-4bit")) is False


def test_a_model_that_is_quantized_at_load_is_compared_by_its_files(base, tmp_path):
    opened = open_configured(EngineConfig(base, quantization="bitsandbytes"), Hub())
    recorded = (
        shutil.copytree(base, tmp_path / "copy"),
        quantized(base, tmp_path / "small"),
        changed(base, tmp_path / "merged", nudge("o_proj")),
    )
    served = BaseModelId(str(base))
    found = [is_same(BaseModelId(str(each)), served, Hub(), opened) for each in recorded]
    assert found == [True, True, False]


@pytest.mark.parametrize(
    ("served", "inner", "same"),
    [
        ("/models/model.gguf", "Qwen2.5 7B", True),
        ("/models/model.gguf", "Qwen2.5 7B Instruct", False),
        ("/models/model.gguf", "Merged", None),
        ("someone/Qwen2.5-7B-GGUF:Q8_0", "Qwen2.5 7B Instruct", True),
        ("someone/Qwen2.5-7B-Instruct-GGUF:Q8_0", "Qwen2.5 7B", False),
        ("someone/my-files:Q8_0", "Qwen/Qwen2.5-7B", None),
        ("someone/my-files:Q8_0", "Hermes", False),
    ],
)
def test_a_gguf_file_names_its_model(served, inner, same):
    assert same_by_inner_name("Qwen/Qwen2.5-7B", served, inner) is same


@pytest.mark.parametrize(
    ("recorded", "served", "same"),
    [
        ("unsloth/qwen3-8b-unsloth-bnb-4bit", "Qwen_Qwen3-8B-GGUF:Q4_K_M", True),
        ("unsloth/gemma-3-4b-it-unsloth-bnb-4bit", "google_gemma-3-4b-it-GGUF", True),
        ("unsloth/gemma-3-4b-pt-unsloth-bnb-4bit", "google_gemma-3-4b-it-GGUF", False),
        ("someone/Silver_Fox-7B", "Silver_Fox-7B-GGUF", True),
    ],
)
def test_a_qlora_base_and_a_release_that_is_named_for_its_owner(recorded, served, same):
    assert same_by_name(recorded, f"bartowski/{served}") is same


def test_a_gguf_file_is_compared_by_its_weights_and_its_inner_name(base, tmp_path):
    def write(folder, name):
        path = tmp_path / f"{folder.name}.gguf".replace("tiny", "model")
        return convert(
            folder, path, "Q4_0", edit=lambda keys, _: keys.update({"general.name": name})
        )

    assert verdict(base, write(base, "Hf")) is True
    assert verdict(base, write(changed(base, tmp_path / "out", nudge("weight")), "Hf")) is False
    served = BaseModelId(str(write(base, "Qwen2.5 7B Instruct")))
    names = "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-7B"
    assert [is_same(BaseModelId(name), served, Hub()) for name in names] == [True, False]


def test_a_command_takes_the_recorded_quantization_unless_its_base_is_recorded_too(base, tmp_path):
    small, adapters = quantized(base, base.with_name("small")), []
    for model in small, base:
        (folder := tmp_path / f"over-{model.name}").mkdir()
        config = {"peft_type": "LORA", "base_model_name_or_path": str(model)}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        adapters.append(str(folder))
        with chosen_model({}, adapters) as chosen:
            assert chosen == {"model": str(model)}
