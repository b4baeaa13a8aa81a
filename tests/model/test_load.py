"""A model's files are read as people save them, or refused with the cause."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from multigraft.errors import ModelError
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model

INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


def load(folder, max_model_len=None):
    return open_model(str(folder), Hub(), None, max_model_len)


def assert_refused(folder, *causes):
    with pytest.raises(ModelError) as caught:
        load(folder)
    message = str(caught.value)
    assert all(cause in message for cause in causes), message
    assert "\n" not in message


@pytest.fixture
def shard(folder):
    """The file that holds `NORM`."""
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][NORM]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_saved_on_windows(folder, encoding):
    before = load(folder)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    after = load(folder)
    assert (after.program, after.eos_token_ids) == (before.program, {2})


def test_generation_config(folder, edit):
    settings = {"eos_token_id": [5, 7, 1000], "max_new_tokens": 9, "top_p": 0.5, "top_k": None}
    edit(folder / "generation_config.json", **settings)
    model = load(folder)
    assert model.eos_token_ids == {2, 5, 7}
    assert model.generation_defaults == {"max_tokens": 9, "top_p": 0.5}
    (folder / "generation_config.json").unlink()
    assert (load(folder).eos_token_ids, load(folder).generation_defaults) == ({2}, {})


def test_bad_generation_config(folder, edit):
    edit(folder / "generation_config.json", eos_token_id="high")
    assert_refused(folder, "generation_config.json", "eos_token_id", "'high'")


def test_sampling_defaults_in_config_json_count_without_a_generation_config(folder, edit):
    edit(folder / "config.json", repetition_penalty=1.2, do_sample=False, top_k=50)
    assert load(folder).generation_defaults == {}
    (folder / "generation_config.json").unlink()
    assert AutoModelForCausalLM.from_pretrained(folder).generation_config.repetition_penalty == 1.2
    assert load(folder).generation_defaults == {"repetition_penalty": 1.2}


def test_path_that_is_not_a_model(folder, tmp_path):
    assert_refused(tmp_path / "absent", "absent", "is not a folder")
    assert_refused(folder / "config.json", "is a file")
    assert_refused(tmp_path, "has no config.json")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert_refused(tmp_path, "is an adapter")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", INDEX])
@pytest.mark.parametrize("content", [b"", b'{"a": 1,}', b"\xff\x00\xfe", b"[]"])
def test_bad_json(folder, name, content):
    (folder / name).write_bytes(content)
    assert_refused(folder, name, "JSON")


@pytest.mark.parametrize(
    ("changes", "causes"),
    [
        ({"model_type": "mamba"}, ["'mamba'", "llama"]),
        ({"model_type": None}, ["model_type"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["lack score.weight"]),
        ({"architectures": ["LlamaForQuestionAnswering"]}, ["ForQuestionAnswering"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["quantized", "hqq"]),
        ({"hidden_act": "mish"}, ["hidden_act", "'mish'"]),
        ({"hidden_size": "48"}, ["hidden_size"]),
        ({"num_hidden_layers": 0}, ["num_hidden_layers"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads"]),
        ({"head_dim": 7}, ["head_dim"]),
        ({"rms_norm_eps": -1.0}, ["rms_norm_eps"]),
        ({"is_causal": False}, ["is_causal"]),
        ({"attention_chunk_size": 8}, ["attention_chunk_size"]),
        ({"configuration_files": ["config.4.0.0.json"]}, ["configuration_files"]),
        ({"transformers_weights": "../model.safetensors"}, ["transformers_weights"]),
        ({"rope_parameters": None, "rope_theta": None}, ["rope_theta is None"]),
        ({"sliding_window": 64}, ["sliding_window", "max_model_len=64"]),
        ({"rope_parameters": {"rope_type": "spiral"}}, ["rope_type", "'spiral'"]),
        ({"rope_parameters": {"rope_type": "linear"}}, ["factor"]),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0.0}}, ["factor is 0.0"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"intermediate_size": 64}, ["down_proj.weight", "(48, 70)", "(48, 64)"]),
        ({"num_hidden_layers": 3}, ["lacks model.layers.2."]),
        ({"attention_bias": True}, ["lacks", "k_proj.bias"]),
    ],
    ids=str,
)
def test_bad_config(folder, edit, changes, causes):
    edit(folder / "config.json", **changes)
    assert_refused(folder, "config.json", *causes)


def test_sliding_window_is_served_as_far_as_it_changes_nothing(folder, edit):
    before = load(folder)
    edit(folder / "config.json", sliding_window=64)
    assert load(folder, max_model_len=64).program == before.program


def test_gpt2_with_an_odd_head_size(random_model, tmp_path):
    random_model("gpt2", n_head=8).save_pretrained(tmp_path)
    assert_refused(tmp_path, "n_head", "even")


def test_missing_shard(folder, shard):
    shard.unlink()
    assert_refused(folder, shard.name, "missing")


@pytest.mark.parametrize("length", [0, 20, -1])
def test_truncated_shard(folder, shard, length):
    shard.write_bytes(shard.read_bytes()[:length])
    assert_refused(folder, shard.name, "is cut short" if length else "is empty")


def test_shard_that_goes_after_the_model_is_opened(folder, shard):
    model = load(folder)
    shard.unlink()
    with pytest.raises(ModelError, match=re.escape(shard.name)):
        model.read(model.program[-2].weight)


def test_index_without_a_weight_map(folder, edit):
    edit(folder / INDEX, weight_map=["a"])
    assert_refused(folder, INDEX, "weight_map")


def test_weights_in_another_format(folder):
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    (folder / "model.onnx").touch()
    assert_refused(folder, "no model.safetensors", "no pytorch_model.bin", "GGUF")


@pytest.mark.parametrize(("dtype", "name"), [(torch.int8, "I8"), (torch.float8_e4m3fn, "F8_E4M3")])
def test_quantized_tensor(folder, shard, dtype, name):
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    save_file(tensors | {NORM: tensors[NORM].to(dtype)}, shard)
    assert_refused(folder, shard.name, NORM, name)
