"""Write a live PEFT adapter as llama.cpp's convert_lora_to_gguf.py does."""

import gguf
import numpy as np
from peft.tuners import lora
from peft.utils import ModulesToSaveWrapper
from transformers.pytorch_utils import Conv1D

from tests.model.gguf.convert import convert_tensors, read_config
from tests.model.gguf.writing import write


def save_gguf(live, base, path, kind="F32", edit=None):
    """`base` is the model's folder. `edit(metadata, tensors)` may change the two dicts."""
    config = read_config(base)
    metadata = {
        "general.architecture": config.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(live.active_peft_config.lora_alpha),
    }
    tensors = dict(_tensors(live, config))
    if edit:
        edit(metadata, tensors)
    stored = {name: _stored(values, kind) for name, values in tensors.items()}
    return write(path, stored, metadata, metadata.pop("general.architecture"))


def _stored(values, kind):
    values = np.ascontiguousarray(values, np.float32)
    if values.ndim == 1:
        return values
    kind = "F16" if kind == "Q8_0" and values.shape[-1] % 32 else kind
    return gguf.quantize(values, gguf.GGMLQuantizationType[kind]), kind


def _tensors(live, config):
    for name, layer in live.base_model.model.named_modules():
        name = name.replace(".base_layer", "")
        if isinstance(layer, ModulesToSaveWrapper):
            weight = layer.modules_to_save["default"].weight
            yield from convert_tensors(config, {f"{name}.weight": weight.detach().numpy()}).items()
        elif isinstance(layer, lora.Embedding):
            [new] = convert_tensors(config, {f"{name}.weight": np.zeros((1, 1))})
            yield f"{new}.lora_a", layer.lora_embedding_A["default"].detach().numpy().T
            yield f"{new}.lora_b", layer.lora_embedding_B["default"].detach().numpy()
        elif isinstance(layer, lora.LoraLayer):
            yield from _pairs(name, layer, config)


def _pairs(name, layer, config):
    """The model's converter moves the numbers of rows and of columns, and A and B follow them."""
    a, b = (each["default"].weight.detach().numpy() for each in (layer.lora_A, layer.lora_B))
    name = f"{name}.{getattr(layer, 'parameter_name', 'weight')}"
    is_transposed = isinstance(layer.get_base_layer(), Conv1D)
    if (count := getattr(layer, "num_experts", 1)) > 1:
        a, b = a.reshape(count, -1, a.shape[1]), b.reshape(len(b), -1, count).transpose(2, 0, 1)
        is_transposed = config.architecture == "gpt-oss"
    numbers = np.indices((*b.shape[:-1], a.shape[-1]))[-2:]
    numbers = numbers.swapaxes(-1, -2) if is_transposed else numbers
    rows, columns = (convert_tensors(config, {name: each}) for each in numbers)
    for new in rows:
        first = (0,) * (b.ndim - 2)
        yield f"{new}.lora_a", a[..., columns[new][first][0]]
        yield f"{new}.lora_b", b[..., rows[new][first][:, 0], :]
