"""Logprobs, which stay packed until a caller reads them as vLLM's lists of dicts."""

import struct
import weakref
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

_HEAD = struct.Struct("=dii")  # the position's own logprob, token and rank
# A position with fewer alternatives stays a dict once it is read. vLLM's default limit is 20.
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

    __slots__ = ("_data", "_lent", "_token_bytes", "kept")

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
        self.kept: Logprobs | None = None  # It is here so that a list and its slices share it.
        self._lent: weakref.ref[_WidePosition] | None = None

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
        if self.kept is not None:
            return self.kept
        data = self._token_bytes
        return {
            token: Logprob(value, rank, data(token).decode(errors="replace") if data else None)
            for token, (value, rank) in self.scores().items()
        }

    def read(self, keeps: bool) -> Logprobs:
        """The dict for a caller. All who hold one at the same time have the same."""
        if self.kept is not None:
            return self.kept
        position = self._lent() if self._lent else None
        if keeps:
            self.kept = position or self.unpacked()
            return self.kept
        if position is None:
            position = _WidePosition(self.unpacked())
            position.source, self._lent = self, weakref.ref(position)
        return position

    def items(self) -> ItemsView[int, Logprob]:
        return self.unpacked().items()

    def __getitem__(self, token: int) -> Logprob:
        return self.unpacked()[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self.scores() if self.kept is None else self.kept)

    def __len__(self) -> int:
        return len(self.scores() if self.kept is None else self.kept)

    def __repr__(self) -> str:
        return repr(self.unpacked())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.unpacked(),)


def _keeping(change: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "_WidePosition", /, *arguments: Any) -> Any:
        if self.source is not None:
            self.source.kept, self.source = self, None
        return change(self, *arguments)

    return method


class _WidePosition(dict[int, Logprob]):
    """A dict that is kept only once it changes, so that reading a result does not inflate it."""

    source: PackedLogprobs | None = None

    __setitem__, __delitem__ = _keeping(dict.__setitem__), _keeping(dict.__delitem__)
    update, __ior__ = _keeping(dict.update), _keeping(dict.__ior__)
    pop, popitem = _keeping(dict.pop), _keeping(dict.popitem)
    clear, setdefault = _keeping(dict.clear), _keeping(dict.setdefault)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({**self},)


class LogprobList(list[Any]):
    """A list that holds `PackedLogprobs`, and gives dicts.

    Native code that reads a list's items directly gets read-only mappings with the same contents.
    """

    __slots__ = ("_last_read",)

    def __init__(self, positions: Iterable[Any] = ()) -> None:
        super().__init__(positions)
        self._last_read: PackedLogprobs | None = None

    @classmethod
    def joined(cls, parts: Iterable[list[Any]]) -> "LogprobList":
        return cls(chain.from_iterable(map(packed, parts)))

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(index, slice):
            return LogprobList(item)
        if not isinstance(item, PackedLogprobs):
            return item
        # A second read in a row keeps the dict, since a loop may look up each token this way.
        position = item.read(keeps=item.width < _WIDE or item is self._last_read)
        if item.kept is None:
            self._last_read = item
        else:
            self[index] = position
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
