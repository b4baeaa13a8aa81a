"""Small random base models, and adapters that PEFT itself writes for them."""

import copy
import itertools
import json
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.model import Model
from tests.lora.blocking import BlockingRegistry
from tests.lora.trained import Family


@dataclass
class BaseModel:
    module: torch.nn.Module
    model: Model

    @property
    def folder(self):
        return Path(self.model.name)

    def registry(self, max_rank=None, max_values=None, hub=None):
        return BlockingRegistry(self.model, hub or Hub(), max_rank, max_values)

    def graft(self, seed=0, **options):
        """A PeftModel with every trainable tensor off its initial value."""
        options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
        torch.manual_seed(seed)
        with warnings.catch_warnings(action="ignore"):
            live = peft.get_peft_model(copy.deepcopy(self.module), peft.LoraConfig(**options))
        for parameter in live.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.1)
        return live


@dataclass
class Saved:
    live: peft.PeftModel
    path: Path

    @property
    def config(self):
        return self.path / "adapter_config.json"

    @property
    def weights(self):
        return self.path / "adapter_model.safetensors"

    def edit_config(self, **changes):
        self.config.write_text(json.dumps(json.loads(self.config.read_text()) | changes))

    def edit_tensors(self, change):
        tensors = {name: tensor.clone() for name, tensor in load_file(self.weights).items()}
        change(tensors)
        save_file(tensors, self.weights)

    def assert_equals(self, adapter):
        layers = {
            name: layer
            for name, layer in self.live.base_model.model.named_modules()
            if isinstance(layer, peft.tuners.lora.LoraLayer)
        }
        assert set(adapter.modules) == set(layers)
        for name, (a, b, scale, *_) in adapter.modules.items():
            layer = copy.deepcopy(layers[name]).float()
            wanted = layer.get_delta_weight(self.live.active_adapter).detach().numpy()
            delta = scale * b.astype(np.float32) @ a.astype(np.float32)
            assert np.abs(wanted).max() > 1e-3
            np.testing.assert_allclose(
                delta.T if layer.fan_in_fan_out else delta, wanted, atol=1e-6
            )


def _base(folder, config):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return BaseModel(module, open_model(str(folder), Hub(), None, None))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return _base(tmp_path_factory.mktemp("llama"), config)


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return _base(tmp_path_factory.mktemp("gpt2"), config)


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    return cache(lambda name: Family(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def save(tmp_path):
    numbers = itertools.count()

    def save(live, path=None, **options):
        path = path or tmp_path / f"adapter{next(numbers)}"
        with warnings.catch_warnings(action="ignore"):
            live.save_pretrained(path, **options)
        return Saved(live, path)

    return save


@pytest.fixture
def saved(llama, save):
    return save(llama.graft())


@pytest.fixture
def registry(llama):
    return llama.registry()


@pytest.fixture
def check(registry):
    def check(choice):
        [(ref, strength)] = registry.resolve(choice)
        assert strength == 1
        return ref

    return check
