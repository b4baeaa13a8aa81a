"""Text on its way to and from a terminal."""

import itertools
import re
import sys
from collections.abc import Iterator
from io import TextIOWrapper
from typing import cast

from multigraft.errors import InvalidRequestError
from multigraft.utils.escaping import escape, one_line

_NOT_UTF8 = re.compile(r"[\x00\udc80-\udcff]")  # UTF-16 without a mark shows only by its zeros


def printable(text: str) -> str:
    """Spell out control characters, so that a model's output cannot drive the terminal."""
    return escape(text, is_prose=True)


def error_line(error: Exception) -> str:
    return one_line(f"error: {error}")


def read_lines(keeps_blank: bool = False) -> Iterator[str]:
    """Yield the lines of standard input, with a prompt at a terminal."""
    stdin = cast(TextIOWrapper, sys.stdin)
    stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    for number in itertools.count(1):
        if stdin.isatty():
            print("> ", end="", flush=True)
        if not (line := stdin.readline()):
            return
        if odd := _NOT_UTF8.search(line):
            raise InvalidRequestError(
                f"line {number} of standard input has the byte {ord(odd[0]) % 256:#04x}; "
                "expected plain text in UTF-8"
            )
        if (text := line.rstrip()) or keeps_blank:
            yield text
