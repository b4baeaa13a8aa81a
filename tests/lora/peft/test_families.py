"""Adapters on what the hybrids, Gemma 4 and gpt-oss have beyond Llama, against PEFT."""

import re

import pytest
import torch

from multigraft import SamplingParams
from multigraft.errors import AdapterError
from multigraft.lora.inspect import Inspector
from multigraft.lora.peft.target_modules import find_target_modules
from multigraft.model.files.hub import Hub
from multigraft.model.load import outline_model
from multigraft.model.program import weights
from tests.lora.conftest import Saved
from tests.lora.trained import VOCAB_SIZE, Family, assert_equal_to_peft
from tests.model.small import SETTINGS

PREFIX = "base_model.model."
FAINT = {"target_modules": r"(?!.*vision).*\.1\.\w+\.q_proj", "lora_alpha": 1e-4}
TABLES = ["embed_tokens", "embed_tokens_per_layer"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
TOKENS = [3, *range(VOCAB_SIZE, VOCAB_SIZE + 3)]


def parameters(*names):
    return {"target_modules": [], "target_parameters": [*names], "lora_alpha": 20}


def on_linear_layers(pattern):
    return {
        "dora": {"target_modules": pattern, "use_dora": True},
        "biases": {"target_modules": pattern, "lora_bias": True, "bias": "lora_only"},
        "ia3": {"ia3": True, "target_modules": pattern, "feedforward_modules": "none"},
        "ia3_inputs": {"ia3": True, "target_modules": pattern, "feedforward_modules": pattern},
    }


KINDS = {
    "gemma4": on_linear_layers(r".*(proj|projection|gate)")
    | {
        "stacks": parameters(*STACKS),
        "tables": {"target_modules": TABLES, "use_dora": True},
        "saved": FAINT | {"modules_to_save": ["per_layer_projection_norm", "router.proj"]},
        "saved_attention": {"target_modules": ["up_proj"], "modules_to_save": ["self_attn"]},
        "added": FAINT | {"added": 3, "modules_to_save": [*TABLES, "lm_head"]},
        "tokens": FAINT | {"added": 3, "trainable_token_indices": dict.fromkeys(TABLES, TOKENS)},
        "fewer": {"added": -4, "target_modules": TABLES},
    },
    "gemma4_multimodal": {"all_linear": {}, "stacks": parameters(*STACKS)},
    "gpt_oss": {
        "recipe": {"target_parameters": [f"1.mlp.{stack}" for stack in STACKS]},
        "down": parameters("down_proj"),
        "router": parameters("router.weight") | {"bias": "all"},
        "saved_router": FAINT | {"modules_to_save": ["router"]},
    },
    "granite4": on_linear_layers(r".*(_proj|_linear)")
    | {"stacks": parameters(*STACKS, "router.weight")},
    "lfm2_moe": on_linear_layers(r".*(_proj|w\d)") | {"stacks": parameters(*STACKS, "gate.weight")},
    "lfm3": on_linear_layers(r".*_proj"),
    # PEFT refuses LoRA on this family's out_proj.
    "nemotron_h": on_linear_layers(r".*(?<!out)_proj")
    | {
        "stacks": parameters("experts.up_proj", "experts.down_proj", "gate.weight"),
        "up": parameters("experts.up_proj"),
        "saved": FAINT | {"modules_to_save": ["gate", "norm", "out_proj", "embeddings"]},
    },
    "qwen3_5_moe": on_linear_layers(r".*(proj\w*|_gate)")
    | {
        "stacks": {"target_parameters": [*STACKS, "gate.weight"]},
        "norms": FAINT | {"modules_to_save": ["norm", "q_norm"]},
    },
    "qwen3_5_multimodal": {"all_linear": {}, "head": {"target_modules": ["lm_head"]}},
    # Here PEFT takes the names of the experts' projections for their stacks as well.
    "qwen3_next": {"usual": {"target_modules": ["in_proj_ba", "gate_proj", "up_proj"]}},
}


@pytest.fixture(scope="module", params=KINDS)
def case(request, families):
    family = families(request.param)
    return family, {name: family.train(**kind) for name, kind in KINDS[request.param].items()}


def test_float32(case):
    assert_equal_to_peft(*case)


def test_identical_bits_alone_and_among_all_the_others(case):
    family, adapters = case
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=5, detokenize=False)
    work = [(each.prompt, each.path) for each in adapters.values()]

    def bits(llm, work):
        prompts, paths = map(list, zip(*work, strict=True))
        outputs = llm.generate(prompts, params, lora_request=paths, use_tqdm=False)
        return [each.outputs[0].logprobs for each in outputs]

    with family.open("bfloat16") as llm:
        assert bits(llm, work) == [bits(llm, [each])[0] for each in work]


