"""What a quantized model's weights cost in resident memory."""

import json
import re
import subprocess
import sys

import pytest

from tests.without_torch import WITHOUT_TORCH

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")

# The first model leaves the process as an idle engine does, with every library loaded.
_PROGRAM = """
import json, sys
from pathlib import Path
from multigraft import LLM, SamplingParams

options = {"num_threads": 1, "max_model_len": 32, "max_num_seqs": 1} | json.loads(sys.argv[1])
for model in sys.argv[2:]:
    llm = LLM(model, kv_cache_memory_bytes=2**21, **options)
    llm.generate("hello", SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
    print(Path("/proc/self/status").read_text())
"""


def check_memory(tiny, wide, size, **options):
    """`wide` must take little more than `size` bytes over what `tiny` takes."""
    command = [sys.executable, "-c", _PROGRAM, json.dumps(options), tiny, wide]
    status = subprocess.check_output(command, env=WITHOUT_TORCH, text=True)
    (idle, held), (_, peak) = (
        [1024 * int(each) for each in re.findall(rf"{name}:\s+(\d+)", status)]
        for name in ("VmRSS", "VmHWM")
    )
    assert 0.9 < (held - idle) / size <= 1.15
    assert (peak - idle) / size < 1.3
