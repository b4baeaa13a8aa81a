"""CUDA graphs that decode or verify drafts: one for each size, with adapters and without."""

from collections.abc import Callable, Mapping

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

        return self._device.capture(forward)
