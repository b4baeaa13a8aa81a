"""The rows of JSON Lines, of a JSON array, or of indented objects one after another."""

import json
import re
from collections.abc import Iterator

from multigraft.tables.table import Row
from multigraft.utils import checks

_SPANS_LINES = re.compile(r"\s*(?:(\[)\s*[{\]]|\{ *\n)")
_BETWEEN = re.compile(r"[\s,]*")


def read_json(text: str) -> list[Row]:
    if opening := _SPANS_LINES.match(text):
        return [*_values(text, max(opening.end(1), 0))]
    # Files that were joined have a byte order mark in the middle.
    lines = (line.removeprefix("\ufeff").strip() for line in text.split("\n"))
    return [_line(number, line) for number, line in enumerate(lines, 1) if line]


def _line(number: int, text: str) -> Row:
    try:
        return _row(number, json.loads(text))
    except (ValueError, RecursionError) as error:
        return _unreadable(number, error)


def _values(text: str, start: int) -> Iterator[Row]:
    """`start` is past an array's bracket, or 0. Nothing can be read after a syntax error."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, start
    while gap := _BETWEEN.match(text, end):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        if len(text) == counted or (start and text[counted] == "]"):
            break
        try:
            value, end = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            yield _unreadable(getattr(error, "lineno", line), error)
            return
        yield _row(line, value)
    if start and text[counted:].rstrip() != "]":
        yield Row(line, {}, "the file does not end where its array does; expected one whole array")


def _row(line: int, value: object) -> Row:
    if isinstance(value, dict):
        return Row(line, value)
    return Row(line, {}, str(checks.refuse("the row", value, "a JSON object")))


def _unreadable(line: int, error: Exception) -> Row:
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg}: character {error.colno}"
        return Row(line, {}, f"it is not valid JSON ({cause}); expected a whole object")
    return Row(line, {}, "its JSON nests too deeply, or has thousands of digits; shorten it")
