"""Find the GPUs, and start a back end on them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cuda.backend import CudaBackend, explained_memory_errors
from multigraft.backends.cuda.collector import collect_less_often
from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import card
from multigraft.backends.cuda.tp.driver import ParallelBackend
from multigraft.backends.cuda.weights import Read
from multigraft.backends.formats import QuantizedWeights
from multigraft.backends.interface import Backend
from multigraft.errors import ModelError
from multigraft.model.ops import Program
from multigraft.utils import checks

_LEAST_CAPABILITY = 7, 0


def obstacle(count: int) -> str | None:
    """Why `count` GPUs cannot be used, if that is so."""
    if triton.knobs.runtime.interpret:
        return None
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA; install a build that has it"
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    for index in _indices(count):
        major, minor = torch.cuda.get_device_capability(index)
        gpu = f"the {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}"
        if (major, minor) < _LEAST_CAPABILITY:
            return f"{gpu}; use a GPU of 7.0 or later"
        if not any(_runs_on(arch, major, minor) for arch in torch.cuda.get_arch_list()):
            # The builds for CUDA 12.6 are the last that have Volta, and they end with Hopper.
            return (
                f"{gpu}, for which PyTorch {torch.__version__} has no kernels; install its build "
                f"for CUDA {'12.6' if major < 10 else '13.0'} (see pytorch.org/get-started)"
            )
    return None


def _runs_on(arch: str, major: int, minor: int) -> bool:
    """Machine code ("sm_86") runs on later minor versions, and PTX ("compute_86") on any later."""
    kind, number = arch.split("_")[:2]
    built = divmod(int(number.rstrip("af")), 10)
    return built <= (major, minor) and (kind == "compute" or built[0] == major)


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


def start(
    program: Program,
    read: Read,
    config: EngineConfig,
    max_model_len: int,
    quantized: QuantizedWeights,
) -> Backend:
    count = max(config.tensor_parallel_size, 1)
    if triton.knobs.runtime.interpret:
        devices = [torch.device("cpu")] * count
    else:
        devices = [torch.device("cuda", index) for index in _indices(count)]
    if any(map(card.is_before_ampere, devices)):
        if not all(map(card.is_before_ampere, devices)):
            # Their ranks would pad a prompt differently, and then hang in a collective.
            raise ModelError(
                "a GPU of compute capability under 8.0 cannot share a model with a later one; "
                "choose GPUs of one kind with CUDA_VISIBLE_DEVICES"
            )
        if config.dtype == "bfloat16":
            wanted = "'auto', 'float16' or 'float32' on a GPU of compute capability under 8.0"
            raise checks.refuse("dtype", config.dtype, wanted)
        config = replace(config, dtype="float16") if config.dtype == "auto" else config
    if triton.knobs.runtime.interpret:
        checks.choice("dtype under TRITON_INTERPRET", config.dtype, ("float32", "float16"))
    else:
        collect_less_often()
    if count > 1:
        return ParallelBackend(program, read, config, max_model_len, devices, quantized)
    with explained_memory_errors(config):
        backend = CudaBackend(program, read, config, max_model_len, devices[0], quantized=quantized)
        if devices[0].type == "cuda":
            backend.warm_up()
    return backend
