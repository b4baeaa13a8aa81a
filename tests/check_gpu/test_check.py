"""`make check-gpu` reports what each test did, whatever the others do, and needs few packages."""

import os
import socket
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers

from tests.backends.forking import run_in_fork
from tests.check_gpu import pool, report
from tests.check_gpu.__main__ import ROOT, verdict

SUITE = """
import os, pathlib, signal, sys, time, types, pytest

@pytest.mark.parametrize("case", ["early", "late"])
def test_cases(case): pass
def test_fails(): assert 1 + 1 == 3
def test_skips(): pytest.skip("no such card")
def test_crashes(): os.kill(os.getpid(), signal.SIGSEGV)

def test_loses_the_gpu():
    def synchronize(): raise RuntimeError("illegal memory access")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)

def test_gets_a_new_process(): assert "torch" not in sys.modules

def wait(name):
    pathlib.Path(__file__).with_name(name).touch()
    time.sleep(600)

def test_hangs(): wait("hanging")
def test_meets_the_deadline(): wait("last")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "pytest.ini").touch()
    (folder := tmp_path / "events").mkdir()
    return lambda jobs, deadline, clock: pool.run_tests(["."], folder, jobs, deadline, clock)


def test_no_crash_fault_hang_or_deadline_loses_another_result(run, tmp_path):
    def clock():
        """It moves only while the test that hangs is running, and at the last one."""
        nonlocal now
        is_hanging = (tmp_path / "hanging").exists() and len([*tmp_path.glob("*/*.log")]) == 3
        now += 100 * is_hanging
        return 10**6 if (tmp_path / "last").exists() else now

    now = 0
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "test_broken.py").write_text("import absent_package")
    results = run(1, 10**6, clock)
    found = {name.rpartition("test_")[2]: result for name, result in results.items()}
    assert {name: result.outcome for name, result in found.items()} == {
        "broken.py": "failed",
        "cases[early]": "passed",
        "fails": "failed",
        "skips": "skipped",
        "crashes": "failed",
        "loses_the_gpu": "failed",
        "gets_a_new_process": "passed",
        "hangs": "failed",
        "meets_the_deadline": "not run",
        "cases[late]": "not run",
    }
    text = report.tests_section(results)
    assert "| all | 2 | 5 | 1 | 2 |" in text
    for words in ("absent_package", "== 3", "no such card", "Segmentation", "illegal memory"):
        assert words in text
    assert "in wait" in found["hangs"].text
    assert "stopped" in found["meets_the_deadline"].text
    assert str(tmp_path) not in text


def test_processes_share_the_tests_and_run_each_once(run, tmp_path):
    (tmp_path / "test_many.py").write_text(
        "import pytest\n@pytest.mark.parametrize('i', range(30))\n"
        "def test_once(i): open(f'ran{i}', 'x').close()"
    )
    assert [each.outcome for each in run(2, 1, lambda: 0).values()] == ["passed"] * 30


def test_pytest_that_cannot_start_is_a_failure(run, tmp_path):
    (tmp_path / "conftest.py").write_text("import absent_package")
    [result] = run(1, 1, lambda: 0).values()
    assert result.outcome == "failed" and "absent_package" in result.text


@pytest.mark.parametrize(
    ("outcomes", "status"),
    [("passed,skipped", 0), ("passed,failed,not run", 1), ("passed,not run", 2), ("skipped", 2)],
)
def test_only_a_whole_run_passes(outcomes, status):
    assert verdict(outcomes.split(","))[0] == status


def test_report_names_no_user_host_or_secret(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.lab.example")
    text = (
        f"/home/ada/.triton/x {os.path.relpath('/home/ada/y.py')} {Path.cwd()}/src/z.py\n"
        "/opt/ada/lib/site-packages/torch/cuda.py node7:12 node7.lab.example hf_abcdefghij ```"
    )
    assert report.quoted(text) == (
        "````\n~/.triton/x ~/y.py ./src/z.py\ntorch/cuda.py <host>:12 <host> <secret> ```\n````"
    )


# What the project depends on, or builds, and a GPU host with transformers may not have.
ABSENT = """
    fastapi gguf google.protobuf httptools httpx2 llguidance multigraft.backends.cpu._native
    multipart peft prometheus_client pydantic referencing sentencepiece starlette tiktoken uvicorn
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU cannot be used after fork")
def test_cuda_generates_without_other_packages_or_a_build(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    transformers.LlamaConfig()  # The child then has little left to import.

    def in_child():
        absent = tuple(f"{name}." for name in ABSENT.split())
        for name in [*sys.modules, *ABSENT.split()]:
            if f"{name}.".startswith(absent):
                sys.modules[name] = None
            elif name.partition(".")[0] == "multigraft":
                del sys.modules[name]
        gpu = import_module("gpu")
        options = gpu.TOY_OPTIONS | {"dtype": "float16"}
        llm, adapters = gpu.start_engine(tmp_path / "model", gpu.TOY, options)
        [output] = llm.generate("Hi", gpu.greedy(1), lora_request=adapters[0], use_tqdm=False)
        assert len(output.outputs[0].token_ids) == 1

    run_in_fork(in_child)
