"""What a config alone is refused for."""

import json

import pytest

from multigraft.errors import ModelError
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model, outline_model
from tests.model.small import SETTINGS

CT = {"quant_method": "compressed-tensors"}
ROTATION = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
OTHERS = "hqq exl2 exl3 aqlm torchao quanto bitnet quark eetq higgs vptq"


def save_config(folder, family="llama3", **changes):
    settings = {"model_type": family} | SETTINGS[family] | changes
    (folder / "config.json").write_text(json.dumps(settings))
    return str(folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"quant_method": name}, rf"\({name}\).*these are: .*gptq") for name in OTHERS.split()),
        ({"bits": 4}, "unnamed"),
        ("awq", r"\(awq\)"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "format": "gptq_p"}, "'gptq_p'"),
        ({"quant_method": "GPTQ", "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "bits": 5}, "bits is '5'"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation is 'hadamard'"),
        ({"quant_method": "gptq", "adapter": {"path": "eora"}}, "adapter"),
        ({"quant_method": "awq", "version": "GEMV"}, "'GEMV'.*these are: gemm"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "bits": 8}, "bits is '8'"),
        ({"quant_method": "auto-round", "packing_format": "mlx"}, "'mlx'"),
        ({"quant_method": "auto-round", "rotation_config": {"size": 32}}, "rotation_config"),
        (CT | {"format": "marlin-24"}, "'marlin-24'"),
        (CT | {"config_groups": {"a": {"format": "lut-b"}}}, "'lut-b'"),
        (CT | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (CT | {"transform_config": ROTATION}, "transform_config has 'R4'"),
        (CT | {"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_algo": "W4A16_AWQ"}, r"\(modelopt\).*'W4A16_AWQ'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("load", [open_model, outline_model])
def test_refused_by_name_without_weights(tmp_path, load, options, cause):
    with pytest.raises(ModelError, match=f"config.json: quantization_config.*{cause}"):
        load(save_config(tmp_path, quantization_config=options), Hub(), None, None)


def test_mlx_is_named_though_it_keeps_the_config_of_its_source(tmp_path):
    keys = {"quantization": {"bits": 4}, "quantization_config": {"quant_method": "mxfp4"}}
    with pytest.raises(ModelError, match=r"\(MLX\)"):
        outline_model(save_config(tmp_path, "gpt_oss", **keys), Hub(), None, None)


def test_scheme_inside_a_text_config(tmp_path):
    text = SETTINGS["mistral3"]["text_config"] | {"quantization_config": {"quant_method": "hqq"}}
    with pytest.raises(ModelError, match="hqq"):
        outline_model(save_config(tmp_path, "mistral3", text_config=text), Hub(), None, None)


def test_modelopt_is_refused_only_for_a_layer_that_runs(tmp_path):
    def outline(module):
        layers = {module: {"quant_algo": "FP8_PB_WO"}}
        options = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        return outline_model(save_config(tmp_path, quantization_config=options), Hub(), None, None)

    assert outline("mtp.layers.0.mlp.experts").program
    with pytest.raises(ModelError, match="FP8_PB_WO"):
        outline("model.layers.0.mlp.experts")


def test_transforms_that_are_already_in_the_weights(tmp_path):
    fused = {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}}
    options = CT | {"transform_config": fused, "sparsity_config": {"format": "dense"}}
    model = outline_model(save_config(tmp_path, quantization_config=options), Hub(), None, None)
    assert model.program == outline_model(save_config(tmp_path), Hub(), None, None).program
