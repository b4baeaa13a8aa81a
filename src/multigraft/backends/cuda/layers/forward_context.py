"""The state of one half of a forward pass: its metadata, cache and activations."""

from collections.abc import Callable

from torch import Tensor

from multigraft.backends.cuda.kernels.recurrent import StateTables
from multigraft.backends.cuda.steps.metadata import DeviceMetadata
from multigraft.model.operands import Buffer, Columns

Cache = dict[int, Tensor]  # blocks of KV or slots of state, by the index of the op that writes them
Reduce = Callable[[Tensor], object]  # sums in place over the ranks


class ForwardContext:
    """A residual add is deferred until its buffer is read, so that a norm can fuse the add."""

    def __init__(self, metadata: DeviceMetadata, cache: Cache, logits: Tensor | None) -> None:
        self.metadata, self.cache, self.logits = metadata, cache, logits
        self.tokens, self.positions = metadata.tokens, metadata.positions
        self.lora, self.attention = metadata.lora, metadata.attention
        self._values: dict[Buffer, Tensor] = {}
        self._addends: dict[Buffer, Tensor] = {}

    @property
    def state(self) -> StateTables:
        assert self.metadata.state is not None
        return self.metadata.state

    def __getitem__(self, buffer: Buffer) -> Tensor:
        values, addend = self.take_sum(buffer)
        return values if addend is None else values.add_(addend)

    def __setitem__(self, buffer: Buffer, values: Tensor) -> None:
        self._values[buffer] = values
        self._addends.pop(buffer, None)

    def columns(self, part: Columns) -> Tensor:
        return self[part.buffer][:, part.start : part.start + part.width]

    def put(self, buffer: Buffer, values: Tensor, accumulate: bool) -> None:
        if accumulate:
            self[buffer] = self[buffer]
            self._addends[buffer] = values
        else:
            self[buffer] = values

    def take_sum(self, buffer: Buffer) -> tuple[Tensor, Tensor | None]:
        """Return the buffer, and the deferred addend that the caller must add in place."""
        return self._values[buffer], self._addends.pop(buffer, None)


Bound = Callable[[ForwardContext], None]  # an op with its weights
