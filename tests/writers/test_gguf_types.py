"""Files from llama.cpp's quantizer, against transformers and PEFT on the dequantized weights."""

import shutil
from pathlib import Path

import llama_cpp
import pytest
from huggingface_hub import snapshot_download

from multigraft.model.gguf.container import BlockTensor, open_gguf
from tests.conftest import SMOLLM
from tests.model.gguf.convert import convert
from tests.model.gguf.families import small_model
from tests.model.gguf.writing import save_dequantized, split
from tests.model.quantized.checks import check_model, save_adapter

_PLAIN = {name: {name} for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL")}
# Each of the quantizer's recipes, with types that its file must hold.
_KEPT = _PLAIN | {
    "Q4_K_M": {"Q4_K", "Q6_K"},
    "Q5_K_M": {"Q5_K", "Q6_K"},
    "Q6_K": {"Q6_K"},
    "IQ4_XS": {"IQ4_XS"},
}
WIDE = _KEPT | {"Q2_K": {"Q2_K", "Q3_K"}, "IQ3_S": {"IQ3_S"}}
# SmolLM2's rows of 576 values hold no whole superblocks, so only its down_proj takes a K-quant.
# These recipes give it each kind of code: centred, with minimums, in superblocks and from a table.
REAL = {
    "Q4_K_M": {"Q4_K", "Q6_K", "Q5_0", "Q8_0"},
    "Q4_1": {"Q4_1"},
    "IQ4_XS": {"IQ4_XS", "IQ4_NL"},
}


def quantize(source, target, recipe, keep_split=False):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{recipe}")
    params.nthread, params.keep_split = 1, keep_split
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(target), params)
    return target


def check(model, recipe, types, scratch, std):
    folder, source = model
    path = quantize(source, scratch / "m.gguf", recipe)
    tensors = open_gguf(path).tensors.values()
    assert types <= {each.type.name for each in tensors if isinstance(each, BlockTensor)}
    dequantized = save_dequantized(folder, path, scratch / "dequantized")
    check_model(path, dequantized, save_adapter(dequantized, scratch / "adapter", std=std))


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # A real model leaves 600 MB.


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    folder, _ = small_model("mistral", tmp_path_factory.mktemp("wide"), **sizes)
    return folder, convert(folder, tmp_path_factory.mktemp("gguf") / "wide.gguf")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"]))
    return folder, convert(folder, tmp_path_factory.mktemp("gguf") / "real.gguf", "BF16")


@pytest.mark.parametrize("recipe", WIDE)
def test_random_model(wide, recipe, scratch):
    check(wide, recipe, WIDE[recipe], scratch, std=0.05)


@pytest.mark.parametrize("recipe", REAL)
def test_smollm2(real, recipe, scratch):
    check(real, recipe, REAL[recipe], scratch, std=0.02)


def test_shards_that_the_quantizer_writes(wide, scratch):
    folder, source = wide
    first = split(source, scratch / "source" / "m.gguf", split_max_tensors=8)
    (scratch / "shards").mkdir()
    quantize(first, scratch / "shards" / "m-Q4_K_M", "Q4_K_M", keep_split=True)
    assert len(list((scratch / "shards").iterdir())) == 3
    whole = quantize(source, scratch / "whole.gguf", "Q4_K_M")
    check_model(f"{scratch}/shards:Q4_K_M", save_dequantized(folder, whole, scratch / "floats"))
