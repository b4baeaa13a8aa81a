"""A tower that finds no memory fails the image's request, and no other."""

from collections.abc import Callable
from typing import TypeVar

import torch

from multigraft.backends.cuda.device import Device
from multigraft.errors import GenerationError

T = TypeVar("T")
ADVICE = "lower gpu_memory_utilization, or kv_cache_memory_bytes if it is set, to leave more"


def on_device(device: Device, function: Callable[[], T]) -> T:
    try:
        with device.current():
            return function()
    except torch.OutOfMemoryError:
        pass
    except Exception:
        device.raise_if_lost()
        raise
    # Raised out here, the error does not hold the failed call's tensors.
    raise GenerationError(f"there is not enough GPU memory for the vision tower; {ADVICE}")
