"""The state of one forward pass: its metadata, KV cache and activations."""

import torch
from torch import Tensor

from multigraft.backends.cuda.metadata import DeviceMetadata
from multigraft.model.operands import Buffer


class ForwardContext:
    """A residual add is deferred until its buffer is read, so that a norm can fuse the add."""

    def __init__(
        self, metadata: DeviceMetadata, cache: list[Tensor], logits: Tensor | None
    ) -> None:
        self.metadata, self.cache, self.logits = metadata, cache, logits
        self.lora = metadata.lora
        self.finite: Tensor | None = None  # for each row, if some were dropped
        self._values: dict[str, Tensor] = {}
        self._addends: dict[str, Tensor] = {}

    def __getitem__(self, buffer: Buffer) -> Tensor:
        values, addend = self.take_sum(buffer)
        return values if addend is None else values.add_(addend)

    def __setitem__(self, buffer: Buffer, values: Tensor) -> None:
        self._values[buffer.name] = values
        self._addends.pop(buffer.name, None)

    def put(self, buffer: Buffer, values: Tensor, accumulate: bool) -> None:
        if accumulate:
            self[buffer] = self[buffer]
            self._addends[buffer.name] = values
        else:
            self[buffer] = values

    def take_sum(self, buffer: Buffer) -> tuple[Tensor, Tensor | None]:
        """Return the buffer, and the deferred addend that the caller must add in place."""
        return self._values[buffer.name], self._addends.pop(buffer.name, None)

    def select(self, buffers: tuple[Buffer, ...]) -> None:
        if (rows := self.metadata.selected) is None:
            return
        kept = {buffer.name: self[buffer] for buffer in buffers}
        sums = [values.sum(1, dtype=torch.float32) for values in kept.values()]
        self.finite = torch.stack(sums).isfinite().all(0)
        self._values = {name: values[rows] for name, values in kept.items()}
        self.lora = self.metadata.selected_lora
