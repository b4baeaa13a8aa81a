"""Make the back end that the options ask for. No other back end is imported."""

import ctypes
import logging
import os
from importlib.util import find_spec

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.interface import Backend
from multigraft.errors import InvalidRequestError, ModelError
from multigraft.model.model import Model
from multigraft.utils import checks

logger = logging.getLogger("multigraft")


def choose_device(config: EngineConfig) -> str:
    return "cuda" if _uses_cuda(config) else "cpu"


def make_backend(model: Model, config: EngineConfig, max_model_len: int) -> Backend:
    if _uses_cuda(config):
        from multigraft.backends.cuda.start import start

        return start(model.program, model.read, config, max_model_len, model.quantized)

    from multigraft.backends.cpu.backend import CpuBackend

    if config.tensor_parallel_size > 1:
        wanted = "1, because this engine runs on the CPU"
        raise checks.refuse("tensor_parallel_size", config.tensor_parallel_size, wanted)
    try:
        return CpuBackend(
            model.program, model.read, config, max_model_len, model.quantized, model.vision
        )
    except MemoryError as error:
        raise ModelError(
            f"there is not enough memory for {config.model} and its cache; "
            "lower kv_cache_memory_bytes, or use a smaller model"
        ) from error


def _uses_cuda(config: EngineConfig) -> bool:
    # The driver is looked for first, since importing PyTorch takes seconds.
    if config.device == "cpu" or (config.device == "auto" and not _may_have_gpu()):
        return False
    if obstacle := _obstacle(config.tensor_parallel_size):
        if config.device == "cuda":
            raise InvalidRequestError(f"device is 'cuda', but {obstacle}; or use device='cpu'")
        logger.warning("Using the CPU, because %s.", obstacle)
        return False
    return True


def _may_have_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _obstacle(num_gpus: int) -> str | None:
    if not (find_spec("torch") and find_spec("triton")):
        return "PyTorch or Triton is missing; install them with: pip install 'multigraft[cuda]'"
    from multigraft.backends.cuda.start import obstacle

    return obstacle(num_gpus)
