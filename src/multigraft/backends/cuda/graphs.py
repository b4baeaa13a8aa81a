"""CUDA graphs that decode or verify drafts: one for each size, with adapters and without."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.forward_context import Cache
from multigraft.backends.cuda.metadata import HostMetadata
from multigraft.backends.cuda.model import CudaModel

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def graph_sizes(max_rows: int) -> list[int]:
    most = min(max_rows, _SIZES[-1])
    return [*(size for size in _SIZES if size < most), most] if most else []


class CudaGraphs:
    """Each graph reads its metadata from the `Staging` buffer, and writes to the same `logits`."""

    def __init__(self, device: Device, model: CudaModel, cache: Cache, logits: Tensor) -> None:
        self._device, self._model, self._cache, self.logits = device, model, cache, logits
        self._replays: dict[tuple[int, bool], Callable[[], object]] = {}
        if device.is_gpu:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def run(self, metadata: HostMetadata, views: Mapping[str, Tensor]) -> Tensor:
        key = metadata.graph_size, metadata.has_adapters
        if key not in self._replays:
            self._replays[key] = self._capture(metadata, views)
        self._replays[key]()
        return self.logits

    def _capture(self, metadata: HostMetadata, views: Mapping[str, Tensor]) -> Callable[[], object]:
        model, cache, logits = self._model, self._cache, self.logits[: metadata.graph_size]

        def forward() -> None:
            model.forward(metadata.on_device(views), cache, logits)

        if not self._device.is_gpu:
            return forward  # Like a graph, this sees no change except in the tables' contents.
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward()  # A capture may not compile or load anything.
        # Loader threads may use the device meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            forward()
        return graph.replay
