"""A real engine, a tiny model with a real tokenizer, and adapters for any model."""

import gc
import json
import logging
import os
import threading
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from multigraft import LLM
from tests.without_torch import WITHOUT_TORCH

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# PEFT imports bitsandbytes, which would ask the hub for a kernel. This folder has none, so the
# library uses its own, in child processes too.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={Path(__file__).parent}"


@pytest.fixture(autouse=True)
def process_state():
    """Undo what a command sets for its whole process, so that no test depends on an earlier one."""
    root, logger = logging.getLogger(), logging.getLogger("multigraft")
    handlers, level, excepthook = root.handlers[:], logger.level, threading.excepthook
    yield
    root.handlers[:], threading.excepthook = handlers, excepthook
    logger.setLevel(level)
    gc.enable()


@pytest.fixture
def children_without_torch(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", WITHOUT_TORCH["PYTHONPATH"])


@pytest.fixture(scope="session")
def llm():
    with LLM(SMOLLM, dtype="bfloat16") as engine:
        yield engine


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random Llama whose answers depend on the whole context and the adapter."""
    folder = tmp_path_factory.mktemp("tiny") / "tiny-llama"
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        initializer_range=0.2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def make_adapter(tmp_path_factory):
    """Writes a LoRA folder as PEFT does, and returns its path.

    `targets` are the last parts of module names; the default is every linear layer but the head.
    Each change to a weight has a deviation of `size` over the root of the layer's inputs.
    Other keywords go into the config.
    """

    @cache
    def linear_layers(model):
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(model)
            module = transformers.AutoModelForCausalLM.from_config(config)
        return {
            name: layer
            for name, layer in module.named_modules()
            if isinstance(layer, torch.nn.Linear | Conv1D) and name != "lm_head"
        }

    def make(model, rank=8, seed=0, *, path=None, targets=None, size=0.5, **options):
        layers = {
            name: layer
            for name, layer in linear_layers(str(model)).items()
            if targets is None or name.rpartition(".")[2] in targets
        }
        transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
        generator = torch.Generator().manual_seed(seed)
        tensors = {}
        for name, layer in layers.items():
            outputs, inputs = layer.weight.T.shape if transposed else layer.weight.shape
            a = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            b = torch.randn(outputs, rank, generator=generator) * size / rank**0.5
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": str(model),
            "r": rank,
            "lora_alpha": rank,
            "fan_in_fan_out": transposed,
            "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
        }
        path = Path(path or tmp_path_factory.mktemp("adapter"))
        path.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path / "adapter_model.safetensors")
        (path / "adapter_config.json").write_text(json.dumps(config | options))
        return path

    return make
