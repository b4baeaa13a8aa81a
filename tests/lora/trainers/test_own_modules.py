"""Adapters from models whose modules are not those of transformers, against merged weights."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import save_file

from multigraft.errors import AdapterError
from multigraft.lora.inspect import Inspector
from tests.lora.trained import VOCAB_SIZE, Family, Trained

PREFIX = "base_model.model."
RANK, ALPHA = 4, 6
ALL = slice(None)
EVEN, ODD = slice(0, None, 2), slice(1, None, 2)


class Written:
    """Random LoRA under any name, beside a copy of the model into which it is merged."""

    def __init__(self, family, path):
        torch.manual_seed(0)
        self.family, self.path, self.tensors = family, path, {}
        self.merged = copy.deepcopy(family.module)

    def matching(self, pattern):
        """Each parameter's name and matrices, as (outputs, inputs)."""
        found = [(k, v.data) for k, v in self.merged.named_parameters() if re.search(pattern, k)]
        assert found
        is_transposed = self.family.name == "gpt_oss"
        return [(k, v.mT if v.ndim == 3 and is_transposed else v) for k, v in found]

    def add(self, module, weight, rank=RANK, alpha=ALPHA):
        *experts, outputs, inputs = weight.shape
        a, b = torch.randn(*experts, rank, inputs) / 10, torch.randn(*experts, outputs, rank) / 10
        weight += alpha / rank * b @ a
        self.tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}

    def add_each(self, pattern, module, rows=ALL, **options):
        """`module` replaces what `pattern` matches. It holds `{}` if each expert is a module."""
        for name, weight in self.matching(pattern):
            name = re.sub(pattern, module, name).removesuffix(".weight")
            for index, each in enumerate(weight if "{}" in name else [weight]):
                self.add(name.format(index), each[..., rows, :], **options)

    def rename(self, old, new):
        self.tensors = {re.sub(old, new, name): each for name, each in self.tensors.items()}

    def save(self, **config):
        usual = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "task_type": "CAUSAL_LM"}
        tensors = {PREFIX + name: each for name, each in self.tensors.items()}
        self._write("adapter_model", tensors, usual | {"target_modules": "all-linear"} | config)

    def save_as_mlx(self):
        tensors = {
            f"{name[:-8]}{name[-8].lower()}": each.T if each.ndim == 2 else each
            for name, each in self.tensors.items()
        }
        options = {"rank": RANK, "scale": ALPHA / RANK}
        self._write("adapters", tensors, {"fine_tune_type": "lora", "lora_parameters": options})

    def _write(self, stem, tensors, config):
        tensors = {name: each.contiguous() for name, each in tensors.items()}
        save_file(tensors, self.path / f"{stem}.safetensors")
        (self.path / "adapter_config.json").write_text(json.dumps(config))

    def report(self):
        return Inspector({"model": str(self.family.path)}).report(str(self.path))

    def assert_served(self):
        trained = Trained(self.merged, self.path, VOCAB_SIZE)
        assert self.family.distance(trained) > 0.05
        with self.family.open("float32") as llm:
            assert trained.error(llm) < 1e-3
        assert self.report().error is None


@pytest.fixture
def written(families, tmp_path):
    return lambda name: Written(families(name), tmp_path)


QKV = {"q": slice(0, 24), "k": slice(24, 48), "v": slice(48, None)}
GATE, UP = slice(0, 24), slice(24, None)  # of a stack whose experts have 24 inner values


@pytest.mark.parametrize("parts", ["qkv", "v", "qk"])
def test_split_qkv_with_a_rank_and_alpha_for_each_part(written, parts):
    adapter, ranks, alphas = written("qwen3_5_multimodal"), {"k": 7, "v": 1}, {"q": 2, "v": 3}
    for x in parts:
        options = {"rank": ranks.get(x, RANK), "alpha": alphas.get(x, ALPHA)}
        adapter.add_each("in_proj_qkv", f"in_proj_{x}", QKV[x], **options)
    adapter.add_each("in_proj_z", "in_proj_z")
    adapter.save(
        target_modules=[f"in_proj_{x}" for x in f"{parts}z"],
        rank_pattern={f"in_proj_{x}": rank for x, rank in ranks.items()},
        alpha_pattern={f"in_proj_{x}": alpha for x, alpha in alphas.items()},
    )
    adapter.assert_served()


