"""Where each token of a completion begins in its text."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from multigraft.api.logprobs import PackedLogprobs


class PlacedToken(NamedTuple):
    token: int
    logprobs: PackedLogprobs | None
    offset: int


class Offsets:
    """One choice's offsets. A token waits for its text, which a stop string may yet cut."""

    def __init__(self, start: int) -> None:
        """`start` is the length of the echoed prompt."""
        self._start = self._length = start
        self._waiting: list[PlacedToken] = []

    def advance(self, text: str, tokens: Sequence[PlacedToken], is_last: bool) -> list[PlacedToken]:
        """Takes new text and tokens, and returns the tokens whose offsets are now certain."""
        self._length += len(text)
        waiting = self._waiting + [
            each._replace(offset=self._start + each.offset) for each in tokens
        ]
        if is_last:
            return [each._replace(offset=min(each.offset, self._length)) for each in waiting]
        count = bisect_right(waiting, self._length, key=lambda each: each.offset)
        self._waiting = waiting[count:]
        return waiting[:count]
