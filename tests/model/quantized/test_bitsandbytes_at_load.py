"""`quantization="bitsandbytes"` makes that library's values from a model's floats."""

import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from multigraft.api.engine_config import EngineConfig
from multigraft.model import operands
from multigraft.model.configured import open_configured
from multigraft.model.files.hub import Hub
from multigraft.model.quantized import bitsandbytes_values as values
from tests.model.quantized import bitsandbytes_files as files
from tests.model.quantized.bitsandbytes_files import QLORA, bnb
from tests.model.quantized.checks import check_model, save_adapter


def at_load(folder, **options):
    return open_configured(EngineConfig(folder, quantization="bitsandbytes", **options), Hub())


def paired_rows(model, module, folder):
    saved = open_configured(EngineConfig(files.save(module, folder)), Hub())
    assert model.quantized.keys() == saved.quantized.keys()
    assert model.quantized
    for weight, tensor in model.quantized.items():
        everything = range(weight.shape[0])
        assert tensor.format == saved.quantized[weight].format
        for rows in everything, everything[1:-1] or everything:
            found, wanted = (m.quantized[weight].read_quantized(rows) for m in (model, saved))
            yield found, wanted


def test_the_levels_of_double_quantization_are_the_librarys():
    assert np.array_equal(values.dynamic_levels(), bnb.functional.create_dynamic_map())


@pytest.mark.parametrize(
    ("stored", "dtype", "recipe"),
    [
        (torch.bfloat16, "auto", None),
        (torch.float16, "auto", None),
        (torch.float32, "auto", None),
        (torch.float16, "bfloat16", None),
        (torch.bfloat16, "float32", QLORA | {"bnb_4bit_use_double_quant": False}),
        (torch.float32, "auto", {"load_in_4bit": True}),
        (torch.bfloat16, "auto", {"load_in_8bit": True}),
        (torch.bfloat16, "auto", QLORA | {"llm_int8_skip_modules": [r"model.layers.\d.self_attn"]}),
        (torch.bfloat16, "auto", QLORA | {"llm_int8_skip_modules": ["model.layers.1", "v_proj"]}),
    ],
)
def test_codes_and_scales_are_the_librarys(tmp_path, monkeypatch, stored, dtype, recipe):
    monkeypatch.setattr(operands, "_PART_VALUES", 1)
    base = files.save_base(tmp_path / "base", dtype=stored, hidden_size=200, intermediate_size=333)
    with files.rounding_as_on_cuda():
        module = files.quantize(base, dtype, **recipe or {})
    model = at_load(base, dtype=dtype, quantization_config=recipe)
    for found, wanted in paired_rows(model, module, tmp_path / "saved"):
        levels = found.format.table or range(256)  # FP4 has two codes for zero.
        assert np.array_equal(np.take(levels, found.codes), np.take(levels, wanted.codes))
        # The last bit of the mean depends on the order of its sum.
        np.testing.assert_allclose(found.scales, wanted.scales, rtol=5e-7)


@pytest.mark.parametrize("family", ["gpt2", "gemma4", "gpt_oss", "qwen3_5_moe", "nemotron_h"])
def test_the_modules_are_those_that_transformers_quantizes(tmp_path, family):
    base = files.save_gpt2(tmp_path) if family == "gpt2" else files.save_base(tmp_path, family)
    recipe = QLORA | {"bnb_4bit_use_double_quant": False}
    wanted = files.dequantized_weights(files.quantize(base, **recipe))
    model = at_load(base, quantization_config=recipe)
    read = pickle.loads(pickle.dumps(model.read))
    np.testing.assert_equal(
        {weight.module: read(weight) for weight in model.quantized},
        {name: weight.numpy() for name, weight in wanted.items()},
    )
    weight = min(model.quantized, key=lambda each: each.name)
    assert np.array_equal(read(replace(weight, rows=range(1, 3))), read(weight)[1:3])


def test_fp4_rounds_at_the_bounds_of_the_cuda_kernel():
    block = np.array([12, 7, -7, 10, 5, 3.5, 0], ml_dtypes.bfloat16)
    codes = values.four_bit_codes(block, values.absmax(block, 64), 64, "fp4")
    assert (values.TABLES["fp4"][codes] * 12).tolist() == [12, 8, -8, 12, 4, 4, 0]


def test_a_scale_between_two_levels_takes_the_even_code_as_on_cuda():
    levels = values.dynamic_levels()
    found = values.double_quantized((levels[1:] + levels[:-1]) / 2, np.float32(0), np.ones(1, "f4"))
    assert np.array_equal(found, levels[::2].repeat(2)[1:])


def test_dora_sees_the_quantized_base(tmp_path):
    base = files.save_base(tmp_path / "base", hidden_size=64, intermediate_size=96)
    with files.rounding_as_on_cuda():
        plain = files.save_dequantized(files.quantize(base), base, tmp_path / "plain")
    adapter = save_adapter(base, tmp_path / "adapter", use_dora=True)
    check_model(base, plain, adapter, quantization="bitsandbytes")
