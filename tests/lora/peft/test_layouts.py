"""Other trainers' names and dtypes for the same tensors, strengths, and what a plan reports."""

import copy
import dataclasses
import re
import shutil

import numpy as np
import peft
import pytest
import torch

from multigraft.errors import AdapterError
from multigraft.lora.peft.dora import row_norms
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source.folder import inspect_folder
from tests.lora.conftest import Saved

ENDS = ["embed_tokens", "lm_head"]
EVERYTHING = {"use_dora": True, "bias": "all", "modules_to_save": ENDS}


def renamed(trained, folder, rename):
    twin = Saved(trained.live, shutil.copytree(trained.path, folder))
    twin.edit_tensors(lambda t: t.update({rename(name): t.pop(name) for name in list(t)}))
    return twin


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        (r"^base_model\.model\.", "base_model.model._orig_mod."),
        (r"^base_model\.model\.", ""),
        (r"(layers\.\d+)", r"\1._fsdp_wrapped_module._checkpoint_wrapped_module"),
        (r"model\.model\.", "model.model.language_model."),
        (r"^base_model\.model\.", "base_model.model.language_model."),
    ],
)
def test_wrapper_prefixes(families, tmp_path, old, new):
    family = families("llama3")
    trained = family.train(target_modules=["q_proj", "up_proj"], **EVERYTHING)
    twin = renamed(trained, tmp_path / "twin", lambda name: re.sub(old, new, name))
    with family.open("float32") as llm:
        assert trained.error(llm, twin.path) < 1e-3


@pytest.mark.parametrize("targets", [["q_proj"], ".*vision_tower.*q_proj"])
def test_tensors_for_the_tower_change_no_text(families, targets):
    family = families("gemma3_multimodal")
    trained = family.train(target_modules=targets)
    with family.open("float32") as llm:
        assert trained.error(llm) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_files_of_half_precision(families, dtype):
    family = families("llama3")
    trained = family.train(**EVERYTHING)
    for parameter in trained.live.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype).float()
    Saved(trained.live, trained.path).edit_tensors(
        lambda t: t.update({name: t[name].to(dtype) for name in t})
    )
    with family.open("float32") as llm:
        assert trained.error(llm) < 1e-3


@pytest.mark.parametrize(
    ("name", "block", "targets"),
    [
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
    ],
)
def test_experts_as_linear_layers(families, name, block, targets):
    """The files of transformers 4, against PEFT's own conversion of them."""
    family = families(name)
    shapes = {
        key.replace(".mlp.", f".{block}.").removesuffix(".weight"): tensor.shape
        for key, tensor in family.module.named_parameters()
        if ".mlp." in key
    }
    for key in [key for key in shapes if key.endswith("experts.down_proj")]:
        stem = key.removesuffix("down_proj")
        (count, hidden, inner), _ = shapes.pop(key), shapes.pop(f"{stem}gate_up_proj")
        sizes = dict(zip(targets, [(inner, hidden)] * 2 + [(hidden, inner)], strict=True))
        shapes |= {f"{stem}{i}.{part}": sizes[part] for i in range(count) for part in sizes}

    def refill(tensors):
        tensors.clear()
        for module, (outputs, inputs) in shapes.items():
            tensors[f"base_model.model.{module}.lora_A.weight"] = 0.1 * torch.randn(4, inputs)
            tensors[f"base_model.model.{module}.lora_B.weight"] = 0.1 * torch.randn(outputs, 4)

    trained = family.train(target_modules=["q_proj"])
    old = Saved(None, trained.path)
    old.edit_tensors(refill)
    old.edit_config(target_modules=[*targets, "gate"])
    trained.live = peft.PeftModel.from_pretrained(copy.deepcopy(family.module), old.path)
    assert family.distance(trained) > 0.05
    with family.open("float32") as llm:
        assert trained.error(llm) < 1e-3
        old.edit_tensors(lambda t: [t.pop(key) for key in list(t) if f".2.{targets[0]}." in key])
        old.edit_config()
        with pytest.raises(AdapterError, match=f"experts.2.{targets[0]}.lora_A.weight is missing"):
            trained.error(llm)


