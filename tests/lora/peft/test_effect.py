"""An adapter has no effect exactly where PEFT's model answers as its base does."""

import copy
import warnings

import peft
import pytest
import torch

from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source.folder import inspect_folder
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model

TOKENS = torch.tensor([[3, 9, 20, 41]])
FEW = {"target_modules": ["v_proj"]}
ZERO, BASE = "all zero", "have the base's values"


def why_no_effect(model, path):
    return inspect_folder(AdapterReader(model, None, None), path).summary.no_effect


def distance(module, live):
    with torch.no_grad():
        return (module(TOKENS).logits - live.eval()(TOKENS).logits).abs().max()


@pytest.mark.parametrize(
    ("name", "config", "trained", "said"),
    [
        ("llama3", FEW, "layers.1.self_attn.v_proj.lora_B", ZERO),
        ("llama3", FEW | {"lora_bias": True}, "lora_B.default.bias", ZERO),
        ("llama3", FEW | {"bias": "all"}, "up_proj.bias", BASE),
        ("llama3", {"target_modules": ["embed_tokens"], "use_dora": True}, "magnitude", BASE),
        ("llama3", FEW | {"use_dora": True}, "magnitude", BASE),
        ("qwen2", FEW | {"modules_to_save": ["lm_head"]}, "modules_to_save", BASE),
        ("qwen2", FEW | {"trainable_token_indices": [9]}, "tokens_delta", BASE),
        ("gemma3", FEW | {"modules_to_save": ["norm"]}, "modules_to_save", BASE),
        ("gpt2", {"modules_to_save": ["c_proj"], "use_dora": True}, "modules_to_save", BASE),
        ("mixtral", {"target_modules": [], "target_parameters": ["down_proj"]}, "lora_B", ZERO),
        ("llama3", None, "ia3_l", "all ones"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_before_and_after_one_kind_of_tensor_is_trained(
    families, save, name, config, trained, said
):
    family = families(name)
    model = open_model(str(family.path), Hub(), None, None)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**config) if config else peft.IA3Config()
        live = peft.get_peft_model(copy.deepcopy(family.module), config)
    assert distance(family.module, live) < 1e-4
    assert said in why_no_effect(model, save(live).path)
    assert said in why_no_effect(model, save(copy.deepcopy(live).bfloat16()).path)
    for key, parameter in live.named_parameters():
        if trained in key:
            parameter.data += 0.05 * torch.randn_like(parameter)
    assert distance(family.module, live) > 1e-3
    assert why_no_effect(model, save(live).path) is None


def cancel(a, b):
    a[2:], b[:, 2:] = a[:2], -b[:, :2]


@pytest.mark.parametrize(
    ("options", "change", "said"),
    [
        ({}, lambda a, b: (a[2:].zero_(), b[:, :2].zero_()), "product of B and A is zero"),
        ({}, cancel, "product of B and A is zero"),
        ({"lora_alpha": 1e-12}, None, "product of B and A is zero or next to it"),
        (
            {"lora_alpha": 0, "target_modules": ["lm_head"]},
            None,
            "lora_alpha or alpha_pattern is 0",
        ),
    ],
)
def test_factors_that_are_not_zero(llama, save, options, change, said):
    live = llama.graft(**options)
    for layer in live.modules():
        if change and isinstance(layer, peft.tuners.lora.LoraLayer):
            change(layer.lora_A.default.weight.data, layer.lora_B.default.weight.data)
    assert distance(llama.module, live) < 1e-6
    assert said in why_no_effect(llama.model, save(live).path)


def test_one_small_step_of_training_has_an_effect(llama, save):
    live = peft.get_peft_model(copy.deepcopy(llama.module), peft.LoraConfig())
    optimizer = torch.optim.Adam(live.parameters(), lr=1e-6)
    live(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    assert why_no_effect(llama.model, save(live).path) is None
