"""A large weight is read and packed a part at a time."""

import os
import tracemalloc

import numpy as np
import pytest

from multigraft import LLM, SamplingParams
from multigraft.backends.cpu.binding import Binding
from multigraft.model import operands
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.program import weights
from tests.model.small import random_module, save_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As in Gemma 4's releases, the per-layer embeddings are much the largest weight."""
    folder = tmp_path_factory.mktemp("gemma4")
    sizes = {"vocab_size_per_layer_input": 2000, "hidden_size_per_layer_input": 128}
    random_module("gemma4", vocab_size=2000, **sizes).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_parts_give_the_same_bits(folder, monkeypatch, quantization):
    def answer():
        options = {"num_threads": 1, "kv_cache_memory_bytes": 2**20, "max_model_len": 64}
        params = SamplingParams(temperature=0, max_tokens=2, logprobs=3, prompt_logprobs=0)
        with LLM(folder, quantization=quantization, **options) as llm:
            [output] = llm.generate({"prompt_token_ids": [0, 63, 64, 200]}, params, use_tqdm=False)
        return output.prompt_logprobs, output.outputs[0].logprobs

    whole = answer()
    monkeypatch.setattr(operands, "_PART_VALUES", 1)
    assert answer() == whole


def test_the_largest_table_is_never_held_whole_and_can_be_read_again(folder, monkeypatch):
    monkeypatch.setattr(operands, "_PART_VALUES", 2**15)
    model = open_model(str(folder), Hub(), None, None)
    table = max(weights(model.program), key=lambda weight: np.prod(weight.shape))
    tracemalloc.start()
    Binding(model.program, model.read, "portable", True, None, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    os.utime(folder / "model.safetensors", (1, 1))  # Only bytes that were read before can be now.
    values = model.read(table)
    assert peak < values.nbytes / 2
    assert np.array_equal(values, np.vstack([model.read(part) for part in table.parts()]))
