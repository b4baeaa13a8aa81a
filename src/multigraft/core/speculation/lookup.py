"""Drafts what followed the same tokens before: in the prompt, this answer or an earlier one."""

import bisect
import copy
import math
from collections import abc
from typing import NamedTuple

from multigraft.core.speculation.spelling import Speller
from multigraft.core.speculation.tokens import END, longest_match

MAX_MATCH = 32
# Where a match is: in one of three sources, in the punctuation of JSON, in a word of the prompt
# that has other tokens, or just past an edit that ended a short or a long match.
_PROMPT, _ANSWER, _EARLIER, _JSON, _RESPELLED, _AFTER_SHORT, _AFTER_LONG = range(7)
_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 20, MAX_MATCH)  # at which a match's chance changes
_CHANCES = (  # that the next token follows the source, by the place and length of the match
    (0.0, 0.15, 0.4, 0.55, 0.75, 0.82, 0.88, 0.92, 0.95, 0.97),
    (0.0, 0.15, 0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.96),
    (0.0, 0.05, 0.1, 0.25, 0.4, 0.55, 0.65, 0.75, 0.85, 0.95),
    (0.0, 0.25, 0.8, 0.85, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9),
    (0.0, 0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.9),
    (0.15, 0.35, 0.55, 0.7, 0.75, 0.8, 0.85, 0.9, 0.94, 0.97),
    (0.35, 0.6, 0.8, 0.85, 0.88, 0.9, 0.9, 0.92, 0.95, 0.97),
)
_LOG_ODDS = [math.log((each or 0.01) / (1 - each)) for row in _CHANCES for each in row]
_FORCED = len(_LOG_ODDS)  # A grammar forces text, which a model may spell with other tokens.
_LOG_ODDS.append(2.5)
_CLASSES = [
    [place * len(row) + bisect.bisect(_LENGTHS, length) for length in range(MAX_MATCH + 1)]
    for place, row in enumerate(_CHANCES)
]
_SCOPE_RATE, _SEQUENCE_RATE = 0.2, 0.1  # of gradient descent on the log-odds
_TRUSTED = 8  # A match this long is followed without a search for a longer one.
_MIN_EARLIER = 3  # Earlier answers are long, so shorter matches in them are mostly chance.
_MAX_SLICE = 512
_MIN_BEFORE_EDIT, _MAX_EDIT = 3, 16

# Tokens, and for each the chance that it and all before it are accepted.
Draft = tuple[list[int], list[float]]


class Match(NamedTuple):
    place: int
    source: str
    end: int  # where the draft starts
    length: int


