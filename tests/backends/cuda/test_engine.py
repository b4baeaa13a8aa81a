"""The CUDA back end behind `LLM`, and how a device is chosen."""

import gc
import json
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from multigraft import LLM, SamplingParams
from multigraft.api.engine_config import EngineConfig
from multigraft.backends import choose
from multigraft.backends.cuda import start
from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import card
from multigraft.backends.cuda.steps.forward import Forward
from multigraft.errors import EngineClosedError, InvalidRequestError, ModelError
from tests.backends.cuda.targets import needs_gpu

OPTIONS = {"device": "cuda", "dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 4}
OPTIONS |= {"kv_cache_memory_bytes": 2**20}  # since other processes may share the GPU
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
    lengths, sizes, run = (12, 8), [], Forward.launch
    with LLM(folder, **OPTIONS) as llm:
        monkeypatch.setattr(Forward, "launch", lambda *a: sizes.append(len(a[1].counts)) or run(*a))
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
    assert sizes == [2] * 9 + [1] * 4


def test_speculation_is_only_for_those_who_ask(model):
    folder, oracle = model
    prompt, params = PROMPTS[0], SamplingParams(temperature=0, max_tokens=6)
    [expected] = oracle.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=6)
    for method in (None, "ngram"):
        with LLM(folder, spec_method=method, **OPTIONS) as llm:
            for _ in range(2):  # The first answer gives the second its drafts.
                [output] = llm.generate([prompt], params)
                assert list(output.outputs[0].token_ids) == expected[len(prompt) :].tolist()
            assert bool(llm.stats().num_accepted_tokens) == bool(method)


@pytest.mark.parametrize("in_a_load", [False, True])
def test_lost_device_ends_every_call(model, monkeypatch, make_adapter, in_a_load):
    def fail(*_):
        raise RuntimeError("unspecified launch failure")

    adapter = make_adapter(model[0]) if in_a_load else None
    with LLM(model[0], **OPTIONS) as llm:
        monkeypatch.setattr(Forward, "launch", fail)
        monkeypatch.setattr(Device, "load", fail)
        monkeypatch.setattr(Device, "check", fail)
        for _ in range(2):
            with pytest.raises(EngineClosedError, match="the GPU is lost"):
                llm.generate(PROMPTS, lora_request=adapter)


def run_script(path, code, *arguments):
    """Its output. That ends only when every process that it started has ended too."""
    path.write_text(code)
    command = [sys.executable, path, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=240)
    return done.returncode, done.stdout.splitlines()


REAL_FAULT = """
import json, sys, torch
from multigraft import LLM, SamplingParams, errors

with LLM(sys.argv[1], **json.loads(sys.argv[2])) as llm:
    llm.generate([[1, 2]], SamplingParams(max_tokens=8))
    torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]  # ends this process's context
    for _ in range(2):
        try:
            llm.generate([[1, 2], [3]])
        except errors.EngineClosedError as error:
            print(error, flush=True)
"""


@needs_gpu
def test_real_fault_ends_every_call_and_not_the_program(model, tmp_path):
    status, lines = run_script(tmp_path / "fault.py", REAL_FAULT, model[0], json.dumps(OPTIONS))
    assert (status, sum("the GPU is lost" in line for line in lines)) == (0, 2)


NO_MAIN_GUARD = """
import json, os, sys
from multigraft import LLM, SamplingParams

llm = LLM(sys.argv[1], tensor_parallel_size=2, **json.loads(sys.argv[2]))
[output] = llm.generate([[7, 8, 9]], SamplingParams(temperature=0, max_tokens=6))
print(list(output.outputs[0].token_ids), flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_ranks_need_no_main_guard_and_end_with_a_killed_program(model, tmp_path, monkeypatch):
    folder, oracle = model
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    status, lines = run_script(tmp_path / "ranks.py", NO_MAIN_GUARD, folder, json.dumps(OPTIONS))
    [expected] = oracle.generate(torch.tensor([[7, 8, 9]]), do_sample=False, max_new_tokens=6)
    assert status == -9
    assert [line for line in lines if line.startswith("[") and line.endswith("]")] == [
        str(expected[3:].tolist())
    ]


@pytest.fixture
def old_gpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(choose, "_may_have_gpu", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla P100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_60", "sm_70", "sm_80"])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)


def test_old_gpu_is_passed_over_by_auto_and_refused_by_cuda(old_gpu, caplog):
    assert not choose._uses_cuda(EngineConfig())
    assert "Tesla P100 has compute capability 6.0" in caplog.text
    with pytest.raises(InvalidRequestError, match=r"6\.0; use a GPU of 7\.0"):
        choose._uses_cuda(EngineConfig(device="cuda"))


def test_cuda_without_a_gpu_is_refused(old_gpu, monkeypatch, model):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InvalidRequestError, match="finds no GPU"):
        LLM(model[0], device="cuda")


def test_every_gpu_that_is_asked_for_must_be_there_and_new_enough(old_gpu, monkeypatch, model):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7 - index, 0))
    with pytest.raises(InvalidRequestError, match=r"capability 6\.0"):
        LLM(model[0], device="cuda", tensor_parallel_size=2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    with pytest.raises(InvalidRequestError, match="at most 2, the number of GPUs"):
        LLM(model[0], device="cuda", tensor_parallel_size=3)


def test_ranks_may_not_mix_a_t4_with_a_later_gpu(old_gpu, monkeypatch, model):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(card, "capability", lambda device: (7, 5) if device.index else (8, 0))
    with pytest.raises(ModelError, match="choose GPUs of one kind"):
        LLM(model[0], device="cuda", tensor_parallel_size=2)


@pytest.mark.parametrize(("before", "after"), [(700, 20_000), (0, 0), (50_000, 50_000)])
def test_schedulers_process_collects_less_often_and_never_more(
    old_gpu, monkeypatch, request, before, after
):
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(start, "ParallelBackend", lambda *_: None)
    gc.set_threshold(before, 7, 8)
    start.start((), None, EngineConfig(tensor_parallel_size=2), 64, {})
    assert gc.get_threshold() == (after, 7, 8)


def test_several_ranks_on_the_cpu_are_refused(model):
    with pytest.raises(InvalidRequestError, match="tensor_parallel_size"):
        LLM(model[0], device="cpu", tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("driver", "visible", "found"),
    [(True, "0", True), (True, "", False), (True, "-1", False), (False, "0", False)],
)
def test_auto_takes_a_gpu_only_if_one_may_be_there(monkeypatch, caplog, driver, visible, found):
    def load(name):
        if not driver:
            raise OSError(name)

    monkeypatch.setattr(choose.ctypes, "CDLL", load)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose._uses_cuda(EngineConfig()) == found
    assert not caplog.text
