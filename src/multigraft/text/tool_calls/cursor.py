"""Lets a parser read a stream as if it were whole: a read yields until its result is certain."""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Read = Generator[None, None, T]
Write = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")
_WITHIN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_SCALAR = re.compile(r"[0-9+.Eaeflnrstu-]*")
_BETWEEN_STRINGS = re.compile(r"[ \t\r\n,:0-9+.Eaeflnrstu-]*")  # with true, false and null


class Cursor:
    """A cursor never goes back, so the work is linear however the text is cut."""

    def __init__(self) -> None:
        self._text, self._position, self._has_ended = "", 0, False
        self._taken: list[str] = []
        self._copy: Write | None = None

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._position = self._text[self._position :] + text, 0
        self._has_ended = is_last

    def taken(self) -> str:
        """What has been read since the last call."""
        pieces, self._taken = self._taken, []
        return "".join(pieces)

    def peek(self) -> Read[str]:
        """The next character, or nothing at the end."""
        while self._position == len(self._text) and not self._has_ended:
            yield
        return self._text[self._position : self._position + 1]

    def literal(self, wanted: str) -> Read[bool]:
        while (found := self._text[self._position : self._position + len(wanted)]) != wanted:
            if self._has_ended or not wanted.startswith(found):
                return False
            yield
        self._advance(len(wanted))
        return True

    def one_of(self, choices: Iterable[str]) -> Read[str]:
        """Read the first of them that comes next, if any does."""
        for choice in choices:
            if (yield from self.literal(choice)):
                return choice
        return ""

    def run(self, characters: re.Pattern[str] = _SPACE) -> Read[str]:
        """Read all that match `characters`, which is one class of characters with a star."""
        first = len(self._taken)
        while (yield from self.peek()):
            found = characters.match(self._text, self._position)
            self._advance(len(found[0]) if found else 0)
            if self._position < len(self._text):
                break
        return "".join(self._taken[first:])

    def copying(self, read: Read[T], write: Write) -> Read[T]:
        """Run `read`, and write what it reads as it goes."""
        self._copy = write
        result = yield from read
        self._copy = None
        return result

    def until(self, markers: tuple[str, ...]) -> Read[None]:
        """Read up to the first marker or the end. The marker stays unread."""
        any_marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while not (found := any_marker.search(self._text, self._position)) and not self._has_ended:
            end = min(map(self._partial_start, markers), default=len(self._text))
            self._advance(end - self._position)
            yield
        self._advance((found.start() if found else len(self._text)) - self._position)

    def copy_until(self, markers: tuple[str, ...], write: Write) -> Read[None]:
        """Write what was taken, and all that `until` reads."""
        write(self.taken())
        for _ in self.until(markers):
            write(self.taken())
            yield
        write(self.taken())

    def json_value(self) -> Read[str]:
        """A value up to its last character, or nothing once it cannot be JSON."""
        if (yield from self.peek()) not in '{["':
            return (yield from self.run(_SCALAR))
        first, depth = len(self._taken), 0
        while (found := (yield from self.peek())) and found in '{[]}"':
            self._advance(1)
            if found == '"' and not (yield from self._rest_of_string()):
                break
            if not (depth := depth + (found in "{[") - (found in "]}")):
                return "".join(self._taken[first:])
            yield from self.run(_BETWEEN_STRINGS)
        return ""

    def _rest_of_string(self) -> Read[bool]:
        yield from self.run(_WITHIN_STRING)
        while (yield from self.literal("\\")):
            self._advance(len((yield from self.peek())))
            yield from self.run(_WITHIN_STRING)
        return (yield from self.literal('"'))

    def _advance(self, count: int) -> None:
        self._taken.append(self._text[self._position : self._position + count])
        self._position += count
        if self._copy:
            self._copy(self._taken[-1])

    def _partial_start(self, marker: str) -> int:
        end = len(self._text)
        starts = range(max(self._position, end - len(marker) + 1), end)
        return next((start for start in starts if marker.startswith(self._text[start:])), end)