def test_dora_on_one_expert(families):
    """Today's PEFT cannot run it, so its weight is merged here by DoRA's definition."""
    family = families("mixtral")
    trained, stem = family.train(target_modules=["q_proj"]), "model.layers.0.block_sparse_moe"
    trained.live = copy.deepcopy(family.module)
    weight = trained.live.model.layers[0].mlp.experts.down_proj.data[1]
    a, b, magnitude = torch.randn(4, 80) / 9, torch.randn(48, 4) / 9, 1 + torch.rand(48)
    weight += 6 / 4 * b @ a
    weight *= (magnitude / weight.norm(dim=1))[:, None]
    parts = {"lora_A.weight": a, "lora_B.weight": b, "lora_magnitude_vector": magnitude}
    tensors = {f"base_model.model.{stem}.experts.1.w2.{k}": v for k, v in parts.items()}
    old = Saved(None, trained.path)
    old.edit_tensors(lambda t: (t.clear(), t.update(tensors)))
    old.edit_config(target_modules=[f"{stem}.experts.1.w2"], use_dora=True)
    assert family.distance(trained) > 0.05
    with family.open("float32") as llm:
        assert trained.error(llm) < 1e-3


def test_a_blend_adds_the_scaled_differences(families):
    family = families("llama3")
    first = family.train(bias="all", lora_bias=True, modules_to_save=["lm_head"])
    second = family.train(target_modules=["k_proj"], trainable_token_indices=[3, 70])
    strengths = {first.path: 0.5, second.path: -1.5}
    blended, base = copy.deepcopy(family.module), family.module.state_dict()
    for each in (first, second):
        merged = each.live.merge_and_unload().state_dict()
        for name, parameter in blended.named_parameters():
            parameter.data += strengths[each.path] * (merged[name] - base[name])
    first.live = blended
    with family.open("float32") as llm:
        assert first.error(llm, strengths) < 1e-3


@pytest.mark.parametrize(
    ("options", "features", "blends"),
    [
        ({}, set(), True),
        ({"use_dora": True}, {"dora"}, False),
        ({"lora_bias": True}, {"lora_bias"}, True),
        ({"target_modules": ENDS}, {"embedding", "head"}, True),
        ({"modules_to_save": ["lm_head"]}, {"modules_to_save"}, True),
        ({"modules_to_save": ["norm"]}, {"modules_to_save", "norms"}, False),
        ({"trainable_token_indices": [4]}, {"trainable_token_indices"}, True),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_what_a_plan_says(llama, save, check, options, features, blends):
    path = save(llama.graft(**options)).path
    blind = AdapterReader(dataclasses.replace(llama.model, read=None), None, None)
    _, plan, contents, *_ = inspect_folder(blind, path)
    adapter = check(path).read()
    assert (plan.features, plan.blends, set(plan.ranks.values())) == (features, blends, {4})
    assert contents == (adapter.digest, [], None, "")
    parts = [part for change in adapter.modules.values() for part in change]
    arrays = [getattr(part, "values", part) for part in parts]
    assert plan.num_values >= sum(each.size for each in arrays if isinstance(each, np.ndarray))


def test_the_digest_covers_the_tokens_that_the_config_names(llama, save, check):
    saved = save(llama.graft(trainable_token_indices=[4]))
    before = check(saved.path).read().digest
    saved.edit_config(trainable_token_indices=[5])
    assert check(saved.path).read().digest != before


def test_a_frozen_copy_changes_only_the_rows_that_differ(llama, save, check):
    saved = save(llama.graft(target_modules=["lm_head"]).bfloat16())
    assert check(saved.path).read().modules["lm_head"].rows is None
    saved.edit_tensors(lambda t: t["base_model.model.lm_head.base_layer.weight"][7, 7].add_(1))
    saved.edit_config()
    rows = check(saved.path).read().modules["lm_head"].rows
    assert (rows.indices.tolist(), rows.values[0, 7]) == ([7], pytest.approx(1, abs=0.01))


def test_like_adapters_share_a_plan_and_nothing_else(llama, save):
    reader = AdapterReader(llama.model, None, None)
    lives = llama.graft(), llama.graft(seed=1), llama.graft(lora_alpha=7)
    first, like, other = (inspect_folder(reader, save(live).path) for live in lives)
    assert first.plan is like.plan is not other.plan
    assert len({each.summary.digest for each in (first, like, other)}) == 3


@pytest.mark.parametrize(
    ("outputs", "inputs", "rank"), [(48, 3001, 16), (7, 20, 1), (32, 200, 300)]
)
def test_row_norms(outputs, inputs, rank):
    rng = np.random.default_rng(0)
    shapes = (outputs, inputs), (rank, inputs), (outputs, rank)
    w, a, b = (rng.standard_normal(shape, np.float32) for shape in shapes)
    wanted = np.linalg.norm(w + 0.3 * np.float64(b) @ a, axis=1)
    np.testing.assert_allclose(row_norms(w, a, b, 0.3), wanted, rtol=1e-5)