class Lookup:
    """Follows one sequence. It learns from each match, whether or not a step verified it."""

    def __init__(
        self,
        prompt: str,
        speller: Speller | None,
        record: dict[int, float],
        min_match: int,
        max_match: int,
    ) -> None:
        self.record = record
        self._answer = prompt[-MAX_MATCH:]  # The prompt's end lets a first token match.
        self._prompt, self._speller, self._num_read = prompt, speller, len(prompt)
        self._min_match, self._max_match = min_match, min(max_match, MAX_MATCH)
        self._bias = 0.0  # this sequence's own record
        self._match: Match | None = None
        self._forced: int | None = None
        self._position = 0  # in the prompt, where the last edit was
        # The latest short and long match that an edit has ended, with the edit's position.
        self._left: dict[int, tuple[Match, int]] = {}

    def fork(self) -> "Lookup":
        """A copy that can `extend` itself with a draft."""
        fork = copy.copy(self)
        fork._left = self._left.copy()
        return fork

    def read(self, tokens: abc.Sequence[int]) -> None:
        """Take the sequence's new tokens."""
        if self._forced is not None and len(tokens) > self._num_read:
            self._learn(_FORCED, tokens[self._num_read] == self._forced)
        self._forced = None
        self.extend(tokens[self._num_read :], learns=True)

    def expect(self, forced_token: int) -> float:
        """Take the token that a grammar suggests next, and return its chance."""
        self._forced = forced_token
        return self._chance(_FORCED)

    def extend(self, tokens: abc.Sequence[int], learns: bool = False) -> None:
        """Follow the match through these tokens."""
        new, start = "".join(map(chr, tokens)), len(self._answer)
        self._answer += new
        self._num_read += len(new)
        if not self._match:
            return
        place, source, end, length = self._match
        if place == _ANSWER:
            source = self._answer
        self._match = None
        for index, token in enumerate(new):
            if end == len(source):
                return
            is_right = token == source[end]
            if learns:
                self._learn(_CLASSES[place][length], is_right)
            if not is_right:
                if source is self._prompt and length >= _MIN_BEFORE_EDIT:
                    self._position = end
                if after := _after_edit(place, length):
                    self._left[after] = Match(after, source, end, 0), start + index
                return
            end, length = end + 1, min(length + 1, MAX_MATCH)
        if end < len(source):
            self._match = Match(place, source, end, length)

    def search(self, earlier: str, respells: bool) -> int:
        """Find the likeliest match, and return the number of tokens that were searched."""
        best, answer, speller = self._match, self._answer, self._speller
        if best and best.length >= _TRUSTED:
            return 0
        suffix = answer[-self._max_match :]
        least = max(self._min_match, best.length + 1 if best else 1)
        for left, edit in [*self._left.values()]:
            if edited := self._past_edit(left, len(answer) - edit, suffix):
                best = self._likelier(best, edited)
        sources = self._prompt, answer, earlier, speller.punctuation if speller else ""
        for place, source in zip((_PROMPT, _ANSWER, _EARLIER, _JSON), sources, strict=True):
            if not source:
                continue
            shortest = max(least, _MIN_EARLIER) if place == _EARLIER else least
            if place == _JSON and best and best.place == _ANSWER:  # It knows the indentation.
                shortest = max(least, best.length + 1)
            end, length = longest_match(source, suffix, shortest)
            if length and place == _PROMPT:  # An answer tends to follow the prompt's order.
                found = source.find(suffix[-length:], self._position, end)
                end = found + length if found >= 0 else end
            if length and place > _ANSWER:  # In a slice, so that evicted answers are freed.
                source, end = source[end : end + _MAX_SLICE].partition(END)[0], 0
            if length and source:
                best, least = self._likelier(best, Match(place, source, end, length)), length
        if speller and respells and self._min_match <= 1 and not (best and best.length > 2):
            source, num_letters = speller.continuation(answer)
            if source:
                best = self._likelier(best, Match(_RESPELLED, source, 0, 1 + (num_letters > 2)))
        self._match = best
        return len(self._prompt) + len(answer) + len(earlier)

    def draft(self, limit: int, least_chance: float) -> Draft:
        if not self._match:
            return [], []
        place, source, end, length = self._match
        text = source[end : end + limit]
        if place == _ANSWER:  # A match that runs into its own draft is a loop.
            text = (text * (limit // len(text) + 1))[:limit]
        chances, chance, classes = [], 1.0, _CLASSES[place]
        for index in range(length, length + len(text)):
            if index <= MAX_MATCH:
                each = self._chance(classes[index])
            if (chance := chance * each) < least_chance:
                break
            chances.append(chance)
        return list(map(ord, text[: len(chances)])), chances

    def _past_edit(self, left: Match, since: int, suffix: str) -> Match | None:
        """Where the source goes on after a few tokens were replaced, inserted or left out."""
        place, source, start, _ = left
        if since > _MAX_EDIT:
            del self._left[place]
            return None
        end, length = start + 1, 0  # With nothing to go by, guess that one token was replaced.
        if since == 1 and self._speller:  # A word is replaced whole.
            end = self._speller.word_end(source, start)
        while length < min(since, len(suffix)):
            found = source.find(suffix[-length - 1 :], start, start + _MAX_EDIT + since)
            if found < 0:
                break
            length += 1
            end = found + length
        is_usable = (length or since == 1) and length >= self._min_match and end < len(source)
        return Match(place, source, end, length) if is_usable else None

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


def _after_edit(place: int, length: int) -> int | None:
    """The place of a match that resumes this one, if it is worth resuming."""
    if place in (_JSON, _RESPELLED):
        return None
    if length >= _TRUSTED or (place == _AFTER_LONG and length >= 2):
        return _AFTER_LONG
    return _AFTER_SHORT if length >= (1 if place >= _AFTER_SHORT else _MIN_BEFORE_EDIT) else None
