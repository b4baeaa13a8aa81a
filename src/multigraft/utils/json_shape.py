"""Bounds on JSON that are checked before it is parsed, because parsing holds the GIL."""

import numpy as np

MAX_NESTING = 128
MAX_VALUES = 2**21
MAX_PARTS = 2**18  # arrays, objects and keys, which cost several times what a number does

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))


class JsonTooLargeError(ValueError):
    """The message goes on from the name of the text, as in "is over the limit"."""


class JsonTooDeepError(JsonTooLargeError):
    pass


class JsonShape:
    """Counts the texts of one request, which share the limits."""

    def __init__(self) -> None:
        self.num_values = self.num_parts = 0

    def add(self, text: bytes | str) -> None:
        """Bytes are in UTF-8."""
        data = text.encode(errors="replace") if isinstance(text, str) else text
        unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
        quotes = marks == ord('"')
        marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
        opens = (marks == ord("[")) | (marks == ord("{"))
        closes = (marks == ord("]")) | (marks == ord("}"))
        num_opens = int(np.count_nonzero(opens))
        self.num_values += num_opens + int(np.count_nonzero(marks == ord(",")))
        self.num_parts += num_opens + int(np.count_nonzero(marks == ord(":")))
        for count, limit, unit in (
            (self.num_values, MAX_VALUES, "values"),
            (self.num_parts, MAX_PARTS, "arrays, objects and keys"),
        ):
            if count > limit:
                raise JsonTooLargeError(f"is over the limit of {limit:,} {unit}")
        if num_opens > MAX_NESTING:
            steps = np.where(opens[opens | closes], np.int8(1), np.int8(-1))
            if steps.cumsum(dtype=np.int32).max() > MAX_NESTING:
                raise JsonTooDeepError(f"nests past the limit of {MAX_NESTING} levels")
