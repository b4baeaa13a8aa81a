"""The fixed places where a step's tables arrive on the device, so that graphs can read them."""

from collections import deque
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.steps.tables import Table

Views = Callable[[str], Tensor]  # a replay needs none, so each is made when it is asked for


class Staging:
    def __init__(self, device: Device, size: int) -> None:
        self._device, self._buffer = device, device.empty(size, dtype=torch.int32)
        # The host fills one pinned buffer while the other's copy may still wait in the stream.
        pinned = (device.pinned(size, torch.int32) for _ in range(2))
        self._ring = deque((each, each.numpy(), device.fence()) for each in pinned)

    def upload(self, sections: Mapping[str, Table]) -> Views:
        """Upload the sections in order, in one copy. One that does not fit waits for the device."""
        pinned, host, copied = self._ring[0]
        copied()
        buffer, spans, own, end = self._buffer, dict[str, slice](), dict[str, Tensor](), 0
        for name, values in sections.items():
            if (stop := end + len(values)) > len(host):
                own[name] = self._device.tensor(values, torch.int32)
                continue
            spans[name] = slice(end, stop)
            host[end:stop] = values
            end = (stop + 3) // 4 * 4  # Kernels are compiled for tables that start on 16 bytes.
        buffer[:end].copy_(pinned[:end], non_blocking=True)
        self._ring[0] = pinned, host, self._device.fence()
        self._ring.rotate()
        return lambda name: own[name] if name in own else buffer[spans[name]]
