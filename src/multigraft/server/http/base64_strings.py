"""Takes images' base64 out of JSON before that is parsed, and puts it back during the parse.

Parsing holds the GIL from start to end, which for a few photos would pause every stream. Here they
are read a piece at a time, and what is left to count and parse is as small as a chat without them.
"""

import json
import re
import secrets
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

_LEAST_BYTES, _PIECE_BYTES = 1 << 12, 1 << 19
_START = re.compile(
    rb'"(?:url|image_url|image|data|bytes)"\s{0,9}:\s{0,9}"(?=[^"]{%d})' % _LEAST_BYTES
)
_ALPHABET = f"{string.ascii_letters}{string.digits}+/=-_:;,. ".encode()
# PHP escapes slashes, .NET and Gson escape signs, and MIME's base64 has line breaks.
_ESCAPES = [
    (escape.encode(), json.loads(f'"{escape}"').encode())
    for escape in (r"\/", r"\n", r"\r", r"\u002B", r"\u002b", r"\u003D", r"\u003d")
]


class Base64Strings(NamedTuple):
    """In the rest of the JSON, each stands as a number that no client could have guessed."""

    strings: Sequence[str] = ()
    prefix: str = ""  # of those numbers, which end with an index

    @property
    def size(self) -> int:
        return sum(map(len, self.strings))

    def loads(self, rest: bytes | str) -> Any:
        if not self.strings:
            return json.loads(rest)
        unused = {f"{self.prefix}{index}": each for index, each in enumerate(self.strings)}
        value = json.loads(rest, parse_float=lambda text: unused.pop(text, None) or float(text))
        if unused:
            raise json.JSONDecodeError("A string lacks a quote", "", 0)
        return value


def split_base64(data: bytes, max_rest: int) -> tuple[bytes, Base64Strings] | None:
    """The JSON without those strings, and them. None if the former is over `max_rest` bytes."""
    prefix, view = f"0.{10**24 + secrets.randbelow(10**24)}", memoryview(data)
    rest: list[bytes | memoryview] = []
    strings: list[str] = []
    kept_from = at = num_taken = 0
    while at < len(data) and at - num_taken <= max_rest:
        found = _START.search(data, at, at + _PIECE_BYTES + 2 * _LEAST_BYTES)
        if not found:
            at += _PIECE_BYTES
        elif (at := data.find(b'"', found.end())) < 0:
            break
        elif text := _plain_string(data, found.end(), at):
            rest += view[kept_from : found.end() - 1], f"{prefix}{len(strings)}".encode()
            strings.append(text)
            num_taken += at - found.end()
            kept_from = at + 1
    if len(data) - num_taken > max_rest:
        return None
    return b"".join([*rest, view[kept_from:]]) if rest else data, Base64Strings(strings, prefix)


def _plain_string(data: bytes, start: int, end: int) -> str | None:
    pieces = []
    while start < end:
        stop = min(start + _PIECE_BYTES, end)
        if stop < end and (escape_at := data.rfind(b"\\", stop - 5, stop)) >= 0:
            stop = escape_at
        piece, start = data[start:stop], stop
        if others := piece.translate(None, _ALPHABET):
            for escape, character in _ESCAPES:
                piece = piece.replace(escape, character)
            if others.strip(b"\\") or b"\\" in piece:
                return None
        pieces.append(piece.decode("ascii"))
    return "".join(pieces)
