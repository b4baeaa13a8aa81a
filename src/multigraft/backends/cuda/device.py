"""Everything that differs between a GPU and the CPU on which Triton interprets the kernels."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multigraft.backends.cuda.capture import CAPTURE_LOCK, GraphPool, streams_of
from multigraft.backends.cuda.kernels import card
from multigraft.backends.cuda.pinned import POOL, buffer_size, keep_forever
from multigraft.backends.interface import DeviceLostError

_INTERPRETED_CORES, _INTERPRETED_BYTES = 4, 1 << 30


def host_tensor(array: NDArray[Any]) -> Tensor:
    array = np.require(array, requirements=("C", "W"))
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class Device:
    def __init__(self, torch_device: torch.device, dtype: torch.dtype) -> None:
        self.torch_device, self.dtype, self.is_gpu = (
            torch_device,
            dtype,
            torch_device.type == "cuda",
        )
        self.capability = card.capability(torch_device)
        self.num_cores = _INTERPRETED_CORES
        if self.is_gpu:
            self.num_cores = torch.cuda.get_device_properties(torch_device).multi_processor_count
            self._graphs = GraphPool(torch_device)
        self._pinned: list[Tensor] = []  # from the pool, until `release`
        self._spare_for_fetches: dict[int, list[Tensor]] = {}
        self._spare_events: list[torch.cuda.Event] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        """Use this device and its default stream, whatever the calling thread had set in PyTorch.

        Triton launches on the thread's device, and CUDA makes a context on any that is touched.
        """
        with ExitStack() as stack:
            # No other thread could write to a tensor that was made in inference mode.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.autocast(self.torch_device.type, enabled=False))
            if self.is_gpu:
                stack.enter_context(torch.cuda.device(self.torch_device))
                stack.enter_context(torch.cuda.stream(torch.cuda.default_stream()))
            yield

    def tensor(self, array: NDArray[Any], dtype: torch.dtype | None = None) -> Tensor:
        return host_tensor(array).to(self.torch_device, copy=True).to(dtype or self.dtype)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.torch_device)

    def pinned(self, size: int, dtype: torch.dtype) -> Tensor:
        """A host buffer that is held until `release`, so not one for each step."""
        if not self.is_gpu:
            return torch.empty(size, dtype=dtype)
        self._pinned.append(buffer := POOL.take(size * dtype.itemsize))
        return buffer.view(dtype)[:size]

    def gemm_float32(self, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
        """x W' in float32, without a rounding on the way."""
        if self.is_gpu and self.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32, out=out)
        return torch.mm(x.float(), weight.T.float(), out=out)

    def load(self, num_bytes: int, fill: Callable[[Tensor], object]) -> Tensor:
        """Copy the bytes that `fill` writes to the device, while steps run, and wait for that."""
        if not self.is_gpu:
            fill(memory := self.empty(num_bytes, dtype=torch.uint8))
            return memory
        buffer, stream = POOL.take(num_bytes), streams_of(self.torch_device).copy
        try:
            fill(buffer[:num_bytes])
            with torch.cuda.stream(stream):
                memory = self.empty(num_bytes, dtype=torch.uint8)
                # A step that was launched ahead may still read a dropped adapter in this memory.
                # With `record_stream` instead, dropping one after a fault would abort the process.
                stream.wait_stream(torch.cuda.default_stream())
                return memory.copy_(buffer[:num_bytes])
        finally:
            POOL.give(buffer)

    def fetch(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Start a copy to the host. The returned function waits for it, and not for later work."""
        size = buffer_size(tensor.nbytes)
        spare = self._spare_for_fetches.setdefault(size, [])
        buffer = spare.pop() if spare else self.pinned(size, torch.uint8)
        copy = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        copy.copy_(tensor, non_blocking=True)
        done = self.fence()

        def wait() -> NDArray[Any]:
            done()
            return copy.numpy().copy()

        # If nobody waited, the next copy to this buffer still comes after this one in the stream.
        weakref.finalize(wait, spare.append, buffer).atexit = False
        return wait

    def fence(self) -> Callable[[], object]:
        """The returned function waits for the work launched so far, and not for later work."""
        if not self.is_gpu:
            return lambda: None
        if not self._spare_events:
            # An event's destructor selects its device. In a forked child that aborts the process.
            self._spare_events.append(keep_forever(torch.cuda.Event()))
        event = self._spare_events.pop()
        torch.cuda.current_stream().record_event(event)
        wait = partial(event.synchronize)
        weakref.finalize(wait, self._spare_events.append, event).atexit = False
        return wait

    def capture(self, function: Callable[[], object]) -> Callable[[], object]:
        """Capture `function` in a CUDA graph, and return what replays it.

        A capture may not compile or load anything, so the function first runs once.
        A device's graphs share their memory: results must go to tensors that were made before.
        """
        if not self.is_gpu:
            return function  # Like a graph, this sees no change except in tensors' contents.
        function()
        return self._graphs.capture(function)

    @contextmanager
    def overlapped(self, launch: Callable[[], None]) -> Iterator[None]:
        """In a CUDA graph, overlap `launch` with the body. In eager mode that costs too much."""
        if not (self.is_gpu and torch.cuda.is_current_stream_capturing()):
            launch()
            yield
            return
        side = streams_of(self.torch_device).side
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):
                launch()
            yield
        finally:
            # A capture with a stream left out cannot end, and then PyTorch can start no other.
            torch.cuda.current_stream().wait_stream(side)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        if not self.is_gpu:
            return _INTERPRETED_BYTES, _INTERPRETED_BYTES
        self.empty_cache()
        return torch.cuda.mem_get_info(self.torch_device)

    def peak_bytes(self, function: Callable[[], object]) -> int:
        """The most memory that `function` takes at a time."""
        if not self.is_gpu:
            return 0
        self.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        before = torch.cuda.memory_reserved(self.torch_device)
        function()
        return torch.cuda.max_memory_reserved(self.torch_device) - before

    def check(self) -> None:
        """Raises if the device is lost: after a fault, every call to it fails."""
        if self.is_gpu:
            torch.cuda.default_stream(self.torch_device).synchronize()

    def raise_if_lost(self) -> None:
        try:
            with self.current():
                self.check()
        except RuntimeError as error:
            raise DeviceLostError(f"the GPU is lost: {str(error).splitlines()[0]}") from error

    def empty_cache(self) -> None:
        if self.is_gpu:
            with CAPTURE_LOCK:
                torch.cuda.empty_cache()

    def release(self) -> None:
        """Wait for the last step, and give up graphs and pinned buffers. Raises as `check` does."""
        if self.is_gpu:
            self.check()
            self._graphs.destroy()
            while self._pinned:
                POOL.give(self._pinned.pop())
