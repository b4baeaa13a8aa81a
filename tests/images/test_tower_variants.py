"""More towers against transformers: other sizes and options, and quantized checkpoints."""

import re
import shutil

import numpy as np
import pytest
import torch

from multigraft.model.program import projections
from tests.images import interpreting
from tests.images.making import FAMILIES, VARIANTS, ImageOracle, picture, prompt
from tests.model.quantized import bitsandbytes_files
from tests.model.quantized.written import edit_config, load, pack, read_tensors, save_tensors


@pytest.mark.parametrize("family", VARIANTS)
def test_logits_with_two_images_equal_transformers(family, image_model, image_oracle):
    model, images = load(image_model(family)), [picture(0), picture(1, (30, 70))]
    assert interpreting.largest_error(model, image_oracle(family), prompt(family, 2), images) < 1e-4


@pytest.mark.parametrize(
    ("family", "size", "options"),
    [
        ("gemma3", (90, 30), {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
        ("gemma4", (400, 3), {}),
        ("gemma4", (40, 56), {"max_soft_tokens": 140}),
        ("qwen3_5", (200, 8), {}),
        ("qwen3_5", (16, 16), {}),
        ("smolvlm", (56, 40), {"max_image_size": {"longest_edge": 16}, "image_seq_len": 4}),
        ("smolvlm", (56, 40), {"max_image_size": {"longest_edge": 40}, "image_seq_len": 25}),
    ],
)
def test_other_grids_equal_transformers(family, size, options, image_model):
    oracle = ImageOracle(image_model(family))
    if length := options.get("image_seq_len"):
        oracle.processor.image_seq_len = length
    model, request = load(image_model(family)), (prompt(family), [picture(2, size)])
    assert interpreting.largest_error(model, oracle, *request, **options) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_in_bfloat16_and_pytorchs_format(family, image_model, tmp_path):
    folder = shutil.copytree(image_model(family), tmp_path / "model")
    tensors = {name: tensor.bfloat16() for name, tensor in read_tensors(folder).items()}
    kernels = {
        n: t.to(memory_format=torch.channels_last) for n, t in tensors.items() if t.ndim == 4
    }
    torch.save(tensors | kernels, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    request = prompt(family), [picture()]
    assert interpreting.largest_error(load(folder), ImageOracle(folder), *request) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("recipe", [bitsandbytes_files.QLORA, {"load_in_8bit": True}])
def test_a_tower_that_bitsandbytes_quantized(family, recipe, image_model, tmp_path):
    module = bitsandbytes_files.quantize(image_model(family), **recipe)
    module.save_pretrained(tmp_path)
    model, plain = load(tmp_path), load(image_model(family))
    wanted, parts = (
        bitsandbytes_files.dequantized_weights(module),
        projections(model.vision.tower.ops),
    )
    assert len(parts.keys() & wanted) > 8
    for name, part in parts.items():
        values = wanted[name] if name in wanted else plain.read(part.weight)
        np.testing.assert_allclose(model.read(part.weight), values, rtol=1e-6, err_msg=name)
        assert part.weight not in model.quantized


def fp8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    parts = {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(1)}
    return parts, codes.float() * scale


def gptq(weight):
    scales = (weight.abs().amax(1)[None] / 7).half()
    codes = (weight.T / scales).round()
    zeros = pack(torch.full(scales.shape, 7), 4, 1)
    parts = {"qweight": pack(codes + 8, 4, 0), "qzeros": zeros, "scales": scales}
    return parts, (codes * scales.float()).T


@pytest.mark.parametrize("quantized", ["text_model", "text_model|vision_model|connector"])
@pytest.mark.parametrize(
    ("encode", "options"),
    [(fp8, {"quant_method": "fp8"}), (gptq, {"quant_method": "gptq", "bits": 4, "group_size": -1})],
)
def test_a_quantized_checkpoint(quantized, encode, options, image_model, tmp_path):
    folder, floats = (shutil.copytree(image_model("smolvlm"), tmp_path / name) for name in "ab")
    stored, values = read_tensors(folder), read_tensors(folder)
    for name in [n for n in stored if re.search(rf"({quantized}).*(proj|fc\d)\.weight", n)]:
        parts, values[name] = encode(stored.pop(name))
        stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    save_tensors(folder, stored)
    save_tensors(floats, values)
    edit_config(folder, quantization_config=options)
    model, request = load(folder), (prompt("smolvlm"), [picture()])
    assert model.quantized
    assert interpreting.largest_error(model, ImageOracle(floats), *request) < 1e-4
