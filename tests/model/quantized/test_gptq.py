"""GPTQ and AWQ. tests/writers has the files of a library that writes them."""

import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

from multigraft import LLM
from multigraft.errors import ModelError
from multigraft.lora.base_model.check import BaseModelId, is_same
from multigraft.model import operands
from multigraft.model.files.choose import has_weights
from multigraft.model.files.hub import Hub
from multigraft.model.files.weight_file import WeightFile
from multigraft.model.quantized.tensor import reading
from multigraft.model.quantized.values import Format
from tests.model.quantized import written
from tests.model.quantized.checks import PROMPT, check_model, save_adapter
from tests.model.quantized.written import (
    WEIGHTS,
    assert_same_values,
    edit_config,
    gptq,
    load,
    read_tensors,
    save_tensors,
)
from tests.oracle import Oracle, divergences, largest_error, scored_greedy

DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(operands, "_PART_VALUES", 1)


def change(folder, **parts):
    tensors = read_tensors(folder) | {f"{DOWN}.{name}": part for name, part in parts.items()}
    save_tensors(folder, {name: tensor for name, tensor in tensors.items() if tensor is not None})


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    "options",
    [
        {"sym": True},
        {"group_size": 64, "desc_act": True},  # 96 inputs leave a shorter group.
        {"group_size": -1, "checkpoint_format": "gptq_v2"},
    ],
    ids=str,
)
def test_values(tmp_path, bits, options):
    formats = assert_same_values(gptq(tmp_path, bits=bits, **options))
    offsets = None if options.get("sym") else "zero_points"
    assert {(each.bits, each.offsets) for each in formats} == {(max(bits, 4), offsets)}


def test_activation_order_with_dynamic_rules_and_a_quantized_head(tmp_path):
    rules = {r"+:.*down_proj": {"bits": 8, "group_size": 16}}
    options = {"desc_act": True, "dynamic": rules, "lm_head": True}
    pair = gptq(tmp_path, layouts={"down_proj": (8, 16)}, head=True, **options)
    formats = {Format(4, 32, "float16", "zero_points"), Format(8, 16, "float16", "zero_points")}
    assert assert_same_values(pair) == formats
    check_model(*pair, save_adapter(pair.dequantized, tmp_path / "adapter"))


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_transposed_modules_and_experts(tmp_path, family):
    assert assert_same_values(gptq(tmp_path, family, sym=True)) == {Format(4, 32, "float16")}


@pytest.mark.parametrize("embedding", ["other", "equal", "absent"])
def test_tied_head_that_is_quantized(tmp_path, embedding):
    pair = gptq(tmp_path, head=True, changes={"tie_word_embeddings": True})
    name, head = "model.embed_tokens.weight", read_tensors(pair.dequantized)["lm_head.weight"]
    for folder in pair if embedding != "other" else ():
        tensors = read_tensors(folder) | {name: head}
        save_tensors(
            folder, {n: t for n, t in tensors.items() if (n, embedding) != (name, "absent")}
        )
    assert_same_values(pair)
    assert load(pair.quantized).spec.tied_head == (embedding != "other")


def test_scales_for_activations_that_an_fp8_release_left(tmp_path):
    pair = gptq(tmp_path)
    change(pair.quantized, activation_scale=torch.tensor(0.1))
    assert_same_values(pair)


def test_auto_round_that_names_a_kernel_for_its_packing(tmp_path):
    pair, backend = gptq(tmp_path), "auto_round:gptq:exllamav2"
    options = {"quant_method": "intel/auto-round", "backend": backend, "group_size": 32}
    edit_config(pair.quantized, quantization_config=options)
    assert_same_values(pair)


def test_zero_point_of_0_as_gptqmodel_stores_it(tmp_path):
    pair = gptq(tmp_path, checkpoint_format="gptq_v2")
    tensors = read_tensors(pair.quantized)
    tensors[f"{DOWN}.qzeros"][0, 0] = 0x12305670
    save_tensors(pair.dequantized, tensors)
    edit_config(pair.dequantized, quantization_config={"quant_method": "gptq", "format": "gptq_v2"})
    first = {name: words - 0x11111111 for name, words in tensors.items() if "qzeros" in name}
    save_tensors(pair.quantized, tensors | first)
    edit_config(pair.quantized, quantization_config={"quant_method": "gptq"})
    assert_same_values(pair)


def test_symmetric_file_that_names_the_wrong_version(tmp_path):
    pair = gptq(tmp_path, sym=True, checkpoint_format="gptq_v2")
    edit_config(pair.quantized, quantization_config={"quant_method": "gptq", "sym": True})
    assert_same_values(pair)


@pytest.mark.parametrize("g_idx", [None, torch.zeros(96).int(), torch.zeros(0).int()])
def test_inputs_in_order_need_no_g_idx(tmp_path, g_idx):
    pair = gptq(tmp_path, group_size=64)
    change(pair.quantized, g_idx=g_idx)
    assert_same_values(pair)


@pytest.mark.parametrize(
    ("file", "stem"),
    [
        (WEIGHTS, None),
        ("gptq_model-4bit-32g.safetensors", None),
        ("gptq_model-4bit-32g.bin", None),
        ("tiny-4bit.safetensors", "tiny-4bit"),
        ("tiny-GPTQ.no-act.order.safetensors", None),
    ],
)
def test_files_of_autogptq(tmp_path, file, stem):
    folder = (pair := gptq(tmp_path, changes={"mlp_bias": False})).quantized
    change(folder, bias=torch.zeros(64).half())
    if file.endswith(".bin"):
        torch.save(read_tensors(folder), folder / WEIGHTS)
    (folder / WEIGHTS).rename(folder / file)
    edit_config(folder, quantization_config=None)
    options = {"bits": 4, "group_size": 32, "model_file_base_name": stem}
    text = json.dumps(options, indent=2).replace("\n", "\r\n")
    (folder / "quantize_config.json").write_text(text, "utf-8-sig")
    assert_same_values(pair)
    assert has_weights(folder) and load(folder).weight_files == (file, "quantize_config.json")


