"""A CPU user has neither PyTorch nor torchvision."""

import os
import subprocess
import sys

from tests.images.making import FAMILIES
from tests.without_torch import WITHOUT_TORCH

_WITHOUT_TORCH = """
import sys
import numpy as np
from multigraft import LLM, SamplingParams

for folder in sys.argv[1:]:
    with LLM(folder) as llm:
        content = [{"type": "image", "image": np.zeros((30, 50, 3), np.uint8)}]
        llm.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=1))
"""


def test_no_family_needs_pytorch(image_model):
    command = [sys.executable, "-c", _WITHOUT_TORCH, *map(image_model, FAMILIES)]
    done = subprocess.run(command, env=os.environ | WITHOUT_TORCH, capture_output=True, text=True)
    assert done.returncode == 0 and "PyTorch" not in done.stderr, done.stderr
