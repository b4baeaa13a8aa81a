"""compressed-tensors, FP8, MXFP4 and ModelOpt, against the libraries that write and read them."""

import json
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.modelopt import ModelOptConverter
from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker
from compressed_tensors.quantization import preset_name_to_scheme
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from multigraft.errors import ModelError
from multigraft.model import operands
from multigraft.model.quantized.values import Format
from tests.model.quantized import written
from tests.model.quantized.checks import check_model, save_adapter
from tests.model.quantized.written import assert_same_values, compress, read_tensors, save_tensors

DOWN = "model.layers.0.mlp.down_proj.weight"
FP8 = {"type": "float", "num_bits": 8}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(operands, "_PART_VALUES", 1)


def only(weights, **scheme):
    if isinstance(weights, str):
        return {"all": preset_name_to_scheme(weights, ["Linear"])}
    return {"all": {"targets": ["Linear"], "weights": weights, **scheme}}


def grouped(bits, group=32, **more):
    return {"num_bits": bits, "strategy": "group", "group_size": group, **more}


def block(height, width):
    return FP8 | {"strategy": "block", "block_structure": [height, width]}


STATIC = {"input_activations": {"num_bits": 8, "symmetric": False}}
STATIC_FP8 = {"input_activations": FP8}
ZEROS = {"symmetric": False}


@pytest.mark.parametrize(
    ("groups", "kinds"),
    [
        (only(grouped(4)), {(4, None)}),
        *((only(grouped(n, **ZEROS)), {(max(n, 4), "zero_points")}) for n in (2, 3, 4, 5, 6, 8)),
        (only(grouped(3)), {(4, None)}),
        (only(grouped(7)), {(8, None)}),
        (only({"num_bits": 4, "strategy": "channel"} | ZEROS), {(4, "zero_points")}),
        (only({"num_bits": 4, "strategy": "tensor"} | ZEROS), {(4, "zero_points"), (4, None)}),
        (only({"strategy": "channel"}, **STATIC), {(8, None)}),
        (only({"strategy": "channel"} | ZEROS, **STATIC), {(8, "zero_points")}),
        (only(grouped(4), format="int-quantized", **STATIC), {(8, None)}),
        (only(FP8 | {"strategy": "tensor"}, **STATIC_FP8), {(8, None)}),
        (only("FP8_DYNAMIC"), {(8, None)}),
        (only(block(64, 64), **STATIC_FP8), {(8, None)}),  # 96 is no multiple of 64
        (only(block(48, 16)), {(8, None)}),
        (only("MXFP8"), {(8, None)}),
        (only("MXFP4A16"), {(4, None)}),
        (only("NVFP4"), {(4, None)}),
    ],
)
def test_compressed_tensors(tmp_path, groups, kinds):
    formats = assert_same_values(compress(tmp_path, groups), rtol=3e-7)
    assert {(each.bits, each.offsets) for each in formats} == kinds
    scheme = dict(groups["all"])
    assert all(
        f.has_fp8_inputs == (f.is_fp8 and bool(scheme.get("input_activations"))) for f in formats
    )


def test_several_groups_and_an_ignore_list(tmp_path):
    groups = {
        "mlp": {"targets": ["re:.*mlp.*"], "weights": grouped(4, 16, **ZEROS)},
        "rest": {"targets": ["Linear"], "weights": grouped(8)},
    }
    options = {"ignore": ["re:.*o_proj"], "dtype": torch.bfloat16, "tie_word_embeddings": False}
    pair = compress(tmp_path, groups, **options)
    formats = {Format(4, 16, "bfloat16", "zero_points"), Format(8, 32, "bfloat16")}
    assert assert_same_values(pair) == formats
    names = {weight.module.rpartition(".")[2] for weight in written.load(pair.quantized).quantized}
    assert "lm_head" in names and "o_proj" not in names
    check_model(*pair, save_adapter(pair.dequantized, tmp_path / "adapter"))


