"""Checkpoints that bitsandbytes writes through transformers, and the weights that it reads back."""

import json
import shutil
from contextlib import contextmanager
from unittest import mock

import bitsandbytes as bnb
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, BitsAndBytesConfig, GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from tests.model.small import PIECES, SPECIAL, auto_class, random_module, save_tokenizer

QLORA = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def _uncompiled(function):
    """bitsandbytes compiles its kernels for odd shapes, which takes seconds for each shape."""

    def run(*arguments, **options):
        with torch.compiler.set_stance("force_eager"):
            return function(*arguments, **options)

    return run


def save_base(folder, family="llama3", dtype=torch.float32, **changes):
    random_module(family, **changes).to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_gpt2(folder):
    config = GPT2Config(
        vocab_size=len(PIECES) + len(SPECIAL),
        n_positions=128,
        n_embd=64,
        n_layer=2,
        n_head=4,
        initializer_range=0.1,
    )
    config.bos_token_id = config.eos_token_id = len(PIECES)
    torch.manual_seed(0)
    return save(GPT2LMHeadModel(config), folder)


def quantize(base, dtype="auto", **recipe):
    config = BitsAndBytesConfig(**recipe or QLORA)
    kind = auto_class(AutoConfig.from_pretrained(base))
    return kind.from_pretrained(base, dtype=dtype, quantization_config=config)


def save(module, folder):
    module.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@_uncompiled
def dequantized_weights(module):
    """Each quantized layer's matrix, by the layer's name."""
    found = {}
    for name, layer in module.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            found[name] = bnb.functional.dequantize_4bit(
                layer.weight.data, layer.weight.quant_state
            )
        elif isinstance(layer, bnb.nn.Linear8bitLt):
            found[name] = bnb.functional.int8_vectorwise_dequant(layer.weight, layer.weight.SCB)
    return found


def save_dequantized(module, base, folder):
    plain = type(module).from_pretrained(base, dtype=module.dtype).float()
    for name, weight in dequantized_weights(module).items():
        layer = plain.get_submodule(name)
        layer.weight.data = (weight.T if isinstance(layer, Conv1D) else weight).float().contiguous()
    return save(plain, folder)


@_uncompiled
def packed_tensors(name, weight, **options):
    """What the library stores for `weight`, and the values that it gets from that."""
    options = {"quant_type": "nf4", "compress_statistics": True} | options
    packed, state = bnb.functional.quantize_4bit(weight.contiguous(), **options)
    tensors = {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    return tensors | {name: packed}, bnb.functional.dequantize_4bit(packed, state)


@contextmanager
def edited_copy(base, folder, is_quantized=True):
    """The tensors of a copy of `base`, which are written back after the block."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    yield (tensors := load_file(base / "model.safetensors"))
    save_file(
        {name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors"
    )
    if is_quantized:
        config = json.loads((base / "config.json").read_text())
        config["quantization_config"] = QLORA | {"quant_method": "bitsandbytes"}
        (folder / "config.json").write_text(json.dumps(config))


@contextmanager
def rounding_as_on_cuda():
    """The CPU's kernel for double quantization rounds through a table of 65,536 steps.

    The library's kernel in PyTorch takes the nearest level, as its CUDA kernel does.
    """
    operator = torch.ops.bitsandbytes.quantize_blockwise
    portable = torch.library.get_kernel(operator.default, "XPU")
    keys = torch.DispatchKeySet(torch.DispatchKey.XPU)
    with mock.patch.object(operator, "default", lambda *each: portable.call_boxed(keys, *each)):
        yield
