import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForCausalLM

SETTINGS = {
    "llama": {
        "hidden_size": 48,
        "intermediate_size": 70,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
    },
    "gpt2": {"n_embd": 24, "n_head": 3, "n_layer": 3, "n_positions": 64},
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def random_model():
    """Makes a transformers model in which no weight has a value that would hide its being lost."""

    def make(family, **settings):
        common = {"vocab_size": 83, "bos_token_id": 1, "eos_token_id": 2}
        config = AutoConfig.for_model(family, **common | SETTINGS[family] | settings)
        model = AutoModelForCausalLM.from_config(config).eval()
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.named_parameters():
            noise = 0.25 * torch.randn(parameter.shape, generator=generator)
            parameter.data = noise + (parameter.ndim == 1 and name.endswith("weight"))
        return model

    return make


@pytest.fixture(scope="session")
def _saved_llama(random_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    random_model("llama").save_pretrained(path, max_shard_size="60KB")
    return path


@pytest.fixture
def folder(_saved_llama, tmp_path):
    """A sharded Llama that a test may damage."""
    return shutil.copytree(_saved_llama, tmp_path / "model")


@pytest.fixture
def edit():
    def edit_json(path, **changes):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit_json
