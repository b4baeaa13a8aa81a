"""Checkpoints of bitsandbytes give that library's weights."""

import json
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from multigraft import LLM
from multigraft.errors import ModelError
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.program import projections
from tests.model.quantized import bitsandbytes_files as files
from tests.model.quantized.bitsandbytes_files import QLORA
from tests.model.quantized.checks import PROMPT, check_model, save_adapter
from tests.oracle import all_tokens, largest_error, scored_greedy

UP = "model.layers.0.mlp.up_proj"
STATE = f"{UP}.weight.quant_state.bitsandbytes__nf4"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return files.save_base(tmp_path_factory.mktemp("base"), hidden_size=64, intermediate_size=96)


@pytest.fixture(scope="module")
def nf4(base, tmp_path_factory):
    return files.save(files.quantize(base), tmp_path_factory.mktemp("nf4"))


def opened(folder):
    return open_model(str(folder), Hub(), None, None)


def read_all(model):
    return {name: model.read(p.weight) for name, p in projections(model.program).items()}


@pytest.mark.parametrize(
    ("dtype", "recipe"),
    [
        (torch.float32, QLORA),
        (torch.bfloat16, {"load_in_4bit": True}),
        (torch.float16, QLORA | {"bnb_4bit_quant_type": "fp4"}),
        (torch.bfloat16, QLORA | {"bnb_4bit_quant_storage": "bfloat16"}),
        (torch.float16, QLORA | {"bnb_4bit_quant_storage": "float16"}),
        (torch.float32, QLORA | {"bnb_4bit_quant_storage": "float32"}),
        (torch.float32, QLORA | {"bnb_4bit_quant_storage": "int8"}),
        (torch.bfloat16, QLORA | {"llm_int8_skip_modules": ["model.layers.1.mlp", "o_proj"]}),
        (torch.float16, {"load_in_8bit": True}),
    ],
)
def test_each_recipe_gives_the_librarys_weights(base, tmp_path, dtype, recipe):
    module = files.quantize(base, dtype, **recipe)
    wanted, model = files.dequantized_weights(module), opened(files.save(module, tmp_path))
    assert {weight.module for weight in model.quantized} == wanted.keys()
    for weight in model.quantized:
        found = pickle.loads(pickle.dumps(model.read))(weight).astype(np.float32)
        # LLM.int8 multiplies its three factors in another order.
        error = 2e-7 if "load_in_8bit" in recipe else 0
        np.testing.assert_allclose(found, wanted[weight.module].float(), rtol=error)


@pytest.mark.parametrize("block", [32, 64, 128, 4096])
@pytest.mark.parametrize("inputs", [64, 96, 33])
def test_blocks_may_end_inside_rows(tmp_path, block, inputs):
    base = files.save_base(tmp_path / "base", hidden_size=320, intermediate_size=inputs)
    name = "model.layers.0.mlp.down_proj.weight"
    with files.edited_copy(base, tmp_path / "nf4") as tensors:
        packed, wanted = files.packed_tensors(name, tensors[name], blocksize=block)
        tensors |= packed
    model = opened(tmp_path / "nf4")
    [weight] = model.quantized
    for rows in range(320), range(1, 2), range(7, 301), range(299, 320):
        assert np.array_equal(model.read(replace(weight, rows=rows)), wanted[rows])


@pytest.mark.parametrize(
    ("family", "recipe", "lora"),
    [
        ("llama3", QLORA, {"use_dora": True}),
        ("llama3", {"load_in_8bit": True}, {}),
        ("gpt2", {"load_in_4bit": True}, {"fan_in_fan_out": True}),
    ],
)
def test_answers_match_peft_on_the_dequantized_weights(base, tmp_path, family, recipe, lora):
    if family == "gpt2":
        base = files.save_gpt2(tmp_path / "base")
    module = files.quantize(base, **recipe)
    plain = files.save_dequantized(module, base, tmp_path / "plain")
    adapter = save_adapter(plain, tmp_path / "adapter", **lora)
    check_model(files.save(module, tmp_path / "quantized"), plain, adapter)


def test_answers_match_peft_on_the_librarys_own_layers(base, nf4, tmp_path):
    adapter = save_adapter(base, tmp_path / "adapter", use_dora=True)
    with LLM(nf4, dtype="float32", num_threads=1, max_model_len=128) as llm:
        [output] = scored_greedy(llm, [PROMPT], [adapter], max_tokens=4)
    module = PeftModel.from_pretrained(files.quantize(base), adapter)
    module.train()  # In evaluation, the library's CPU kernel computes in bfloat16.
    logits = module(torch.tensor([all_tokens(output)[:-1]])).logits[0].detach()
    assert largest_error(output, logits.log_softmax(-1).numpy()) < 1e-3


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_stacks_of_experts_are_read(tmp_path, family):
    base = files.save_base(tmp_path / "base", family)
    stacks = files.random_module(family).state_dict()
    stacks = {
        k: v for k, v in stacks.items() if k.endswith(("experts.gate_up_proj", "s.down_proj"))
    }
    with (
        files.edited_copy(base, tmp_path / "nf4") as tensors,
        files.edited_copy(base, tmp_path / "plain", is_quantized=False) as plain,
    ):
        for name in [name for name in tensors if ".experts." in name and "bias" not in name]:
            del tensors[name], plain[name]
        for name, stack in stacks.items():
            packed, plain[name] = files.packed_tensors(name, stack)
            tensors |= packed
    assert stacks
    np.testing.assert_equal(
        read_all(opened(tmp_path / "nf4")), read_all(opened(tmp_path / "plain"))
    )


