"""JSON that is made a piece at a time, so that a long response is never whole in memory."""

import json
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

_FEW_VALUES = 256

T = TypeVar("T")


class _IsLazyError(Exception):
    """The value holds an iterator."""


class RawJson:
    """A value whose JSON is made elsewhere, in pieces of ASCII."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self.pieces = pieces


def _default(value: object) -> list[int]:
    if isinstance(value, array):
        return value.tolist()
    raise _IsLazyError if isinstance(value, Iterator | RawJson) else TypeError(type(value).__name__)


# It writes ASCII, so that a lone surrogate in a text cannot fail the encoding.
_encode = json.JSONEncoder(separators=(",", ":"), default=_default).encode


def lazy_list(items: Iterator[T], num_values: int) -> Iterable[T]:
    """A list if the items hold few values, since that is written faster."""
    return [*items] if num_values <= _FEW_VALUES else items


def json_pieces(value: Any) -> Iterator[str]:
    """An array or an iterator stands for a list. An iterator is read as the pieces are."""
    if isinstance(value, RawJson):
        yield from value.pieces
        return
    if not isinstance(value, Iterator):
        try:
            whole = _encode(value)
        except _IsLazyError:
            pass
        else:
            yield whole
            return
    is_object = isinstance(value, dict)
    yield "{" if is_object else "["
    for index, item in enumerate(value):
        yield ("," if index else "") + (f"{_encode(item)}:" if is_object else "")
        yield from json_pieces(value[item] if is_object else item)
    yield "}" if is_object else "]"


def take(pieces: Iterator[str], size: int) -> tuple[bytes, bool]:
    """Join pieces until they pass `size`. Also return whether they have run out."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        if (size := size - len(piece)) < 0:
            break
    return "".join(taken).encode(), size >= 0
