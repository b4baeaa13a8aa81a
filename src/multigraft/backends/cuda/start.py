"""Find the GPUs, and start a back end on them."""

import torch
import triton

from multigraft import checks
from multigraft.backends.cuda.backend import CudaBackend, explained_memory_errors
from multigraft.backends.cuda.parallel import ParallelBackend
from multigraft.backends.cuda.weights import Read
from multigraft.batch import Backend
from multigraft.config import EngineConfig
from multigraft.model.ops import Program

_LEAST_CAPABILITY = 8, 0


def obstacle() -> str | None:
    """Why no GPU can be used, if that is so."""
    if triton.knobs.runtime.interpret:
        return None
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA; install a build that has it"
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    if (capability := torch.cuda.get_device_capability()) < _LEAST_CAPABILITY:
        return (
            f"the {torch.cuda.get_device_name()} has compute capability "
            f"{capability[0]}.{capability[1]}; use a GPU of 8.0 or later"
        )
    return None


def start(program: Program, read: Read, config: EngineConfig, max_model_len: int) -> Backend:
    count = max(config.tensor_parallel_size, 1)
    if triton.knobs.runtime.interpret:
        checks.choice("dtype under TRITON_INTERPRET", config.dtype, ("float32", "float16"))
        places = [torch.device("cpu")] * count
    elif count == 1:
        places = [torch.device("cuda", torch.cuda.current_device())]
    elif count <= (found := torch.cuda.device_count()):
        places = [torch.device("cuda", index) for index in range(count)]
    else:
        raise checks.refuse("tensor_parallel_size", count, f"at most {found}, the number of GPUs")
    if count > 1:
        return ParallelBackend(program, read, config, max_model_len, places)
    with explained_memory_errors(config):
        backend = CudaBackend(program, read, config, max_model_len, places[0])
        backend.warm_up()
    return backend
