"""Drafts what followed the same tokens before: in the prompt, this answer or an earlier one.

Tokens are held as a string, a character each, so the search is `str.rfind` and needs no index. It
reads 4 bytes a token, where attention reads thousands.
"""

import bisect
import math
from collections import abc
from typing import NamedTuple

import numpy as np

from multigraft.core.speculation.scopes import END

MAX_MATCH = 32
_PROMPT, _ANSWER, _EARLIER, _EDITED = range(4)  # where a match is; the last is just past an edit
_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 20, MAX_MATCH)  # at which a match's chance changes
_CHANCES = (  # that the next token follows the source, by the place and length of the match
    (0.0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.88, 0.93, 0.97),
    (0.0, 0.10, 0.2, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95),
    (0.0, 0.05, 0.1, 0.25, 0.4, 0.55, 0.65, 0.75, 0.85, 0.95),
    (0.3, 0.55, 0.75, 0.8, 0.85, 0.88, 0.9, 0.92, 0.94, 0.97),
)
_LOG_ODDS = [math.log((each or 0.01) / (1 - each)) for row in _CHANCES for each in row]
_CLASSES = [
    [place * len(row) + bisect.bisect(_LENGTHS, length) for length in range(MAX_MATCH + 1)]
    for place, row in enumerate(_CHANCES)
]
_SCOPE_RATE, _SEQUENCE_RATE = 0.1, 0.15  # of gradient descent on the log-odds
_TRUSTED = 8  # A match this long is followed without a search for a longer one.
_MIN_EARLIER = 3  # Earlier answers are long, so shorter matches in them are mostly chance.
_EARLIER_SLICE = 512
_MIN_BEFORE_EDIT, _MAX_EDIT = 4, 24


class Match(NamedTuple):
    place: int
    source: str
    end: int  # where the draft starts
    length: int


def as_text(tokens: abc.Sequence[int]) -> str:
    count = len(tokens)
    text: str = np.array(tokens, np.uint32).view(f"U{count}").item()
    return text.ljust(count, "\0")  # NumPy drops the zeros at the end.


class Lookup:
    """Follows one sequence. It learns from each match, whether or not a step verified it."""

    def __init__(
        self, prompt: str, record: dict[int, float], min_match: int, max_match: int
    ) -> None:
        self.record = record
        self.answer = prompt[-MAX_MATCH:]  # The prompt's end lets a first token match.
        self._prompt, self._num_read = prompt, len(prompt)
        self._min_match, self._max_match = min_match, min(max_match, MAX_MATCH)
        self._bias = 0.0  # this sequence's own record
        self._match: Match | None = None
        self._left: Match | None = None  # a long match that an edit has ended
        self._left_at = 0

    def read(self, tokens: abc.Sequence[int]) -> None:
        """Take the sequence's new tokens, and follow the match through them."""
        new = "".join(map(chr, tokens[self._num_read :]))
        start, self._num_read = len(self.answer), len(tokens)
        self.answer += new
        if not self._match:
            return
        place, source, end, length = self._match
        if place == _ANSWER:
            source = self.answer
        self._match = None
        for index, token in enumerate(new):
            if end == len(source):
                return
            self._learn(_CLASSES[place][length], is_right := token == source[end])
            if not is_right:
                if length >= _MIN_BEFORE_EDIT and place != _ANSWER:
                    self._left, self._left_at = Match(_EDITED, source, end, 0), start + index
                return
            end, length = end + 1, min(length + 1, self._max_match)
        if end < len(source):
            self._match = Match(place, source, end, length)

    def search(self, earlier: str) -> int:
        """Find the likeliest match, and return the number of tokens that were searched."""
        best, answer = self._match, self.answer
        if best and best.length >= _TRUSTED:
            return 0
        suffix = answer[-self._max_match :]
        if self._left and (edited := self._past_edit(self._left, suffix)):
            best = self._likelier(best, edited)
        least = max(self._min_match, best.length + 1 if best else 1)
        for place, source in (_PROMPT, self._prompt), (_ANSWER, answer), (_EARLIER, earlier):
            if place == _EARLIER:
                least = max(least, _MIN_EARLIER)
            end, length = _longest(source, suffix, least)
            if length:
                if place == _EARLIER:  # A slice, so that no sequence keeps evicted answers alive.
                    source, end = source[end : end + _EARLIER_SLICE].partition(END)[0], 0
                if source:
                    best, least = self._likelier(best, Match(place, source, end, length)), length
        self._match = best
        return len(self._prompt) + len(answer) + len(earlier)

    def draft(self, limit: int, least_chance: float) -> tuple[list[int], list[float]]:
        """Tokens, and for each the chance that it and all before it are right."""
        if not self._match:
            return [], []
        place, source, end, length = self._match
        text = source[end : end + limit]
        if place == _ANSWER:  # A match that runs into its own draft is a loop.
            text = (text * (limit // len(text) + 1))[:limit]
        chances, chance, classes = [], 1.0, _CLASSES[place]
        for index in range(length, length + len(text)):
            if index == length or index <= self._max_match:
                each = self._chance(classes[index])
            if (chance := chance * each) < least_chance:
                break
            chances.append(chance)
        return list(map(ord, text[: len(chances)])), chances

    def _past_edit(self, left: Match, suffix: str) -> Match | None:
        """Where the source goes on after a few tokens were replaced, inserted or left out."""
        source, start, since = left.source, left.end, len(self.answer) - self._left_at
        if since > _MAX_EDIT:
            self._left = None
            return None
        end, length = start + 1, 0  # With nothing to go by, guess that one token was replaced.
        while length < min(since, len(suffix)):
            found = source.find(suffix[-length - 1 :], start, start + _MAX_EDIT + since)
            if found < 0:
                break
            length += 1
            end = found + length
        is_usable = (length or since == 1) and length >= self._min_match and end < len(source)
        return Match(_EDITED, source, end, length) if is_usable else None

    def _likelier(self, match: Match | None, other: Match) -> Match:
        if not match:
            return other
        first, second = _CLASSES[match.place][match.length], _CLASSES[other.place][other.length]
        lead = _LOG_ODDS[second] + self.record.get(second, 0.0)
        lead -= _LOG_ODDS[first] + self.record.get(first, 0.0)
        return other if (lead, other.length) > (0, match.length) else match

    def _chance(self, kind: int) -> float:
        return 1 / (1 + math.exp(-_LOG_ODDS[kind] - self.record.get(kind, 0.0) - self._bias))

    def _learn(self, kind: int, is_right: bool) -> None:
        error = is_right - self._chance(kind)
        self.record[kind] = self.record.get(kind, 0.0) + _SCOPE_RATE * error
        self._bias += _SEQUENCE_RATE * error


def _longest(source: str, suffix: str, least: int) -> tuple[int, int]:
    """The end and length of the latest longest match that has a token after it, or zeros."""
    end = length = 0
    stop = len(source) - 1
    while least <= len(suffix) and (start := source.rfind(suffix[-least:], 0, stop)) >= 0:
        end, length = start + least, least
        while length < min(len(suffix), end) and source[end - length - 1] == suffix[-length - 1]:
            length += 1
        least, stop = length + 1, end - 1
    return end, length