def test_unsloths_linear_experts_are_read(tmp_path):
    base = files.save_base(tmp_path / "base", "gpt_oss")
    with (
        files.edited_copy(base, tmp_path / "nf4") as tensors,
        files.edited_copy(base, tmp_path / "plain", is_quantized=False) as plain,
    ):
        for name in [name for name in tensors if ".router." in name]:
            tensors[name.replace(".router.", ".router.linear.")] = tensors.pop(name)
        for name in [name for name in tensors if name.endswith("_proj")]:
            stack, biases = tensors.pop(name), tensors.pop(f"{name}_bias")
            for index, (matrix, bias) in enumerate(zip(stack, biases, strict=True)):
                tensors |= {f"{name}s.{index}.weight": matrix.T, f"{name}s.{index}.bias": bias}
                if index:  # A dynamic quantization leaves some layers as they are.
                    packed, values = files.packed_tensors(f"{name}s.{index}.weight", matrix.T)
                    tensors |= packed
                    plain[name][index] = values.T
    found, wanted = opened(tmp_path / "nf4"), opened(tmp_path / "plain")
    assert found.quantized
    np.testing.assert_equal(read_all(found), read_all(wanted))
    for bias in filter(None, (part.bias for part in projections(found.program).values())):
        assert np.array_equal(found.read(bias), wanted.read(bias))


def test_a_pickled_checkpoint_with_an_early_config_is_read(base, tmp_path):
    folder = files.save(files.quantize(base, load_in_8bit=True), tmp_path)
    wanted = read_all(opened(folder))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]["quant_method"]
    (folder / "config.json").write_text(json.dumps(config))
    np.testing.assert_equal(read_all(opened(folder)), wanted)


def as_tensor(text):
    return torch.tensor([*text.encode()], dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (STATE, None, "up_proj.weight.* quant_state or SCB is missing"),
        (STATE, as_tensor('{"shape": [96'), "nf4 is not valid JSON"),
        (STATE, as_tensor("[" * 4000), "nf4 is not valid JSON"),
        (STATE, as_tensor('{"shape": [96, 64], "blocksize": 0}'), "has the blocksize 0"),
        (f"{UP}.weight.nested_absmax", None, "nested_absmax, which is missing"),
        (f"{UP}.weight", torch.zeros(5, 1, dtype=torch.uint8), r"\(5, 1\), not 3072 values"),
    ],
)
def test_damage_is_named(nf4, tmp_path, name, value, message):
    with files.edited_copy(nf4, tmp_path) as tensors:
        del tensors[name]
        tensors |= {} if value is None else {name: value}
    with pytest.raises(ModelError, match=message):
        opened(tmp_path)


def test_any_damage_is_read_or_refused(nf4, tmp_path):
    odd = None, True, 0, -1, 3, 1.5, 2**31, 10**400, float("nan"), 1e39, "", "fp4", {}, [], [[1]]
    odd += [64, 96], [6144], [2, 48, 64], [0, 64], [96.0, 64], [2**31] * 3
    dtypes = torch.uint8, torch.int8, torch.bool, torch.bfloat16, torch.float32, torch.int64
    rng, outcomes = random.Random(0), set()
    for _ in range(120):
        with files.edited_copy(nf4, tmp_path) as tensors:
            name = rng.choice(sorted(name for name in tensors if name.startswith(UP)))
            state, own = json.loads(bytes(tensors[STATE].tolist())), tensors[name]
            match rng.randrange(7):
                case 0:
                    tensors[name] = own.to(rng.choice(dtypes))
                case 1:
                    tensors[name] = rng.choice([own[:0], own[0], own[1:], own[None]])
                case 2:
                    own.view(-1).view(torch.uint8)[rng.randrange(len(own))] = rng.randrange(256)
                case 3:
                    endings = ".SCB", ".weight_format", ".quant_state.bitsandbytes__", ".bias"
                    tensors[rng.choice([UP, name]) + rng.choice(endings)] = tensors.pop(name)
                case _:
                    state[rng.choice(sorted(state))] = rng.choice(odd)
                    tensors[STATE] = as_tensor(json.dumps(state))
        try:
            read_all(opened(tmp_path))
            outcomes.add("read")
        except ModelError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
