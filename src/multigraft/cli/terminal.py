"""Text on its way to and from a terminal."""

import itertools
import logging
import re
import sys
from collections.abc import Iterator
from io import TextIOWrapper
from typing import cast

from multigraft.errors import InvalidRequestError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_NOT_UTF8 = re.compile(r"[\x00\udc80-\udcff]")  # UTF-16 without a mark shows only by its zeros


def printable(text: str) -> str:
    """Spell out control characters, so that a model's output cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def error_line(error: Exception) -> str:
    return _one_line(f"error: {error}")


class LogFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return _one_line(f"{record.levelname.lower()}: {record.message}")


def read_lines() -> Iterator[str]:
    """The lines of standard input that are not blank. At a terminal, it asks for each."""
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
        if text := line.rstrip():
            yield text


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