def test_activation_order(tmp_path):
    """Today's library has dropped `weight_g_idx`, so its columns are shuffled here."""
    pair = compress(tmp_path, only(grouped(4, **ZEROS)))
    quantized, floats = map(read_tensors, pair)
    order = torch.randperm(96, generator=torch.Generator().manual_seed(0))
    codes = unpack_from_int32(quantized[f"{DOWN}_packed"], 4, floats[DOWN].shape)
    shuffled = {f"{DOWN}_packed": pack_to_int32(codes[:, order], 4)}
    save_tensors(pair.quantized, quantized | shuffled | {f"{DOWN}_g_idx": order.int() // 32})
    save_tensors(pair.dequantized, floats | {DOWN: floats[DOWN][:, order]})
    assert_same_values(pair)


@pytest.mark.parametrize("weights", [grouped(4, **ZEROS), FP8 | {"strategy": "tensor"}, "NVFP4"])
def test_experts_one_by_one_and_stacked(tmp_path, weights):
    pair = compress(tmp_path, only(weights), "qwen3_moe")
    formats, tensors = assert_same_values(pair, rtol=3e-7), read_tensors(pair.quantized)
    packer = MoEExpertPacker.from_pretrained(str(pair.quantized))
    save_tensors(pair.quantized, stacked := packer.process(tensors))
    assert not any(".experts.0." in name for name in stacked)
    assert assert_same_values(pair, rtol=3e-7) == formats
    if weights == "NVFP4":
        check_model(*pair, save_adapter(pair.dequantized, tmp_path / "adapter"))


def fp8(folder, size, family="llama3", is_stacked=False, **options):
    floats = written.save_base(folder / "float", family)
    if is_stacked:
        floats = dict(written.random_module(family, **written.SIZES[family]).state_dict())
    config = FineGrainedFP8Config(weight_block_size=size, **options)
    quantizer, quantized = SimpleNamespace(quantization_config=config), dict(floats)
    for name in [name for name in floats if name.endswith(("proj.weight", "proj"))]:
        codes, scales = Fp8Quantize(quantizer).convert({name: floats[name]}).values()
        if size is None:  # as in Ministral 3
            scales = scales.reshape(()).bfloat16()
            quantized[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
        quantized |= {name: codes, f"{name}_scale_inv": scales}
        floats[name] = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return written.save_pair(folder, quantized, floats, config.to_dict())


@pytest.mark.parametrize(
    ("size", "options", "scales"),
    [
        (None, {"activation_scheme": "static"}, "bfloat16"),
        ((16, 32), {"scale_fmt": "ue8m0"}, "bfloat16"),
        ((32, 32), {"family": "qwen3_moe"}, "float32"),
        ((32, 16), {"family": "qwen3_moe", "is_stacked": True}, "float32"),
    ],
)
def test_fp8_of_transformers(tmp_path, size, options, scales):
    pair = fp8(tmp_path, size, **options)
    found = {(f.is_fp8, f.has_fp8_inputs, f.scale_dtype) for f in assert_same_values(pair)}
    assert found == {(True, True, scales)}
    if size in (None, (32, 32)):
        check_model(*pair, save_adapter(pair.dequantized, tmp_path / "adapter"))


def test_fp8_of_older_files(tmp_path):
    pair = compress(tmp_path, only(FP8 | {"strategy": "tensor"}, **STATIC_FP8))
    cache = {"model.layers.0.self_attn.kv_scale": torch.tensor(0.5)}
    tensors = {n: t.squeeze() for n, t in read_tensors(pair.quantized).items()}
    save_tensors(pair.quantized, tensors | cache)
    options = {"quant_method": "fp8", "activation_scheme": "static"}
    written.edit_config(pair.quantized, quantization_config=options)
    assert_same_values(pair)


def mxfp4(folder):
    """transformers quantizes to MXFP4 only on a GPU, so the codes and scales are random."""
    floats, generator = written.save_base(folder / "float", "gpt_oss"), torch.Generator()
    quantized = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = quantized.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 124, shape, dtype=torch.uint8, generator=generator)
        quantized |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return written.save_pair(folder, quantized, floats, {"quant_method": "mxfp4"})


def test_mxfp4_of_gpt_oss(tmp_path):
    [form] = assert_same_values(pair := mxfp4(tmp_path))
    assert (form.bits, form.group, form.scale_dtype) == (4, 32, "bfloat16")
    check_model(*pair, save_adapter(pair.dequantized, tmp_path / "adapter"))


def test_nvfp4_of_modelopt(tmp_path):
    """Its converter in compressed-tensors shows that the renamed tensors mean the same."""
    pair = compress(tmp_path, only("NVFP4A16"))
    tensors = read_tensors(pair.quantized)
    renamed = {
        name.removesuffix("_packed").replace("_global_scale", "_scale_2"): (
            1 / tensor.reshape(()) if "global" in name else tensor
        )
        for name, tensor in tensors.items()
    }
    options = {"quantization": {"quant_algo": "W4A16_NVFP4", "exclude_modules": ["lm_head"]}}
    save_tensors(pair.quantized, renamed)
    written.edit_config(pair.quantized, quantization_config=None)
    (pair.quantized / "hf_quant_config.json").write_text(json.dumps(options))
    assert_same_values(pair, rtol=4e-7)
    converted = ModelOptConverter.from_pretrained(str(pair.quantized)).process(renamed)
    assert converted[f"{DOWN}_packed"].equal(tensors[f"{DOWN}_packed"])
    name = f"{DOWN}_global_scale"
    assert converted[name].item() == pytest.approx(tensors[name].item())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"_scale": None}, "down_proj.weight is quantized.*lacks.*weight_scale"),
        ({"_scale": torch.ones(3, 3)}, r"3 scales for 96 values.*\[64\]"),
        ({"_scale": torch.ones(96)}, r"shape \(96,\)"),
        ({"_zero_point": torch.ones(1, 2)}, "weight_zero_point is not zero"),
        ({"": torch.ones(64, 96).to(torch.float8_e5m2)}, "weight is F8_E5M2"),
        ({"": torch.ones(64, 96)}, "weight_scale' marks a quantized"),
        ({"_pre_quant_scale": torch.ones(96)}, "pre_quant_scale', which no module"),
    ],
)
def test_parts_that_do_not_fit(tmp_path, changes, cause):
    folder = compress(tmp_path, only(block(64, 64))).quantized
    tensors = read_tensors(folder) | {DOWN + end: tensor for end, tensor in changes.items()}
    save_tensors(folder, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    with pytest.raises(ModelError, match=cause):
        written.load(folder)
