"""What cannot be served as PEFT would serve it is refused by name."""

import copy
import json
import os
import time

import peft
import pytest
import torch

from multigraft.errors import AdapterError
from multigraft.lora.peft.config import UNSUPPORTED

Q = "base_model.model.model.layers.1.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"alora_invocation_tokens": [1], "task_type": None}, "PEFT never activates"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights is 'olora'"),
    ],
    ids=str,
)
def test_features_not_served(llama, save, registry, options, named):
    saved = save(llama.graft(**options))
    with pytest.raises(AdapterError, match=named):
        registry.resolve(saved.path)
    with pytest.raises(AdapterError, match=named):
        registry.load("live", saved.live)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, [0]) for key in UNSUPPORTED),
        ("use_future", True),
        ("future_layer", 0),
        ("peft_type", "LOHA"),
        ("use_dora", 1),
        ("modules_to_save", "norm"),
        ("target_parameters", [1]),
        *(("trainable_token_indices", value) for value in ([-1], [1.0], 3, {"lm_head": 3})),
        ("peft_type", None),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", {}),
        *(("r", value) for value in (0, "4", 4.5, True, 10**400)),
        *(("lora_alpha", value) for value in (float("nan"), float("inf"), "6", 10**400)),
        ("use_rslora", "false"),
        ("rank_pattern", {"q_proj": 0}),
        ("alpha_pattern", ["q_proj"]),
        ("target_modules", [1]),
        ("layers_to_transform", "0"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_options(saved, check, key, value):
    saved.edit_config(**{key: value})
    with pytest.raises(AdapterError, match=f"adapter_config.json: {key} is "):
        check(saved.path)


@pytest.mark.parametrize("pattern", ["(", r"(?:.|\w|\D)*(?:.|\w)*(?<=!)", "((a{999}){999}){999}"])
def test_patterns_that_are_invalid_or_never_end(saved, check, pattern):
    saved.edit_config(alpha_pattern={pattern: 1})
    start = time.thread_time()
    with pytest.raises(AdapterError, match="alpha_pattern holds"):
        check(saved.path)
    assert time.thread_time() - start < 5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t.pop(B), f"{B} is missing"),
        (lambda t: (t.pop(A), t.pop(B)), f"{A} is missing"),
        (lambda t: t.update({f"other.{A}": t.pop(A)}), f"other.{A} is not a tensor"),
        (lambda t: t.update({f"module.{A}": t[A].clone()}), "name one tensor"),
        (lambda t: t.update({"base_model.model.qa.weight": torch.ones(2, 16)}), "qa.weight"),
        (lambda t: t.update({f"{Q}.modules_to_save.weight": torch.ones(16, 16)}), "to_save.weight"),
        (lambda t: t.update({f"{Q}.base_layer.bias": torch.ones(16)}), "bias cannot be applied"),
        (lambda t: t.update({f"{Q}.lora_magnitude_vector": torch.ones(16)}), "vector .* turn on"),
        (lambda t: t.update({A.replace(".1.", ".3."): t[A].clone()}), r"layers\.3\..* is not"),
        (lambda t: t.update({A: torch.ones(4, 17)}), rf"{A} has shape \(4, 17\).*\(4, 16\)"),
        (lambda t: t.update({A: torch.ones(5, 16), B: torch.ones(16, 5)}), "rank of 4"),
        (lambda t: t.update({B: t[B].double()}), f"{B} is 'F64'"),
        (lambda t: t.clear(), "holds no LoRA tensors"),
    ],
)
def test_bad_tensors(saved, check, change, named):
    saved.edit_tensors(change)
    with pytest.raises(AdapterError, match=named):
        check(saved.path)


def test_a_tensor_that_the_config_does_not_target(saved, check):
    saved.edit_config(exclude_modules=["layers.1.self_attn.q_proj"])
    with pytest.raises(AdapterError, match=f"{A} .* does not target"):
        check(saved.path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_values_that_are_not_finite(llama, save, check, dtype):
    live = llama.graft().to(dtype)
    lora_b = live.get_parameter(f"{Q}.lora_B.default.weight").data
    lora_b[0, :2] = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min])
    check(save(live).path).read()
    for value in ("nan", "-nan", "inf", "-inf"):
        lora_b[3, 1] = float(value)
        ref = check(save(live).path)
        with pytest.raises(AdapterError, match=f"safetensors: {B} holds NaN or infinity"):
            ref.read()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"lora_bias": True}, "lora_B.bias is missing"),
        ({"use_dora": True, "lora_bias": True}, "use_dora and lora_bias"),
        ({"modules_to_save": ["norm"]}, "model.norm.weight is missing"),
        ({"trainable_token_indices": [1]}, "trainable_tokens_delta is missing"),
        ({"peft_type": "IA3"}, "lora_A.weight .* PEFT would ignore it"),
    ],
    ids=str,
)
def test_a_config_that_calls_for_other_tensors(saved, check, changes, named):
    saved.edit_config(**changes)
    with pytest.raises(AdapterError, match=named):
        check(saved.path)


