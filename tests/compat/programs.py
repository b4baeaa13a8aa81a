"""Starts programs as their users would."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from multigraft import LLM
from tests.without_torch import WITHOUT_TORCH

RUN = (sys.executable, "-m", "multigraft", "run")
CASES = Path(__file__).with_name("cases")
# For tools that would report their use, or look for a data set on the hub.
OFFLINE = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
}

cpu_llm = partial(LLM, device="cpu")


def alone(llm, prompt, params, adapter=None):
    return llm.generate(prompt, params, lora_request=adapter, use_tqdm=False)[0]


def run(*arguments, command=RUN, env=WITHOUT_TORCH, **options):
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=240,
        **options,
    )


def printed(*arguments, **options):
    """The JSON on the last line that a program prints."""
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
