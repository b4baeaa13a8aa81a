"""Towers in checkpoints and configs as they are published, and those that cannot be used."""

import json
import pickle
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import ModelError
from multigraft.model.configured import open_configured
from multigraft.model.files.hub import Hub
from multigraft.model.files.weight_file import WeightFile
from multigraft.model.load import open_model, outline_model
from multigraft.model.program import weights
from multigraft.model.vision.tower import stages
from tests.images.making import FAMILIES, KINDS
from tests.model.mock_hub import mock_hub
from tests.model.quantized.written import load, read_tensors, save_tensors
from tests.model.settings import SETTINGS

NAME, SHARD = "owner/tiny", "tower.safetensors"
_TOWER = re.compile(r"vision|visual|connector|projector")


@pytest.fixture
def copy(image_model, tmp_path):
    return lambda family: shutil.copytree(image_model(family), tmp_path / "model")


def tower_weights(model):
    return weights(model.vision.tower.ops) | {model.vision.tower.table}


def assert_same(model, wanted, which):
    for weight in which:
        np.testing.assert_array_equal(model.read(weight), wanted.read(weight), weight.name)


def shard(folder):
    """Moves the tower into a shard of its own."""
    tensors = read_tensors(folder)
    (folder / "model.safetensors").unlink()
    files = {name: SHARD if _TOWER.search(name) else "text.safetensors" for name in tensors}
    for file in {*files.values()}:
        save_file({name: t for name, t in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("gemma3", r"^(model\.)?vision_tower\.(vision_model\.)?", "vision_tower.vision_model."),
        ("gemma3", r"^(model\.)?vision_tower\.(vision_model\.)?", "model.vision_tower."),
        ("gemma3", r"^(?=vision_tower|multi_modal)", "model."),
        ("gemma4", r"^model\.", ""),
        ("smolvlm", r"^model\.", ""),
        ("qwen3_5", r"^model\.visual", "visual"),
        ("qwen3_5", r"^model\.visual", "model.language_model.visual"),
    ],
)
def test_each_spelling_of_the_tensors_gives_the_same_weights(family, old, new, copy, image_model):
    tensors = read_tensors(folder := copy(family))
    renamed = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    save_tensors(folder, renamed)
    assert any(name.startswith(new) for name in renamed)
    model = load(folder)
    assert_same(model, load(image_model(family)), tower_weights(model) | weights(model.program))


@pytest.mark.parametrize("family", FAMILIES)
def test_text_reads_nothing_of_the_tower(family, copy, monkeypatch):
    files, read = set(), WeightFile.read
    monkeypatch.setattr(WeightFile, "read", lambda f, *a: files.add(f.path.name) or read(f, *a))
    (shard(folder := copy(family)) / SHARD).write_bytes(b"cut short")
    model = load(folder)
    for weight in weights(model.program):
        model.read(weight)
    assert files == {"text.safetensors"} and SHARD in model.weight_files
    with pytest.raises(ModelError, match=f"^{SHARD} "):
        model.read(model.vision.tower.table)


def test_a_tower_is_read_from_its_own_shard_in_another_process_too(copy, image_model):
    model = load(shard(copy("gemma4")))
    wanted, read = load(image_model("gemma4")), pickle.loads(pickle.dumps(model.read))
    for weight in tower_weights(model):
        np.testing.assert_array_equal(read(weight), wanted.read(weight))
    assert pickle.loads(pickle.dumps(model.vision)) == model.vision


@pytest.mark.parametrize("file", [SHARD, "model.safetensors"])
def test_a_tower_that_was_replaced_before_its_first_image_is_refused(file, copy):
    folder = copy("smolvlm")
    model = load(shard(folder) if file == SHARD else folder)
    shutil.copy(folder / file, folder / "new").replace(folder / file)
    with pytest.raises(ModelError, match=f"^{file} has changed"):
        model.read(model.vision.tower.table)


def test_later_files_come_from_the_commit_of_the_decoder(copy, image_model, tmp_path):
    folder = shard(copy("qwen3_5"))
    with mock_hub(tmp_path / "cache") as hub:
        hub.push(NAME, folder)
        cached = open_model(NAME, Hub(), None, None).fetch(["config.json"])
        assert "preprocessor_config.json" not in hub.downloads
        (cached / SHARD).resolve().unlink()
        (cached / SHARD).unlink()
        hub.fail(503)
        model = open_model(NAME, Hub(), None, None)
        with pytest.raises(ModelError, match="could not be fetched"):
            model.read(model.vision.tower.table)
        hub.fail(None)
        (folder / SHARD).write_text("newer")
        (folder / "preprocessor_config.json").write_text("newer")
        hub.push(NAME, folder)
        assert_same(model, load(image_model("qwen3_5")), tower_weights(model))
        path = model.fetch(["preprocessor_config.json"]) / "preprocessor_config.json"
        assert "patch_size" in path.read_text()


