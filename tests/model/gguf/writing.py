"""GGUF files from the gguf package's writer, and blocks of random bytes."""

from functools import cache

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

KEPT = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4".split()  # noqa: SIM905
RARE = "Q2_K Q3_K TQ1_0 TQ2_0 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S".split()  # noqa: SIM905


def random_blocks(name, shape, seed=0):
    size = gguf.quant_shape_to_byte_shape(shape, Type[name])
    data = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
    if name == "NVFP4":  # Its scales have no sign.
        data.reshape(-1, 36)[:, :4] &= 127
    return data


def dequantize(data, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, Type[name])


def usual_blocks(name, shape, seed=0):
    """A matrix of random blocks whose values are about as large as a trained weight's."""
    pool = _usual_pool(name)
    count = np.prod(gguf.quant_shape_to_byte_shape(shape, Type[name])) // pool.shape[1]
    return np.random.default_rng(seed).choice(pool, count).reshape(shape[0], -1)


@cache
def _usual_pool(name):
    pool = random_blocks(name, (20_000, gguf.GGML_QUANT_SIZES[Type[name]][0]))
    if name == "NVFP4":
        pool[:, :4] &= 15
    values = dequantize(pool, name)
    with np.errstate(all="ignore"):
        spread, mean = values.std(axis=1), np.abs(values.mean(axis=1))
    return pool[(spread > 0.02) & (spread < 0.08) & (mean < spread)]


def write(path, tensors=None, metadata=None, architecture="llama", alignment=None, **options):
    """A tensor is an array, or a pair of bytes and a type's name. Returns the first shard."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in (metadata or {}).items():
        value = value if isinstance(value, tuple) else (value, gguf.GGUFValueType.get_type(value))
        writer.add_key_value(key, *value)
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def split(source, path, **options):
    """A copy in shards, as llama-gguf-split makes. Returns the first."""
    reader = gguf.GGUFReader(source)
    metadata = {
        key: (field.contents(), *field.types)
        for key, field in reader.fields.items()
        if not key.startswith(("GGUF.", "general.architecture"))
    }
    tensors = {each.name: (each.data, each.tensor_type.name) for each in reader.tensors}
    return write(path, tensors, metadata, **options)


def save_dequantized(llama, source, folder):
    """A copy of the Llama in the folder `llama`, with the gguf package's values for `source`."""
    module = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    stored = {each.name: each for each in gguf.GGUFReader(source).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, module.config.num_hidden_layers)
    for name, parameter in module.named_parameters():
        tensor = stored.pop(names.get_name(name, (".weight", ".bias")))
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if ".q_proj." in name or ".k_proj." in name:  # The converter interleaves a head's halves.
            pairs = values.reshape(-1, module.config.head_dim // 2, 2, values.shape[-1])
            values = pairs.swapaxes(1, 2).reshape(values.shape)
        parameter.data = torch.tensor(values)
    assert not stored
    module.save_pretrained(folder)
    return folder
