"""Everything that differs between a GPU and the CPU on which Triton interprets the kernels."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multigraft.backends.cuda.kernels import card

Sections = Mapping[str, NDArray[np.int32]]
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
            self._copy_stream, self._side_stream, self._capture_stream = (
                torch.cuda.Stream(torch_device) for _ in range(3)
            )
            self._pool = torch.cuda.graph_pool_handle()

    def current(self) -> AbstractContextManager[Any]:
        """Triton launches on the calling thread's device."""
        return torch.cuda.device(self.torch_device) if self.is_gpu else nullcontext()

    def tensor(self, array: NDArray[Any], dtype: torch.dtype | None = None) -> Tensor:
        return host_tensor(array).to(self.torch_device, copy=True).to(dtype or self.dtype)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.torch_device)

    def pinned(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, pin_memory=self.is_gpu)

    def gemm_float32(self, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
        """x W' in float32, without a rounding on the way."""
        if self.is_gpu and self.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32, out=out)
        return torch.mm(x.float(), weight.T.float(), out=out)

    def load(self, pinned: Tensor) -> Tensor:
        """Copy to the device while a step runs, and wait for the copy alone."""
        if not self.is_gpu:
            return pinned
        with torch.cuda.stream(self._copy_stream):
            copy = pinned.to(self.torch_device, non_blocking=True)
        self._copy_stream.synchronize()
        # A step that was launched ahead may still read the copy after its last reference is gone.
        copy.record_stream(torch.cuda.default_stream(self.torch_device))
        return copy

    def fetch(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Start a copy to the host. The returned function waits for it, and not for later work."""
        copy = tensor.to("cpu", non_blocking=True)
        done = self.fence()

        def wait() -> NDArray[Any]:
            done()
            return copy.numpy()

        return wait

    def fence(self) -> Callable[[], object]:
        """The returned function waits for the work launched so far, and not for later work."""
        if not self.is_gpu:
            return lambda: None
        return torch.cuda.current_stream().record_event().synchronize

    def capture(self, function: Callable[[], object], warm_up: bool = True) -> Callable[[], object]:
        """Capture `function` in a CUDA graph, and return what replays it.

        A capture may not compile or load anything, so with `warm_up` the function first runs once.
        A device's graphs share their memory: results must go to tensors that were made before.
        """
        if not self.is_gpu:
            return function  # Like a graph, this sees no change except in tensors' contents.
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        stream.wait_stream(torch.cuda.current_stream())
        if warm_up:
            with torch.cuda.stream(stream):
                function()
        # Loader threads may use the device meanwhile.
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            function()
        return graph.replay

    @contextmanager
    def overlapped(self, launch: Callable[[], None]) -> Iterator[None]:
        """In a CUDA graph, overlap `launch` with the body. In eager mode that costs too much."""
        if not (self.is_gpu and torch.cuda.is_current_stream_capturing()):
            launch()
            yield
            return
        self._side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side_stream):
            launch()
        yield
        torch.cuda.current_stream().wait_stream(self._side_stream)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        if not self.is_gpu:
            return _INTERPRETED_BYTES, _INTERPRETED_BYTES
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.torch_device)

    def peak_bytes(self, function: Callable[[], object]) -> int:
        """The most memory that `function` takes at a time."""
        if not self.is_gpu:
            return 0
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        before = torch.cuda.memory_reserved(self.torch_device)
        function()
        return torch.cuda.max_memory_reserved(self.torch_device) - before

    def check(self) -> None:
        """Raises if the device is lost: after a fault, every call to it fails."""
        if self.is_gpu:
            torch.cuda.current_stream(self.torch_device).synchronize()


class Staging:
    """The fixed place on the device where a step's tables arrive, so that graphs can read them."""

    def __init__(self, device: Device, size: int) -> None:
        self._device, self._buffer = device, device.empty(size, dtype=torch.int32)

    def upload(self, sections: Sections) -> dict[str, Tensor]:
        """Upload the sections in order, in one copy. A section that does not fit gets its own."""
        starts, end = {}, 0
        for name, values in sections.items():
            # Kernels are compiled for tables that start on 16 bytes.
            size = (len(values) + 3) // 4 * 4
            if end + size <= len(self._buffer):
                starts[name], end = end, end + size
        pinned = self._device.pinned(end, torch.int32)
        host, views = pinned.numpy(), {}
        for name, values in sections.items():
            if (start := starts.get(name)) is None:
                views[name] = self._device.tensor(values, torch.int32)
            else:
                host[start : start + len(values)] = values
                views[name] = self._buffer[start : start + len(values)]
        self._buffer[:end].copy_(pinned, non_blocking=True)
        return views
