"""Small quantized checkpoints, each with a folder of the same model in float32."""

import json
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.program import weights
from tests.model.small import random_module, save_tokenizer

WEIGHTS = "model.safetensors"
_WIDE = {"hidden_size": 64, "intermediate_size": 96}
# Mixtures choose every expert, since rounding flips near ties.
SIZES = {
    "gpt2": {"n_embd": 64, "n_head": 4, "n_inner": 96},
    "gpt_oss": _WIDE | {"intermediate_size": 64, "num_experts_per_tok": 4},
    "qwen3_moe": _WIDE
    | {
        "moe_intermediate_size": 32,
        "num_experts": 3,
        "num_hidden_layers": 2,
        "mlp_only_layers": [],
    },
}


class Pair(NamedTuple):
    quantized: Path
    dequantized: Path


def save_base(folder, family="llama3", **changes):
    """A model whose sizes are multiples of 32. Returns its tensors."""
    _module(family, **changes).save_pretrained(folder)
    save_tokenizer(folder)
    return read_tensors(folder)


@cache
def _module(family, **changes):
    return random_module(family, **SIZES.get(family, _WIDE) | changes)


def read_tensors(folder):
    files = folder.glob("*.safetensors")
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def save_tensors(folder, tensors):
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / WEIGHTS)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_pair(folder, quantized, dequantized, options):
    """From the base in `folder / "float"`."""
    pair = Pair(shutil.copytree(folder / "float", folder / "quantized"), folder / "float")
    save_tensors(pair.quantized, quantized)
    save_tensors(pair.dequantized, dequantized)
    edit_config(pair.quantized, quantization_config=options)
    return pair


def projections(tensors):
    """The modules that quantizers take."""
    ends = "proj.weight", "c_attn.weight", "c_fc.weight"
    return [name.removesuffix(".weight") for name in tensors if name.endswith(ends)]


def load(folder):
    return open_model(str(folder), Hub(), None, None)


def assert_same_values(pair, rtol=0):
    """Returns the formats of the quantized matrices."""
    model, wanted = map(load, pair)
    assert model.program == wanted.program
    for weight in weights(model.program):
        found = model.read(weight).astype(np.float32)
        np.testing.assert_allclose(found, wanted.read(weight), rtol, err_msg=weight.name)
    return {tensor.format for tensor in model.quantized.values()}


def compress(folder, groups, family="llama3", ignore=("lm_head",), dtype=torch.float32, **changes):
    """Written, and read back, by compressed-tensors. `groups` are its config's."""
    tensors = save_base(folder / "float", family, **changes)
    # Each expert is a linear module, as llm-compressor makes it.
    root = torch.nn.Module()
    for name in [*projections(tensors), *["lm_head"] * ("lm_head.weight" in tensors)]:
        *path, last = name.split(".")
        parent, linear = root, torch.nn.Linear(1, 1, bias=False)
        for step in path:
            parent.add_module(step, child := getattr(parent, step, torch.nn.Module()))
            parent = child
        linear.weight.data = tensors.pop(f"{name}.weight").to(dtype)
        linear.out_features, linear.in_features = linear.weight.shape
        parent.add_module(last, linear)
    apply_quantization_config(root, QuantizationConfig(config_groups=groups, ignore=[*ignore]))
    schemed = {n: m for n, m in root.named_modules() if hasattr(m, "quantization_scheme")}
    for name, module in schemed.items():
        _calibrate(module, root.get_submodule(name.rpartition(".")[0]))
    (compressor := ModelCompressor.from_pretrained_model(root)).compress_model(root)
    quantized = tensors | {name: t.clone() for name, t in root.state_dict().items()}
    compressor.decompress_model(root.float() if _is_integer(schemed) else root)
    floats = {n: t.float() for n, t in root.state_dict().items() if n.endswith(".weight")}
    for name, module in schemed.items():
        if f"{name}.weight_global_scale" in quantized:  # The library would round to bfloat16.
            packed, args = quantized[f"{name}.weight_packed"], module.quantization_scheme.weights
            levels = unpack_fp4_from_uint8(packed, *module.weight.shape).float()
            scale, factor = module.weight_scale.float(), module.weight_global_scale
            floats[f"{name}.weight"] = dequantize(levels, scale, None, args, global_scale=factor)
    pair = save_pair(folder, quantized, tensors | floats, None)
    compressor.update_config(pair.quantized)
    return pair


def _is_integer(modules):
    return all(module.quantization_scheme.weights.type == "int" for module in modules.values())


def _calibrate(module, parent):
    """Round to nearest, by the range of each scale's weights."""
    args, weight = module.quantization_scheme.weights, module.weight.data
    block = args.block_structure or (len(weight) if args.strategy == "tensor" else 1, 0)
    block = block[0], block[1] or args.group_size or weight.shape[1]
    high, low = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
        for sign in (1, -1)
    )
    factor = None
    if hasattr(module, "weight_global_scale"):
        # llm-compressor shares one among modules that are fused.
        peak = max(each.weight.data.abs().max() for each in parent.children())
        module.weight_global_scale.data = factor = generate_gparam(-peak, peak)
    scale, zero = calculate_qparams(low, high, args, factor)
    module.weight_scale.data = scale.reshape(module.weight_scale.shape).to(weight.dtype)
    module.weight_zero_point.data = zero.reshape(module.weight_zero_point.shape)


def gptq(folder, family="llama3", layouts=None, head=False, changes=None, **options):
    """GPTQ's tensors, for the tests that run without its libraries.

    `layouts` gives other bits and another group size to modules with some endings.
    """
    options = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False} | options
    floats = save_base(folder / "float", family, **changes or {})
    quantized, generator = dict(floats), torch.Generator().manual_seed(0)
    for module in projections(floats) + ["lm_head"] * head:
        weight = quantized.pop(f"{module}.weight", floats.get("model.embed_tokens.weight"))
        weight = weight if family == "gpt2" else weight.T  # (inputs, outputs)
        usual = options["bits"], options["group_size"]
        bits, group = (layouts or {}).get(module.rpartition(".")[2], usual)
        g_idx = torch.arange(len(weight)) // (group if group > 0 else len(weight))
        if options.get("desc_act"):
            g_idx = g_idx[torch.randperm(len(g_idx), generator=generator)]
        groups = [weight[g_idx == index] for index in range(g_idx.max() + 1)]
        scales = torch.stack([each.abs().amax(0) for each in groups]).half() / (
            middle := 2**bits // 2
        )
        zeros = torch.full(scales.shape, middle)
        if not options["sym"]:
            zeros += torch.randint(-1, 2, scales.shape, generator=generator)
        codes = (weight / scales[g_idx] + zeros[g_idx]).round().clamp(0, 2**bits - 1)
        values = (codes - zeros[g_idx]) * scales[g_idx].float()
        floats[f"{module}.weight"] = values if family == "gpt2" else values.T
        zeros -= int(options.get("checkpoint_format") != "gptq_v2")
        parts = {"qweight": pack(codes, bits, 0), "qzeros": pack(zeros, bits, 1), "scales": scales}
        parts["g_idx"] = g_idx.int()
        quantized |= {f"{module}.{name}": part for name, part in parts.items()}
    return save_pair(folder, quantized, floats, options)


def pack(codes, bits, axis):
    return pack_to_int32((codes - 2**bits // 2).to(torch.int8), bits, axis)
