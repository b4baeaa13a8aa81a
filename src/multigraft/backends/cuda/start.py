"""Find the GPUs, and start a back end on them."""

from collections.abc import Sequence

import torch
import triton

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cuda.backend import CudaBackend, explained_memory_errors
from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.tp.driver import ParallelBackend
from multigraft.backends.cuda.weights import Read
from multigraft.backends.interface import Backend
from multigraft.model.ops import Program
from multigraft.utils import checks

_LEAST_CAPABILITY = 8, 0


def obstacle(count: int) -> str | None:
    """Why `count` GPUs cannot be used, if that is so."""
    if triton.knobs.runtime.interpret:
        return None
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA; install a build that has it"
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    for index in _indices(count):
        if (capability := torch.cuda.get_device_capability(index)) < _LEAST_CAPABILITY:
            return (
                f"the {torch.cuda.get_device_name(index)} has compute capability "
                f"{capability[0]}.{capability[1]}; use a GPU of 8.0 or later"
            )
    return None


def _indices(count: int) -> Sequence[int]:
    if count <= 1:
        return [torch.cuda.current_device()]
    if count > (found := torch.cuda.device_count()):
        raise checks.refuse("tensor_parallel_size", count, f"at most {found}, the number of GPUs")
    return range(count)


def memory() -> tuple[int, int]:
    """The free and total bytes of the GPU that a single rank takes."""
    device = "cpu" if triton.knobs.runtime.interpret else "cuda"
    return Device(torch.device(device), torch.float32).memory()


def start(program: Program, read: Read, config: EngineConfig, max_model_len: int) -> Backend:
    count = max(config.tensor_parallel_size, 1)
    if triton.knobs.runtime.interpret:
        checks.choice("dtype under TRITON_INTERPRET", config.dtype, ("float32", "float16"))
        devices = [torch.device("cpu")] * count
    else:
        devices = [torch.device("cuda", index) for index in _indices(count)]
    if count > 1:
        return ParallelBackend(program, read, config, max_model_len, devices)
    with explained_memory_errors(config):
        backend = CudaBackend(program, read, config, max_model_len, devices[0])
        if devices[0].type == "cuda":
            backend.warm_up()
    return backend
