"""A real model in NF4, as bitsandbytes writes it and as it is made at load."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from multigraft import LLM
from multigraft.api.engine_config import EngineConfig
from multigraft.lora.base_model.check import BaseModelId, is_same
from multigraft.model.configured import open_configured
from multigraft.model.files.hub import Hub
from tests.conftest import SMOLLM
from tests.model.quantized import bitsandbytes_files as files
from tests.oracle import Oracle, divergences, largest_error, scored_greedy

PROMPT = (
    "A quantized model stores each weight in a few bits, with a scale for each block of weights. "
    "It needs less memory, and on a processor that waits for memory it is faster too. The price is"
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("smollm")
    with files.rounding_as_on_cuda():
        module = files.quantize(SMOLLM, torch.bfloat16)
    plain = files.save_dequantized(module, SMOLLM, root / "plain")
    for folder in plain, files.save(module, root / "small"):
        AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return root / "small", plain


def test_the_values_made_at_load_are_the_librarys(folders):
    saved = open_configured(EngineConfig(folders[0]), Hub())
    made = open_configured(EngineConfig(SMOLLM, quantization="bitsandbytes"), Hub())
    assert made.quantized.keys() == saved.quantized.keys()
    are_close = []
    for weight, tensor in made.quantized.items():
        rows = range(weight.shape[0])
        found, wanted = tensor.read_quantized(rows), saved.quantized[weight].read_quantized(rows)
        assert np.array_equal(found.codes, wanted.codes)
        are_close.append(np.isclose(found.scales, wanted.scales, 1e-6, 0).reshape(-1))
    # A scale exactly between two levels takes the even code on CUDA, and the lower one here.
    assert np.concatenate(are_close).mean() > 1 - 1e-5


def test_the_weights_show_its_base(folders):
    assert is_same(BaseModelId(SMOLLM), BaseModelId(str(folders[0])), Hub()) is True


def test_answers_match_peft_on_the_dequantized_weights(folders, tmp_path):
    small, oracle = folders[0], Oracle(folders[1])
    adapter = oracle.save_random_adapter(tmp_path, r=4, target_modules="all-linear")

    def run(model, num_logprobs, **options):
        with LLM(model, max_model_len=128, **options) as llm:
            return scored_greedy(
                llm, [PROMPT], [None, adapter], max_tokens=4, num_logprobs=num_logprobs
            )

    for output in run(small, 20, dtype="float32"):
        assert largest_error(output, oracle.logprobs(output)) < 1e-3
    for output in run(small, -1):
        assert 0 < divergences(output, oracle.logprobs(output)).mean() < 0.01
