"""Spell out the characters with which a text could drive a terminal or disguise itself."""

import logging
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

_BEYOND_PLAIN = re.compile(r"[^ -~]")
# Controls, invisible format characters, lone surrogates, and line and paragraph separators.
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
# Persian, Hindi and emoji are spelled with format characters, so prose loses only these: the ones
# that reorder the text after them.
_UNSAFE_IN_PROSE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]"
)
_MISLEADING_SPACE = re.compile(r" (?= |\w+=)")


def escape(text: str, *, is_prose: bool = False) -> str:
    """Return a name or a message as one line for a log, a label, a header or the terminal.

    Prose, such as a model's output, keeps its newlines, tabs and joiners.
    """
    return (_UNSAFE_IN_PROSE if is_prose else _BEYOND_PLAIN).sub(_spelled, text)


def one_line(message: str) -> str:
    return escape(" ".join(message.split()))


def quoted(text: str) -> str:
    """A Python literal, in which no word looks like a field and a run of spaces survives."""
    return _MISLEADING_SPACE.sub(r"\\x20", ascii(text))


def log_fields(fields: Mapping[str, object], bare: Collection[str] = ()) -> str:
    """Write " name=value" for each. Only numbers, and the fields named in `bare`, lack quotes."""

    def written(value: object) -> str:
        if isinstance(value, list):
            return ",".join(map(written, value))
        return str(value) if isinstance(value, int | float) else quoted(str(value))

    return "".join(f" {k}={v if k in bare else written(v)}" for k, v in fields.items())


class LogFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(f"{record.levelname.lower()}: {record.message}")

    def formatException(self, ei: Any) -> str:
        return "\n".join(map(escape, super().formatException(ei).split("\n")))


def _spelled(match: re.Match[str]) -> str:
    is_unsafe = unicodedata.category(match[0]) in _UNSAFE_CATEGORIES
    return ascii(match[0])[1:-1] if is_unsafe else match[0]
