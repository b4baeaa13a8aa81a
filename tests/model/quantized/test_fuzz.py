"""A quantized module that is nearly right is read whole, or refused with a `ModelError`."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from multigraft.errors import ModelError
from multigraft.model.files.stored import StoredTensor
from multigraft.model.files.weight_file import WeightFile
from multigraft.model.quantized.schemes import decode, find_scheme
from multigraft.model.quantized.tensor import EncodedTensor
from tests.fuzzing import INTEGERS, edited, fuzz, json_values

FILE = WeightFile(Path(__file__))  # It only gives errors a name.
DTYPES = "F32 F16 BF16 I64 I32 I16 I8 U8 F8_E4M3 F8_E5M2 F8_E8M0 BOOL F64"
_GPTQ = {"qweight": ("I32", 8, 32), "qzeros": ("I32", 2, 4), "scales": ("F16", 2, 32)}
_WEIGHTS = {"num_bits": 4, "type": "int", "group_size": 32, "block_structure": [16, 32]}
_COMPRESSED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"a": {"weights": _WEIGHTS, "format": "pack-quantized"}},
    "sparsity_config": {"format": "dense"},
    "transform_config": {"config_groups": {"a": {"apply": [{"location": "weight_input"}]}}},
}
_PACKED = {
    "weight_packed": ("I32", 32, 8),
    "weight_scale": ("BF16", 32, 2),
    "weight_zero_point": ("I32", 4, 2),
    "weight_shape": ("I64", 2),
}
_NVFP4 = {"weight_scale": ("F8_E4M3", 32, 4), "weight_global_scale": ("F32", 1)}


def stacked(parts):
    return {name: (dtype, 2, *shape) for name, (dtype, *shape) in parts.items()}


MODULES = [
    (
        {"quant_method": "gptq", "bits": 4, "sym": True, "dynamic": {"a": {"group_size": 32}}},
        _GPTQ | {"g_idx": ("I32", 64)},
    ),
    ({"quant_method": "auto-round", "packing_format": "auto_round", "group_size": 32}, _GPTQ),
    ({"quant_method": "awq", "version": "gemm"}, _GPTQ | {"qweight": ("I32", 64, 4)}),
    (_COMPRESSED, _PACKED | {"weight_g_idx": ("I32", 64)}),
    (_COMPRESSED, stacked(_PACKED)),
    (_COMPRESSED, stacked(_NVFP4 | {"weight_packed": ("U8", 32, 32)})),
    (
        _COMPRESSED,
        {"weight": ("I8", 32, 64), "weight_scale": ("F32", 1), "weight_zero_point": ("I8", 1)},
    ),
    (
        {"quant_method": "fp8", "weight_block_size": [16, 32]},
        {"weight": ("F8_E4M3", 32, 64), "weight_scale_inv": ("F32", 2, 2)},
    ),
    (
        {"quant_method": "mxfp4"},
        {"up_proj_blocks": ("U8", 2, 32, 2, 16), "up_proj_scales": ("U8", 2, 32, 2)},
    ),
    (
        {"quant_method": "modelopt", "quantized_layers": {"a": {"quant_algo": "NVFP4"}}},
        _NVFP4 | {"weight": ("U8", 32, 32)},
    ),
]
NAMES = sorted({name for _, parts in MODULES for name in parts} | {"weight_scale_2"})
KEYS = "quantization quantization_config format backend adapter extra_config desc_act weights apply"


def part(name, layout, number=None):
    """Its values are sound, or are all `number`."""
    (dtype, *shape), values = layout, np.full(8 * math.prod(layout[1:]), 60, np.uint8)
    if dtype in ("I16", "I32", "I64"):
        integers = values.view(f"i{int(dtype[1:]) // 8}")
        integers[:] = np.arange(len(integers)) % 2 if "g_idx" in name else 64
        if number is not None:
            integers[:] = np.uint64(number % 2**64).astype(integers.dtype)
    elif number is not None:
        values[:] = number % 256
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return StoredTensor(FILE, f"a.{name}", dtype, tuple(shape), strides, 0, values)


def read_all(options, parts):
    scheme = find_scheme({"quantization_config": options}, FILE.path)
    tensors = decode({each.name: each for each in parts}, scheme, FILE.path)
    encoded = [each for each in tensors.values() if isinstance(each, EncodedTensor)]
    for tensor in encoded:
        assert tensor.read().shape == tensor.shape
        matrix = tensor.rows(0, 0, tensor.shape[1]) if tensor.shape[2:] else tensor
        values, (rows, inputs) = matrix.read_quantized(range(matrix.shape[0])), matrix.shape
        assert values.codes.shape == matrix.shape and values.codes.max() < 2**values.format.bits
        assert values.scales.shape == (rows, -(-inputs // values.format.group))
        assert values.scales.dtype.name == values.format.scale_dtype
        assert values.offsets is None or values.offsets.shape == values.scales.shape
    return encoded


def test_the_modules_are_right_as_they_are():
    for options, layouts in MODULES:
        assert len(read_all(options, [part(*each) for each in layouts.items()])) == 1


@fuzz(250)
@given(st.sampled_from(MODULES), st.data())
def test_options(module, data):
    methods = [options["quant_method"] for options, _ in MODULES]
    options = edited(data.draw, module[0], KEYS.split(), json_values([*KEYS.split(), *methods]))
    with suppress(ModelError):
        read_all(options, [part(*each) for each in module[1].items()])


@fuzz(600)
@given(st.sampled_from(MODULES), st.data())
def test_parts(module, data):
    layouts, numbers, draw = dict(module[1]), {}, data.draw
    sizes = st.sampled_from([0, 1, 2, 3, 4, 5, 8, 16, 32, 64])
    for name in draw(st.lists(st.sampled_from([*layouts]), min_size=1, max_size=3, unique=True)):
        dtype, *shape = layouts[name]
        match draw(st.sampled_from(["drop", "name", "dtype", "size", "shape", "all", "value"])):
            case "drop":
                del layouts[name]
            case "name":
                layouts[draw(st.sampled_from(NAMES))] = dtype, *shape
            case "dtype":
                layouts[name] = draw(st.sampled_from(DTYPES.split())), *shape
            case "size" if shape:
                shape[draw(st.integers(0, len(shape) - 1))] = draw(sizes)
                layouts[name] = dtype, *shape
            case "shape":
                layouts[name] = dtype, *draw(st.lists(sizes, max_size=3))
            case "all" if shape:
                old, new = draw(st.sampled_from(shape)), draw(sizes)
                layouts = {n: tuple(new if x == old else x for x in t) for n, t in layouts.items()}
            case "value":
                numbers[name] = draw(INTEGERS)
    with suppress(ModelError):
        read_all(module[0], [part(n, layout, numbers.get(n)) for n, layout in layouts.items()])
