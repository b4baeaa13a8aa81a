"""The CUDA back end behind `LLM`, and how a device is chosen."""

import subprocess
import sys

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from multigraft import LLM, SamplingParams
from multigraft.backends import choose
from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.graphs import Graphs
from multigraft.backends.cuda.model import Model
from multigraft.config import EngineConfig
from multigraft.errors import EngineClosedError, InvalidRequestError
from tests.backends.cuda.targets import HAS_GPU

OPTIONS = {"device": "cuda", "dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 4}
OPTIONS |= {"gpu_memory_utilization": 0.02} if HAS_GPU else {"kv_cache_memory_bytes": 2**20}
PROMPTS = [list(range(3, 14)), [7, 8, 9]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("words")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=64, num_attention_heads=2, initializer_range=0.3, eos_token_id=None, **sizes
    )
    torch.manual_seed(0)
    oracle = transformers.LlamaForCausalLM(config)
    oracle.save_pretrained(folder)
    return folder, oracle


def test_streams_equal_transformers_and_run_ahead_across_blocks(model, monkeypatch):
    folder, oracle = model
    lengths, sizes, run = (12, 8), [], Graphs.run
    with LLM(folder, **OPTIONS) as llm:
        monkeypatch.setattr(Graphs, "run", lambda *a: sizes.append(a[1].graph_size) or run(*a))
        params = [
            SamplingParams(temperature=0, max_tokens=n, repetition_penalty=1.3) for n in lengths
        ]
        outputs = llm.generate(PROMPTS, params)
    for prompt, length, output in zip(PROMPTS, lengths, outputs, strict=True):
        [expected] = oracle.generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=length, repetition_penalty=1.3
        )
        assert list(output.outputs[0].token_ids) == expected[len(prompt) :].tolist()
    # Each sequence is in one launch past its end, and no other launch is lost.
    assert sizes == [2] * 8 + [1] * 4


def test_lost_device_ends_every_call(model, monkeypatch):
    def fail(*_):
        raise RuntimeError("unspecified launch failure")

    with LLM(model[0], **OPTIONS) as llm:
        monkeypatch.setattr(Model, "forward", fail)
        monkeypatch.setattr(Device, "check", fail)
        for _ in range(2):
            with pytest.raises(EngineClosedError, match="the GPU is lost"):
                llm.generate(PROMPTS)


@pytest.fixture
def old_gpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(choose, "_has_driver", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")


def test_old_gpu_is_passed_over_by_auto_and_refused_by_cuda(old_gpu, caplog):
    assert not choose._uses_cuda(EngineConfig())
    assert "Tesla T4 has compute capability 7.5" in caplog.text
    with pytest.raises(InvalidRequestError, match=r"7\.5; use a GPU of 8\.0"):
        choose._uses_cuda(EngineConfig(device="cuda"))


def test_cuda_without_a_gpu_is_refused(old_gpu, monkeypatch, model):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InvalidRequestError, match="finds no GPU"):
        LLM(model[0], device="cuda")


def test_several_ranks_on_the_cpu_are_refused(model):
    with pytest.raises(InvalidRequestError, match="tensor_parallel_size"):
        LLM(model[0], device="cpu", tensor_parallel_size=2)


@pytest.mark.skipif(choose._has_driver(), reason="needs a machine without the driver")
def test_auto_without_a_driver_does_not_import_pytorch():
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "from multigraft.backends.choose import EngineConfig, _uses_cuda\n"
        "assert not _uses_cuda(EngineConfig())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert b"Using the CPU" not in done.stderr
