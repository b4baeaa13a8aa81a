"""The CUDA back end as a target: on a GPU if there is one, else with its kernels interpreted."""

from functools import partial

import torch

from multigraft.backends.cuda.backend import CudaBackend
from tests.backends.rig import Target

HAS_GPU = torch.cuda.is_available()
PLACE = torch.device("cuda:0" if HAS_GPU else "cpu")
DTYPES = ["float32", "float16", *["bfloat16"] * HAS_GPU]  # the interpreter gets bfloat16 wrong


def cuda_target(dtype):
    return Target(partial(CudaBackend, place=PLACE), dtype, rounds_activations=dtype != "float32")
