"""Logprobs, which stay packed until a caller reads them as vLLM's lists of dicts."""

import struct
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

_HEAD = struct.Struct("=dii")  # the position's own logprob, token and rank
# A list keeps the dicts of narrower positions once they are read. vLLM's default limit is 20.
_WIDE = 32


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]  # of one position: its own token first, then the likeliest
TokenBytes = Callable[[int], bytes]


class PackedLogprobs(Mapping[int, Logprob]):
    """One position, in 8 bytes for each token, where a dict would take 200."""

    __slots__ = ("_data", "_token_bytes")

    def __init__(
        self,
        token: int,
        scores: tuple[float, int, Sequence[int], Sequence[float]],
        token_bytes: TokenBytes | None,
    ) -> None:
        value, rank, tokens, values = scores
        layout = f"{_HEAD.format}{len(tokens)}i{len(tokens)}f"
        self._data = struct.pack(layout, value, token, rank, *tokens, *values)
        self._token_bytes = token_bytes

    @property
    def width(self) -> int:
        """The number of likeliest tokens."""
        return (len(self._data) - _HEAD.size) // 8

    @property
    def value(self) -> float:
        """The logprob of the position's own token."""
        return float(_HEAD.unpack_from(self._data)[0])

    def scores(self) -> dict[int, tuple[float, int]]:
        """Each token's logprob and rank."""
        value, token, rank = _HEAD.unpack_from(self._data)
        rest, width = memoryview(self._data)[_HEAD.size :], self.width
        ranked = zip(rest.cast("f")[width:], count(1))
        scores = {token: (value, rank)}
        scores.update(zip(rest.cast("i")[:width], ranked, strict=True))
        return scores

    def unpacked(self) -> Logprobs:
        data = self._token_bytes
        return {
            token: Logprob(value, rank, data(token).decode(errors="replace") if data else None)
            for token, (value, rank) in self.scores().items()
        }

    def items(self) -> ItemsView[int, Logprob]:
        return self.unpacked().items()

    def __getitem__(self, token: int) -> Logprob:
        return self.unpacked()[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self.scores())

    def __len__(self) -> int:
        return len(self.scores())

    def __repr__(self) -> str:
        return repr(self.unpacked())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.unpacked(),)


class LogprobList(list[Any]):
    """A list that holds `PackedLogprobs`, and gives dicts.

    Native code that reads a list's items directly gets read-only mappings with the same contents.
    """

    __slots__ = ("_last_read",)
    _last_read: PackedLogprobs | None

    @classmethod
    def joined(cls, parts: Iterable[list[Any]]) -> "LogprobList":
        return cls(chain.from_iterable(map(packed, parts)))

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(index, slice):
            return LogprobList(item)
        if not isinstance(item, PackedLogprobs):
            return item
        position = item.unpacked()
        # A loop may look up each token of a wide position through the list.
        if item.width < _WIDE or item is getattr(self, "_last_read", None):
            self[index] = position
        self._last_read = item
        return position

    def __iter__(self) -> Iterator[Any]:
        for index, _ in enumerate(packed(self)):
            yield self[index]
        self._last_read = None

    def __reversed__(self) -> Iterator[Any]:
        return map(self.__getitem__, reversed(range(len(self))))

    def __add__(self, other: list[Any]) -> "LogprobList":
        return self.joined((self, other))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([*self],)

    def copy(self) -> "LogprobList":
        return self.joined((self,))

    def pop(self, index: Any = -1) -> Any:
        item = self[index]
        del self[index]
        return item


def packed(positions: list[Any]) -> Iterator[Any]:
    """The items as they are stored: `PackedLogprobs`, unless a caller has read them."""
    return list.__iter__(positions)
