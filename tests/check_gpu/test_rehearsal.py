"""The whole of `make check-gpu`, on a machine with no GPU."""

import os
import subprocess
import sys

import pytest

from tests.check_gpu.__main__ import ROOT


def check(*arguments):
    command = [sys.executable, "-m", "tests.check_gpu", *arguments]
    # Neither the interpreter's setting nor an old report may pass for a run on a GPU.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    (path := tmp_path / "report.md").write_text("**Passed.**")
    done = check("--output", path)
    assert (done.returncode, path.exists()) == (1, False)
    assert "No GPU can be checked" in done.stderr


@pytest.mark.timeout(900)
def test_rehearsal_passes_with_five_shares_and_says_what_it_is(tmp_path):
    done = check("--rehearse", "--jobs=1", "--minutes=15", "--output", tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, text
    assert "A rehearsal, with no GPU" in text
    assert sum(line.startswith("|") and "%" in line for line in text.splitlines()) == 5
