"""What NF4 costs in resident memory, against the size of its saved checkpoint."""

import shutil
from functools import cache

import torch

from tests.model.quantized import bitsandbytes_files as files
from tests.model.quantized.written import WEIGHTS, edit_config, projections
from tests.model.resident import check_memory, on_linux

VOCABULARY = 32768
SIZES = {64: 2048, 32: 1024, 96: 8192}


@cache
def floats(shape):
    return (torch.randn(shape) / 50).bfloat16()


@cache
def packed(shape):
    return files.packed_tensors("", floats(shape))[0]


def widened(tiny, folder, is_quantized):
    with files.edited_copy(tiny, folder, is_quantized) as tensors:
        for name, tensor in tensors.items():
            tensors[name] = floats(tuple(SIZES.get(size, size) for size in tensor.shape))
        tensors["model.embed_tokens.weight"] = floats((VOCABULARY, SIZES[64]))
        for module in projections(tensors) if is_quantized else ():
            parts = packed(tuple(tensors[f"{module}.weight"].shape))
            tensors |= {f"{module}.weight{ending}": part for ending, part in parts.items()}
    more = {"vocab_size": VOCABULARY, "num_attention_heads": 128, "num_key_value_heads": 64}
    edit_config(folder, hidden_size=SIZES[64], intermediate_size=SIZES[96], **more)
    return folder


@on_linux
def test_saved_or_made_at_load_it_takes_little_more_than_the_saved_file(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
    tiny = files.save_base(
        tmp_path / "tiny", "mistral", torch.bfloat16, tie_word_embeddings=True, **sizes
    )
    size = None
    for is_quantized in True, False:
        wide = widened(tiny, tmp_path / "wide", is_quantized)
        size = size or (wide / WEIGHTS).stat().st_size
        check_memory(tiny, wide, size, quantization="bitsandbytes")
        shutil.rmtree(wide)
    floats.cache_clear()
    packed.cache_clear()