def test_split_qkv_that_is_incomplete_or_of_another_size(written):
    adapter = written("qwen3_5_multimodal")
    adapter.add_each("in_proj_qkv", "in_proj_q", QKV["q"])
    adapter.save(target_modules=["in_proj_q", "in_proj_k"])
    assert "in_proj_k.lora_A.weight is missing" in adapter.report().error
    adapter.add_each("in_proj_qkv", "in_proj_k", QKV["v"])
    adapter.save()
    assert "in_proj_k.lora_B.weight has shape (40, 4)" in adapter.report().error


def test_names_of_parts_mean_nothing_to_peft(families):
    family = families("nemotron_h")
    trained = family.train(target_modules=["gate_proj", "x_proj", "in_proj"])
    with family.open("float32") as llm:
        assert trained.error(llm) < 1e-3


def test_tinker_s_qwen3_5(written):
    adapter = written("qwen3_5_moe")
    for x, rows in QKV.items():
        adapter.add_each("in_proj_qkv", f"in_proj_{x}", rows)
    adapter.add_each("experts.gate_up_proj", "experts.w1", GATE)
    adapter.add_each("experts.gate_up_proj", "experts.w3", UP)
    adapter.add_each("experts.down_proj", "experts.w2")
    adapter.add_each("lm_head", "model.unembed_tokens")
    adapter.save()
    adapter.assert_served()


def test_tinker_s_tied_head_in_a_multimodal_model(written):
    adapter = written("qwen3_5_multimodal")
    adapter.merged.lm_head.weight = copy.deepcopy(adapter.merged.lm_head.weight)
    adapter.add_each("lm_head", "model.language_model.embed_tokens")
    adapter.save(target_modules=["embed_tokens"])
    adapter.assert_served()


def test_tinker_s_gpt_oss(written):
    adapter = written("gpt_oss")
    adapter.add_each(r"self_attn(\.\w+\.weight)", r"attn\1")
    adapter.add_each("gate_up_proj$", "w1", EVEN)
    adapter.add_each("gate_up_proj$", "w3", ODD)
    adapter.add_each("down_proj$", "w2")
    adapter.save()
    adapter.assert_served()


def test_tinker_s_nemotron(written):
    adapter = written("nemotron_h")
    adapter.add_each("in_proj.weight", "gate_proj", slice(0, 72))
    adapter.add_each("in_proj.weight", "x_proj", slice(72, 144))
    adapter.add_each("up_proj$", "w1")
    adapter.add_each("down_proj$", "w2")
    adapter.add_each("lm_head", "model.lm_head")
    empty = "model.layers.3.mixer.experts.w3.lora_{}.weight"
    adapter.tensors |= {empty.format(x): torch.zeros(0) for x in "AB"}
    adapter.save()
    adapter.assert_served()


@pytest.mark.parametrize("head", ["lm_head", "backbone.lm_head"])
def test_nemotron_s_own_code(written, head):
    adapter = written("nemotron_h")
    adapter.add_each(r"(in|out|q|up)_proj.weight", r"\1_proj")
    adapter.add_each(r"(up_proj)$", r"{}.\1")
    adapter.add_each("lm_head", head)
    adapter.rename("^model", "backbone")
    adapter.save(target_modules=r"backbone\..*\.(in|out|q|up)_proj|lm_head")
    adapter.assert_served()


def test_lfm2_s_single_experts(written):
    adapter = written("lfm2_moe")
    adapter.add_each("gate_up_proj", "{}.w1", GATE)
    adapter.add_each("gate_up_proj", "{}.w3", UP)
    adapter.add_each(r"(w1|w3|gate)\.weight", r"\1")
    adapter.save(target_modules=["w1", "w3", "gate"])
    adapter.assert_served()


def test_unsloth_s_single_experts(written):
    adapter = written("gpt_oss")
    adapter.add_each("gate_up_proj$", "gate_up_projs.{}")
    adapter.add_each("down_proj$", "down_projs.{}", rank=2)
    adapter.add_each("router.weight", "router.linear")
    adapter.save(target_modules=r".*(_projs\.\d+|linear)", rank_pattern={r"down_projs\.\d+": 2})
    adapter.assert_served()
    assert adapter.report().targets == ["down_projs", "gate_up_projs", "router"]