def test_check_takes_them_all(case):
    family, adapters = case
    inspector = Inspector({"model": str(family.path)})
    same_tokens = [each for each in adapters.values() if each.vocab_size == VOCAB_SIZE]
    reports = [inspector.report(str(each.path)) for each in same_tokens]
    assert [report.error for report in reports if report.error] == []


@pytest.mark.parametrize("name", KINDS)
def test_each_weight_has_a_target(families, name):
    program = outline_model(str(families(name).path), Hub(), None, None).program
    known = {w for each in find_target_modules(program).values() for w in (each.weight, each.bias)}
    assert {weight for weight in weights(program) if weight.is_stored} <= known


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("granite4", {"bias": "all"}, r"changes model.layers.0.mamba.conv1d.bias"),
        ("qwen3_5_moe", {"modules_to_save": ["0.linear_attn"]}, r"changes \S+linear_attn.A_log"),
        ("lfm3", {"modules_to_save": ["conv.conv"]}, r"changes model.layers.0.conv.conv.bias"),
        ("gemma4", {"modules_to_save": ["router"]}, r"changes \S+router.per_expert_scale"),
        ("gemma4", {"added": 3}, r"rows of model.embed_tokens_per_layer were not saved"),
        ("gpt_oss", {"modules_to_save": ["0.self_attn"]}, r"changes \S+self_attn.sinks"),
        ("gpt_oss", {"modules_to_save": ["experts"]}, r"experts.down_proj"),
        ("lfm3", {"target_modules": ["conv.conv"], "r": 48}, r"lora_A.weight changes \S+conv.we"),
    ],
)
def test_refusals(families, name, options, said):
    family = families(name)
    trained = family.train(**FAINT | options)
    assert re.search(said, Inspector({"model": str(family.path)}).report(str(trained.path)).error)
    with family.open("float32") as llm, pytest.raises(AdapterError, match=said):
        trained.error(llm)


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss", "nemotron_h"])
def test_untrained_copies_of_other_parameters(families, name):
    """Earlier releases of PEFT saved every tensor with `bias` in its name."""
    family = families(name)
    trained = family.train(target_modules=["q_proj"])
    copies = {
        PREFIX + key: tensor.bfloat16()
        for key, tensor in family.module.state_dict().items()
        if re.search("_bias|conv1d|scal|A_log|sinks", key)
    }
    Saved(None, trained.path).edit_tensors(lambda tensors: tensors.update(copies))
    with family.open("float32") as llm:
        assert copies
        assert trained.error(llm) < 1e-3


@pytest.mark.parametrize(
    "module",
    [
        "model.language_model.layers.3.self_attn.k_proj",  # older transformers had it, unused
        "model.audio_tower.layers.0.self_attn.q_proj.linear",
        "model.embed_audio.embedding_projection",
        "mtp.layers.0.self_attn.q_proj",
    ],
)
def test_tensors_that_change_no_text_are_reported(families, caplog, module):
    family = families("gemma4_multimodal")
    trained = family.train(target_modules=r".*language_model.*\.[qk]_proj")
    pair = {f"{PREFIX}{module}.lora_{x}.weight": torch.ones(4, 4) for x in "AB"}
    Saved(None, trained.path).edit_tensors(lambda tensors: tensors.update(pair))
    with family.open("float32") as llm:
        assert trained.error(llm) < 1e-3
    assert f"2 tensors, such as '{PREFIX}{module}" in caplog.text


def test_a_router_that_is_a_linear_layer_cannot_be_left_out(families):
    trained = families("gemma4").train(target_modules=["router.proj"])
    lost = [f"{PREFIX}model.layers.2.router.proj.lora_{x}.weight" for x in "AB"]
    Saved(None, trained.path).edit_tensors(lambda tensors: [*map(tensors.pop, lost)])
    assert f"{lost[0]} is missing" in Inspector({}).report(str(trained.path)).error


def test_square_stacks_of_gpt_oss_from_an_early_peft(tmp_path):
    """The real down_proj is square, and PEFT has always read a transposed stack rightly."""
    family = Family("gpt_oss", tmp_path, intermediate_size=SETTINGS["gpt_oss"]["hidden_size"])
    trained = family.train(**parameters("down_proj"))
    Saved(None, trained.path).edit_config(peft_version="0.18.0")
    with family.open("float32") as llm:
        assert family.distance(trained) > 0.05
        assert trained.error(llm) < 1e-3
