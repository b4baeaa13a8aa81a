"""Checkpoints that auto-round writes, against the values with which it loads them again."""

import json

import pytest
import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round.inference.backend import GPTQ_FORMAT_NO_ZP
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from transformers import AutoModelForCausalLM, AutoTokenizer, FineGrainedFP8Config

from tests.model.quantized import written
from tests.model.quantized.checks import check_model, save_adapter

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
SIZES |= {"num_hidden_layers": 1, "tie_word_embeddings": False}
MIXED = {"down_proj": {"bits": 8, "group_size": 64}, "o_proj": {"bits": 16}}


def export(folder, form, **options):
    written.save_base(base := folder / "float", **SIZES)
    model, tokenizer = (a.from_pretrained(base) for a in (AutoModelForCausalLM, AutoTokenizer))
    writer = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, **options)
    writer.quantize_and_save(str(folder / "export"), format=form)
    [config] = (folder / "export").rglob("config.json")
    return written.Pair(config.parent, base)


def save_values(pair, values):
    """With the tensors that are not quantized as the export has them, which may be rounded."""
    floats, exported = written.read_tensors(pair.dequantized), written.read_tensors(pair.quantized)
    assert values and values.keys() <= floats.keys()
    tensors = {name: (values[name] if name in values else exported[name]) for name in floats}
    written.save_tensors(pair.dequantized, {n: t.detach().float() for n, t in tensors.items()})


@pytest.mark.parametrize(
    ("form", "sym"), [("auto_awq", False), ("auto_awq", True), ("auto_round:auto_awq", False)]
)
def test_awq(tmp_path, form, sym):
    pair = export(tmp_path, form, bits=4, group_size=32, sym=sym)
    tensors, values = written.read_tensors(pair.quantized), {}
    for module in written.projections(written.read_tensors(pair.dequantized)):
        words, zeros, scales = (tensors[f"{module}.{n}"] for n in ("qweight", "qzeros", "scales"))
        values[f"{module}.weight"] = dequantize_gemm(words, zeros, scales.float(), 4, 32).T
    save_values(pair, values)
    [held] = written.assert_same_values(pair)
    assert held.offsets == (None if sym else "zero_points")
    check_model(*pair, save_adapter(pair.dequantized, tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("auto_gptq", {"sym": False}),
        *(("auto_gptq", {"bits": bits}) for bits in (2, 3, 8)),
        ("auto_gptq", {"group_size": -1}),
        ("auto_gptq", {"layer_config": MIXED}),
        ("auto_round", {"layer_config": MIXED}),
        *(("auto_round", {"sym": False, "bits": bits}) for bits in (2, 3)),
        ("auto_round:gptqmodel", {"sym": False}),
    ],
    ids=str,
)
def test_gptq(tmp_path, form, options):
    pair = export(tmp_path, form, **{"bits": 4, "group_size": 32} | options)
    config = json.loads((pair.quantized / "config.json").read_text())["quantization_config"]
    kernel = (
        qlinear_torch if config.get("packing_format") in GPTQ_FORMAT_NO_ZP else qlinear_torch_zp
    )
    (tensors, floats), values = map(written.read_tensors, pair), {}
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        layout = config | options.get("layer_config", {}).get(module.rpartition(".")[2], {})
        outputs, inputs = floats[f"{module}.weight"].shape
        layer = kernel.QuantLinear(layout["bits"], layout["group_size"], inputs, outputs, False)
        layer.qweight, layer.qzeros = tensors[f"{module}.qweight"], tensors[f"{module}.qzeros"]
        layer.scales = tensors[f"{module}.scales"].float()
        values[f"{module}.weight"] = layer(torch.eye(inputs)).T
    save_values(pair, values)
    assert written.assert_same_values(pair)
    if "layer_config" in options:
        check_model(*pair, save_adapter(pair.dequantized, tmp_path / "adapter"))


@pytest.mark.parametrize("scheme", ["W4A16", "W8A16", "FP8_BLOCK", "MXFP4"])
def test_llm_compressor(tmp_path, scheme):
    pair = export(tmp_path, "llm_compressor", scheme=scheme)
    loaded = AutoModelForCausalLM.from_pretrained(pair.quantized, dtype=torch.float32)
    loaded.hf_quantizer.compressor.decompress_model(loaded)
    state = loaded.state_dict()
    save_values(pair, {name: t for name, t in state.items() if name.endswith("proj.weight")})
    assert written.assert_same_values(pair)


def test_fp8(tmp_path):
    pair = export(tmp_path, "fp8", scheme="FP8_BLOCK")
    options = {"dtype": torch.float32, "quantization_config": FineGrainedFP8Config(dequantize=True)}
    state = AutoModelForCausalLM.from_pretrained(pair.quantized, **options).state_dict()
    save_values(pair, {name: t for name, t in state.items() if name.endswith("proj.weight")})
    assert written.assert_same_values(pair)
    check_model(*pair, save_adapter(pair.dequantized, tmp_path / "adapter"))
