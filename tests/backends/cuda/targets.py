"""The CUDA back end as a target: on a GPU if there is one, else with its kernels interpreted."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from triton.runtime import interpreter

from multigraft.backends.cuda.backend import CudaBackend
from multigraft.backends.cuda.kernels import card, prompts
from tests.backends.rig import Target

HAS_GPU = torch.cuda.is_available()
PLACE = torch.device("cuda:0" if HAS_GPU else "cpu")
# The interpreter gets bfloat16 wrong, and a T4 or V100 has none.
DTYPES = ["float32", "float16", *["bfloat16"] * (HAS_GPU and not card.is_before_ampere(PLACE))]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@cache
def _called_in_kernel(function):
    interpreter._patch_lang(function.fn)
    return function.rewrite()


# The interpreter spends half its time on two things that have no effect. It works out overflow
# checks that only its debug mode reads, and it patches the language again at every inner call.
_builder = interpreter.interpreter_builder
_builder.options = replace(_builder.options, sanitize_overflow=False)
interpreter.InterpretedFunction.__call__ = lambda f, *a, **k: _called_in_kernel(f)(*a, **k)


def stand_in_for_t4(monkeypatch):
    """Take its tiles, and SDPA for prompts as short as the tests' own."""
    monkeypatch.setattr(card, "capability", lambda _: (7, 5))
    monkeypatch.setattr(prompts, "LEAST_TOKENS", 17)
    monkeypatch.setattr(prompts, "_QUERIES", 20)


def cuda_target(dtype):
    return Target(
        partial(CudaBackend, torch_device=PLACE), dtype, rounds_activations=dtype != "float32"
    )
