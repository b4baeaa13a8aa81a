"""Check the options of each `quant_method`, and choose its reader.

Options that say which modules are quantized, and how, are left to the tensors to tell.
"""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.extras import is_extra
from multigraft.model.files.stored import StoredTensor
from multigraft.model.quantized import gptq as columns
from multigraft.model.quantized import scaled
from multigraft.model.quantized.tensor import Tensors

Options = Mapping[str, Any]
Stored = Mapping[str, StoredTensor]

_AUTO_ROUND: Mapping[str, columns.Packing | None] = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round:auto_gptq:exllamav2", "auto_round:gptq:exllamav2"), "gptq"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
    **dict.fromkeys(("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static")),
}
_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp8")),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"),
)
_MODELOPT = (
    *("fp8", "fp8_per_channel_per_token", "mxfp8"),
    *("nvfp4", "w4a16_nvfp4", "mixed_precision"),
)
# Each of these changes what the model computes, beyond the values of its weights.
_ADDITIONS = "rotation", "rotation_config", "hadamard_config", "spinquant_config"


def gptq(options: Options, stored: Stored) -> Tensors:
    _refuse_set(options, *_ADDITIONS, "is_marlin_format")
    if isinstance(adapter := options.get("adapter"), dict) and adapter.get("path"):
        raise ModelError(
            "adapter names a LoRA that GPTQModel would apply; remove that key, and pass the LoRA "
            "as an adapter"
        )
    _one_of(options, ("bits",), [*map(str, columns.BITS)])
    version = _one_of(options, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    return columns.decode("gptq_v2" if version == "gptq_v2" else "gptq", options, stored)


def awq(options: Options, stored: Stored) -> Tensors:
    _refuse_set(options, *_ADDITIONS)
    _one_of(options, ("bits", "w_bit"), ["4"])
    _one_of(options, ("version", "checkpoint_format", "format"), ["gemm"])
    if options.get("backend") == "llm-awq":
        raise ModelError("backend is 'llm-awq', whose packing is not supported; gemm is")
    return columns.decode("awq", options, stored)


def auto_round(options: Options, stored: Stored) -> Tensors:
    _refuse_set(options, *_ADDITIONS)
    key = "packing_format" if options.get("packing_format") else "backend"
    if kind := _AUTO_ROUND[_one_of(options, (key,), _AUTO_ROUND) or "auto"]:
        return columns.decode(kind, options, stored)
    return scaled.decode(options, stored)


def compressed_tensors(options: Options, stored: Stored) -> Tensors:
    if isinstance(inner := options.get("quantization_config"), dict):  # as first written
        options = {**options, **inner}
    _refuse_set(options, "moe_sparsity_config")
    if isinstance(sparsity := options.get("sparsity_config"), dict):
        _one_of(sparsity, ("format",), ["dense"])
    for group in (options, *scaled.config_groups(options)):
        _one_of(group, ("format",), _COMPRESSED_FORMATS)
    if isinstance(transforms := options.get("transform_config"), dict):
        for name, group in _table(transforms, "config_groups").items():
            uses = group.get("apply") if isinstance(group, dict) else None
            # A transform of a weight is already in its values.
            for use in uses if isinstance(uses, list) else [None]:
                place = use.get("location") if isinstance(use, dict) else None
                if place not in ("weight_input", "weight_output"):
                    raise ModelError(
                        f"transform_config has {reprlib.repr(name)} transform activations as the "
                        "model runs, which is not supported"
                    )
    return scaled.decode(options, stored)


def fp8(options: Options, stored: Stored) -> Tensors:
    # GPTQModel divides by a weight_scale_inv, by which everyone else multiplies.
    _refuse_set(options, *_ADDITIONS, "weight_scale_semantics")
    _one_of(options, ("fmt",), ["e4m3"])
    _one_of(options, ("expert_dtype",), ["fp8"])
    return scaled.decode(options, stored)


def modelopt(options: Options, stored: Stored) -> Tensors:
    options = {**options, **_table(options, "quantization")}  # as in hf_quant_config.json
    layers = _table(options, "quantized_layers")
    for layer in (options, *(layers[name] for name in layers if not is_extra(name))):
        if isinstance(layer, dict):
            _one_of(layer, ("quant_algo",), _MODELOPT)
            _refuse_set(layer, "pre_quant_scale")
    return scaled.decode(options, stored)


def _table(options: Options, key: str) -> Options:
    if not isinstance(table := options.get(key) or {}, dict):
        raise ModelError(f"{key} is {reprlib.repr(table)}; expected an object")
    return table


def _one_of(options: Options, keys: tuple[str, ...], allowed: Collection[str]) -> str | None:
    """The value of the first of `keys` that has one, in lower case."""
    for key in keys:
        if (value := options.get(key)) is not None:
            if (text := str(value).lower()) not in allowed:
                raise ModelError(
                    f"{key} is {str(value)[:80]!r}, which is not supported; "
                    f"these are: {', '.join(allowed)}"
                )
            return text
    return None


def _refuse_set(options: Options, *keys: str) -> None:
    for key in keys:
        if value := options.get(key):
            raise ModelError(f"{key} is {reprlib.repr(value)}, which is not supported")