def test_another_method(llama, save, registry):
    config = peft.LoHaConfig(target_modules=["q_proj"])
    saved = save(peft.get_peft_model(copy.deepcopy(llama.module), config))
    for source in (saved.path, saved.live):
        with pytest.raises(AdapterError, match=r"peft_type is 'LOHA'.*merge"):
            registry.load("other", source)


def test_added_tokens_without_their_rows(llama, save, check):
    saved = save(llama.graft(modules_to_save=["lm_head"]))
    name = "base_model.model.lm_head.weight"
    for size, named in (52, "embed_tokens were not saved"), (70_000, "may add at most"):
        saved.edit_tensors(lambda tensors, size=size: tensors.update({name: torch.ones(size, 16)}))
        with pytest.raises(AdapterError, match=named):
            check(saved.path)


def test_a_token_past_the_saved_table(llama, save, check):
    saved = save(llama.graft(trainable_token_indices=[3]), save_embedding_layers=True)
    saved.edit_config(trainable_token_indices=[50])
    with pytest.raises(AdapterError, match="trainable_token_indices holds 50"):
        check(saved.path)


def test_dora_on_a_row_of_zeros(llama, save, check):
    saved = save(llama.graft(target_modules=["lm_head"], use_dora=True))
    saved.edit_tensors(lambda t: [t[name][7].zero_() for name in t if "lora_A" not in name])
    with pytest.raises(AdapterError, match="lora_magnitude_vector is divided by a norm"):
        check(saved.path).read()


def test_experts_trained_whole(families):
    family = families("mixtral")
    trained = family.train(target_modules=["q_proj"], modules_to_save=["experts"])
    with family.open("float32") as llm, pytest.raises(AdapterError, match="down_proj is not a"):
        trained.error(llm)


def test_limits(llama, save):
    path = save(llama.graft(rank_pattern={"layers.2.mlp.up_proj": 9})).path
    [(ref, _)] = llama.registry(max_rank=9).resolve(path)
    with pytest.raises(AdapterError, match="up_proj has rank 9, over max_lora_rank=8"):
        llama.registry(max_rank=8).resolve(path)
    llama.registry(max_values=ref.num_values).load("fits", path)
    with pytest.raises(AdapterError, match="adapter_memory_bytes"):
        llama.registry(max_values=ref.num_values - 1).load("large", path)


def _file(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def _claim(shape, offsets):
    return lambda _: _file({A: {"dtype": "F32", "shape": shape, "data_offsets": offsets}})


@pytest.mark.parametrize(
    "damage",
    [
        *(lambda data, end=end: data[:end] for end in (0, 5, 8, 100, -1)),
        lambda data: data + b"\0",
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data[:8] + b"\xff" + data[9:],
        lambda _: _file([]),
        lambda _: _file({A: 1}),
        _claim([2**40, 16], [0, 2**46]),
        _claim([2**40, 16], [0, 0]),
        _claim([-1, 0], [0, 0]),
    ],
)
def test_damaged_weights(saved, check, damage):
    saved.weights.write_bytes(damage(saved.weights.read_bytes()))
    said = r"adapter_model\.safetensors: (cut short or damaged|it .*(download|copy) it again)"
    with pytest.raises(AdapterError, match=said):
        check(saved.path)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda s: s.config.unlink(), "has no adapter_config.json"),
        (lambda s: s.config.write_text('{"r": '), "adapter_config.json is not valid JSON"),
        (lambda s: s.weights.unlink(), "has no adapter_model.safetensors"),
        (lambda s: s.weights.rename(s.weights.with_suffix(".bin")), "adapter_model.bin"),
        (lambda s: (s.weights.unlink(), os.mkfifo(s.weights)), "not a regular file"),
    ],
)
def test_bad_folders(saved, check, damage, named):
    damage(saved)
    with pytest.raises(AdapterError, match=named):
        check(saved.path)
