"""Quantize a model with each format's own library. All round to the nearest level, with no data.

quantizers.py MODEL_FOLDER TARGET_FOLDER FORMAT
"""

import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

PRESETS = {"FP8": "FP8_DYNAMIC", "NVFP4": "NVFP4A16", "MXFP4": "MXFP4A16", "W4A16": "W4A16"}


def with_bitsandbytes(source: str, target: str, name: str) -> None:
    recipe = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=name.lower(),
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=recipe)
    model.save_pretrained(target)


def with_auto_round(source: str, target: str, name: str) -> None:
    """This gives AWQ's or GPTQ's layout, without the calibration that makes them accurate."""
    from auto_round import AutoRound

    model = AutoModelForCausalLM.from_pretrained(source)
    widths = model.config.hidden_size, model.config.intermediate_size
    group = next(size for size in (128, 64, 32) if not any(width % size for width in widths))
    options = {"group_size": group, "sym": name == "GPTQ", "iters": 0, "disable_opt_rtn": True}
    quantizer = AutoRound(model, AutoTokenizer.from_pretrained(source), "W4A16", **options)
    quantizer.quantize_and_save(target, format=f"auto_{name.lower()}")
    [inner] = Path(target).iterdir()  # It names a folder of its own inside the target.
    for path in [*inner.iterdir()]:
        shutil.move(path, target)
    inner.rmdir()


def with_compressed_tensors(source: str, target: str, name: str) -> None:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    groups = {PRESETS[name]: ["Linear"]}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, inputs = module.weight.shape
            values = module.weight.view(rows, -1, scheme.weights.group_size or inputs)
            if (overall := getattr(module, "weight_global_scale", None)) is not None:
                overall.data.copy_(generate_gparam(values.min(), values.max()))
            scales, _ = calculate_qparams(values.amin(-1), values.amax(-1), scheme.weights, overall)
            module.weight_scale.data.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(target)


WRITERS = {
    **dict.fromkeys(("NF4", "FP4"), with_bitsandbytes),
    **dict.fromkeys(("AWQ", "GPTQ"), with_auto_round),
    **dict.fromkeys(PRESETS, with_compressed_tensors),
}

if __name__ == "__main__":
    source, target, name = sys.argv[1:]
    WRITERS[name](source, target, name)
    AutoTokenizer.from_pretrained(source).save_pretrained(target)