def test_unsloth_names_stacks_that_its_quantized_model_lacks(written):
    adapter = written("gpt_oss")
    adapter.add_each("q_proj.weight", "q_proj")
    config = {
        "target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"],
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    }
    adapter.save(**config)
    assert "gate_up_proj.lora_A.weight is missing" in adapter.report().error
    adapter.save(**config, auto_mapping={"unsloth_fixed": True})
    adapter.assert_served()


def test_granite_in_transformers_4(families, tmp_path):
    family = families("granite4")
    names = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]
    trained = family.train(target_modules=[], target_parameters=names)
    adapter = Written(family, tmp_path)
    adapter.merged = trained.live
    state = trained.live.base_model.model.state_dict()
    adapter.tensors = {k.replace(".default", ""): v for k, v in state.items() if "lora_" in k}
    adapter.rename(r"experts\.base_layer", "input_linear")
    adapter.rename("experts", "output_linear")
    adapter.rename("router", "router.layer")
    stacks = ["block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"]
    adapter.save(target_modules=["layer"], target_parameters=stacks)
    adapter.assert_served()


MLX = {
    "gemma4_multimodal": [
        ("experts.gate_up_proj", "experts.switch_glu.gate_proj", GATE),
        ("experts.down_proj", "experts.switch_glu.down_proj"),
        ("router.proj", "router.proj"),
    ],
    "gpt_oss": [("gate_up_proj$", "up_proj", ODD), ("router.weight", "router")],
    "granite4": [("experts.down_proj", "switch_mlp.down_proj"), ("router", "router.layer")],
    "lfm2_moe": [("experts.gate_up_proj", "switch_mlp.up_proj", UP), ("w3", "up_proj")],
    "nemotron_h": [
        (r"\.experts.up_proj", ".switch_mlp.fc1"),
        (r"\.experts.down_proj", ".switch_mlp.fc2"),
        ("in_proj.weight", "in_proj"),
    ],
}


@pytest.mark.parametrize("name", MLX)
def test_mlx_lm(written, name):
    adapter = written(name)
    for each in MLX[name]:
        adapter.add_each(*each)
    adapter.rename(r"^model\.language_model", "language_model.model")
    adapter.rename(r"^model(?=.*mixer)", "backbone")
    adapter.save_as_mlx()
    adapter.assert_served()


def test_mlx_lm_s_dense_granite(tmp_path):
    adapter = Written(Family("granite4", tmp_path, num_local_experts=0), tmp_path)
    adapter.add_each("shared_mlp.input_linear", "mlp.gate_proj", slice(0, 40))
    adapter.add_each("shared_mlp.input_linear", "mlp.up_proj", slice(40, None))
    adapter.add_each("shared_mlp.output_linear", "mlp.down_proj")
    adapter.add_each("mamba.in_proj.weight", "mamba.in_proj")
    adapter.save_as_mlx()
    adapter.assert_served()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("qwen3_5_multimodal", r"^model\.language_model\.", "model."),
        ("gemma4_multimodal", r"^model\.language_model\.", "model."),
        ("qwen3_5_moe", r"^model\.", "model.language_model."),
        ("gemma4", r"^model\.", "model.language_model."),
    ],
)
def test_the_text_class_and_the_multimodal_class_share_adapters(written, name, old, new):
    adapter = written(name)
    adapter.add_each(r"(q_proj|in_proj_b|projection)(?<!embedding_projection)\.weight", r"\1")
    adapter.tensors = {k: v for k, v in adapter.tensors.items() if "vision" not in k}
    adapter.rename(old, new)
    adapter.save(target_modules=[name.rpartition(".lora_")[0] for name in adapter.tensors])
    adapter.assert_served()


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss", "lfm3"])
def test_a_config_like_torchtune_s_on_a_family_that_it_lacks(written, name):
    adapter = written(name)
    adapter.add_each("q_proj.weight", "q_proj")
    adapter.save()
    config = {"r": RANK, "lora_alpha": ALPHA, "target_modules": ["q_proj"], "peft_type": "LORA"}
    (adapter.path / "adapter_config.json").write_text(json.dumps(config))
    adapter.assert_served()


def test_a_gate_for_experts_that_have_none(written):
    adapter = written("nemotron_h")
    adapter.add_each("up_proj$", "w3")
    adapter.save()
    with adapter.family.open("float32") as llm, pytest.raises(AdapterError, match=r"w3.* is not a"):
        llm.load_adapter("gated", adapter.path)
