"""Launches for the compilation test: each tile of the quantized kernels, and each kind of code."""

import torch

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import fp8
from multigraft.backends.cuda.kernels.experts import Routes
from tests.backends.cuda.test_quantized import load, values_of

_SHAPE = 128, 1024


def launch_quantized(dtype):
    """In float32 these kernels are not used, so float16 stands in."""
    device = Device(torch.device("cpu"), torch.float16 if dtype == torch.float32 else dtype)
    for name, num_rows in ("Q4_K", 1), ("Q6_K", 64), ("FP8 by 128", 1), ("NF4", 512):
        load(device, [values_of(name, _SHAPE)]).linear(device.empty(num_rows, _SHAPE[1]), [None])
    for name, num_rows in ("AWQ", 1), ("MXFP4", 64):
        matrix = load(device, *[[values_of(name, _SHAPE, shuffled=name == "AWQ")]] * 2)
        counts = torch.zeros(2, dtype=torch.int32)
        routes = Routes(torch.zeros(num_rows, 2), None, counts, counts.new_zeros(2, num_rows))
        matrix.grouped_gemm(device.empty(num_rows, _SHAPE[1]), [torch.zeros(256)], routes)
    fp8.quantize_rows(device.empty(1, _SHAPE[1]), _SHAPE[1])