def awq(folder):
    """Random words, of which compressed-tensors' converter gives the values."""
    floats, generator = written.save_base(folder / "float"), torch.Generator()
    quantized = dict(floats)

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, generator=generator)

    for module in written.projections(floats):
        outputs, inputs = quantized.pop(f"{module}.weight").shape
        parts = words(inputs, outputs // 8), words(inputs // 32, outputs // 8)
        scales = (torch.rand(inputs // 32, outputs, generator=generator) / 32).half()
        codes, zeros = AutoAWQConverter.reverse_awq_order(
            *AutoAWQConverter.unpack_awq(*parts, 4), 4
        )
        levels = (codes & 15) - (zeros & 15).repeat_interleave(32, 0)
        floats[f"{module}.weight"] = (levels * scales.float().repeat_interleave(32, 0)).T
        names = (f"{module}.{name}" for name in ("qweight", "qzeros", "scales"))
        quantized |= dict(zip(names, (*parts, scales), strict=True))
    options = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    return written.save_pair(folder, quantized, floats, options)


def test_awq(tmp_path):
    pair = awq(tmp_path)
    check_model(*pair, save_adapter(pair.dequantized, tmp_path / "adapter"))
    edit_config(pair.quantized, quantization_config=None)
    options = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (pair.quantized / "quant_config.json").write_text(json.dumps(options))
    assert assert_same_values(pair) == {Format(4, 32, "float16", "zero_points")}
    for tensor in load(pair.quantized).quantized.values():
        np.testing.assert_array_equal(tensor.read_floats(range(3, 13)), tensor.read()[3:13])


def test_words_are_read_once_and_not_held(tmp_path, monkeypatch):
    folder = gptq(tmp_path, changes={"intermediate_size": 2048}).quantized
    tensor = next(t for t in load(folder).quantized.values() if t.shape[0] == 2048)
    starts, read = [], WeightFile.read
    monkeypatch.setattr(WeightFile, "read", lambda *a: starts.append(a[1]) or read(*a))
    tracemalloc.start()
    try:
        for rows in (parts := list(tensor.parts())):
            tensor.read_quantized(rows)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(parts) == 32 and len(starts) == len(set(starts)) == 3
    assert held < 2048 * 64 / 8


def test_a_comparison_that_stops_early_keeps_no_words(tmp_path):
    changes = {"tie_word_embeddings": True, "hidden_size": 128}
    pair = gptq(tmp_path, head=True, changes=changes)
    assert not load(pair.quantized).spec.tied_head and not vars(reading)
    assert is_same(*(BaseModelId(str(each)) for each in pair), Hub()) and not vars(reading)


@pytest.mark.parametrize("kind", ["gptq", "compressed-tensors"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dora_reads_a_touched_file_again(tmp_path, kind, dtype):
    scheme = {"targets": ["Linear"], "weights": {"group_size": 32, "symmetric": False}}
    pair = (
        gptq(tmp_path, desc_act=True)
        if kind == "gptq"
        else written.compress(tmp_path, {"a": scheme})
    )
    adapter = save_adapter(pair.dequantized, tmp_path / "adapter", use_dora=True)
    with LLM(pair.quantized, dtype=dtype, num_threads=1, max_model_len=128) as llm:
        os.utime(pair.quantized / WEIGHTS, (1, 1))
        [output] = scored_greedy(llm, [PROMPT], [adapter], max_tokens=1, num_logprobs=-1)
    wanted = Oracle(pair.dequantized).logprobs(output)
    assert divergences(output, wanted).mean() < 0.01
    assert dtype != "float32" or largest_error(output, wanted) < 1e-3


def test_a_model_is_pickled_without_its_values(tmp_path):
    model = load(folder := gptq(tmp_path, changes={"intermediate_size": 2048}).quantized)
    weight, tensor = next((w, t) for w, t in model.quantized.items() if t.shape[0] == 2048)
    tensor.read_quantized(range(64))
    data = pickle.dumps(model.read)
    assert len(data) < (folder / WEIGHTS).stat().st_size / 10
    np.testing.assert_array_equal(pickle.loads(data)(weight), model.read(weight))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"qzeros": None}, "lacks its .*down_proj.qzeros"),
        ({"g_idx": None}, "desc_act.*lacks its g_idx"),
        ({"g_idx": torch.arange(96).int() % 2}, "g_idx does not deal 96 inputs evenly into 3"),
        ({"qweight": None}, "marks a quantized checkpoint, but is no part"),
        ({"qweight": torch.ones(15, 64).int()}, r"qweight has shape \(15, 64\)"),
        ({"scales": torch.ones(3, 32)}, r"scales has shape \(3, 32\).*\(n, 64\)"),
        ({"weight": torch.ones(64, 96)}, "beside a weight"),
        ({"act.scales": torch.ones(96)}, "act.scales is AWQ's scaling of an activation"),
    ],
)
def test_parts_that_do_not_fit(tmp_path, parts, cause):
    change(folder := gptq(tmp_path, desc_act=True).quantized, **parts)
    with pytest.raises(ModelError, match=cause):
        load(folder)


def test_cut_file(tmp_path):
    path = gptq(tmp_path).quantized / WEIGHTS
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match=r"model\.safetensors is cut short"):
        load(path.parent)
