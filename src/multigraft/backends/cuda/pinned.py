"""Pinned host memory, which is used again and never freed.

PyTorch records a CUDA event when it frees a pinned tensor. After a fault on the GPU, or in a forked
child, that throws in a destructor and aborts the process. PyTorch would only cache the memory.
"""

import ctypes
from collections import defaultdict
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
_LEAST_BYTES = 1 << 16


def keep_forever(value: T) -> T:
    """A module's global would not do, since Python destroys those at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def buffer_size(num_bytes: int) -> int:
    """Sizes are few, so that most uses share buffers, since pinning memory is slow."""
    return 1 << (max(num_bytes, _LEAST_BYTES) - 1).bit_length()


class PinnedPool:
    """Buffers of bytes, in powers of two. Any thread or finalizer may take or give one."""

    def __init__(self) -> None:
        self._spare = defaultdict[int, list[Tensor]](list)

    def take(self, num_bytes: int) -> Tensor:
        size = buffer_size(num_bytes)
        try:
            return self._spare[size].pop()
        except IndexError:
            return keep_forever(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True))

    def give(self, buffer: Tensor) -> None:
        """No copy to or from `buffer` may be pending."""
        self._spare[len(buffer)].append(buffer)


POOL = PinnedPool()