def test_a_relative_path_keeps_its_meaning(copy, monkeypatch):
    monkeypatch.chdir((folder := copy("smolvlm")).parent)
    model = load(folder.name)
    monkeypatch.chdir(folder)
    assert model.fetch(["preprocessor_config.json"]) == folder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_without_its_tower_serves_text(family, copy, image_model):
    tensors = read_tensors(folder := copy(family))
    save_tensors(folder, {name: t for name, t in tensors.items() if not _TOWER.search(name)})
    model = load(folder)
    assert not model.vision and "no weights of its vision tower" in model.no_vision
    assert_same(model, load(image_model(family)), weights(model.program))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.connector.modality_projection.proj.weight", None, "lack model.connector"),
        ("model.vision_model.post_layernorm.bias", torch.ones(3), r"has shape \(3,\)"),
        ("model.vision_model.encoder.layers.2.mlp.fc1.bias", torch.ones(3), "no module of the"),
        ("model.vision_model.head.probe", torch.ones(3), None),
        ("model.vision_model.embeddings.position_ids", torch.arange(3), None),
    ],
)
def test_a_tower_that_differs_from_its_config_fails_at_its_first_read(name, tensor, message, copy):
    tensors = read_tensors(folder := copy("smolvlm")) | {name: tensor}
    save_tensors(folder, {name: t for name, t in tensors.items() if t is not None})
    model = load(folder)
    if not message:
        assert model.read(model.vision.tower.table).any()
        return
    with pytest.raises(ModelError, match=message) as caught:
        model.read(model.vision.tower.table)
    assert str(folder) not in str(caught.value)


def outline(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return outline_model(str(folder), Hub(), None, None)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("smolvlm", {"hidden_act": "quick_gelu"}, "hidden_act 'quick_gelu'"),
        ("smolvlm", {"num_channels": 1}, "num_channels is 1"),
        ("smolvlm", {"patch_size": [4, 2]}, r"patch_size is \[4, 2\]"),
        ("smolvlm", {"hidden_size": "wide"}, "hidden_size"),
        ("smolvlm", None, "has no vision_config"),
        ("gemma3", {"model_type": "clip_vision_model"}, "'clip_vision_model'"),
        ("gemma3", {"model_type": "unheard_of"}, "unheard_of"),
        ("gemma3", {"image_size": 44}, "mm_tokens_per_image is 25"),
        ("gemma4", {"head_dim": 10}, "head size is 10"),
        ("gemma4", None, "has no vision_config"),
        ("qwen3_5", {"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes"),
        ("qwen3_5", {"out_hidden_size": 40}, "out_hidden_size is 40"),
        ("qwen3_5", {"depth": 10**9}, "depth is 1000000000"),
        ("qwen3_5", {"intermediate_size": 2**30}, "linear_fc1"),
    ],
)
def test_an_unsupported_tower_is_named_and_text_is_served(family, changes, cause, tmp_path):
    settings = KINDS[family].config
    whole = outline(tmp_path, settings)
    model = outline(
        tmp_path, settings | {"vision_config": changes and settings["vision_config"] | changes}
    )
    assert not model.vision and re.search(cause, model.no_vision)
    assert weights(model.program) == weights(whole.program)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (SETTINGS["mistral3"] | {"model_type": "mistral3"}, "mistral3 has Pixtral"),
        ({"model_type": "gemma4_unified", "text_config": SETTINGS["gemma4_unified"]}, "_unified"),
        (SETTINGS["gemma3"], "no vision tower"),
    ],
)
def test_other_families_say_why_they_read_no_images(settings, cause, tmp_path):
    model = outline(tmp_path, settings)
    assert not model.vision and cause in model.no_vision


def test_language_model_only_leaves_the_tower_out(image_model):
    config = EngineConfig(image_model("smolvlm"), language_model_only=True)
    model = open_configured(config, Hub())
    assert not model.vision and "language_model_only" in model.no_vision


_SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
_SO400M |= {"num_hidden_layers": 27, "patch_size": 14}
_QWEN_27 = {"deepstack_visual_indexes": [], "out_hidden_size": 48}


@pytest.mark.parametrize(
    ("family", "tower", "changes", "sizes"),
    [
        (
            "smolvlm",
            _SO400M | {"model_type": "idefics3", "image_size": 364},
            {"architectures": ["Idefics3ForConditionalGeneration"]},
            (27, 588, 26**2, 2),
        ),
        (
            "smolvlm2",
            {"model_type": "smolvlm_vision", "hidden_size": 768, "num_attention_heads": 12}
            | {"image_size": 512, "patch_size": 16, "use_base_siglip": False},
            {"architectures": ["SmolVLMForConditionalGeneration"], "scale_factor": 4},
            (12, 768, 32**2, 4),
        ),
        (
            "gemma3",
            _SO400M | {"model_type": "siglip_vision_model", "image_size": 896},
            {"mm_tokens_per_image": 256},
            (27, 588, 64**2, 4),
        ),
        (
            "gemma4",
            _SO400M
            | {"model_type": "gemma4_vision", "patch_size": 16, "num_key_value_heads": 16}
            | {"head_dim": 72, "global_head_dim": 72, "standardize": True}
            | {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}},
            {},
            (27, 768, 2 * 10240, 3),
        ),
        ("qwen3_5", _QWEN_27 | {"model_type": "qwen3_5"}, {}, (27, 1536, 48**2, 2)),
        ("qwen3_5_moe", _QWEN_27 | {"model_type": "qwen3_5_moe"}, {}, (27, 1536, 48**2, 2)),
    ],
)
def test_towers_as_releases_describe_them(family, tower, changes, sizes, tmp_path):
    model = outline(tmp_path, KINDS[family].config | changes | {"vision_config": tower})
    assert model.vision, model.no_vision
    found = model.vision.tower
    layers = len(stages(found.ops)) - 1
    assert (layers, found.pixels.width, found.table.shape[0], found.merge_size) == sizes
