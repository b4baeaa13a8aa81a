"""A compiled grammar, and the lexer that its matchers share."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_DRAFT_SECONDS = 0.5  # in hand, for the masks of drafts
_QUICK_BUILD_SECONDS = 0.02  # The engine thread may spend this on a new lexer.


class Grammar:
    """Copies of a matcher share its lexer, which never recovers from an error.

    So one sample's text can spoil the lexer, and the other samples then move to a new one.
    """

    def __init__(self, tokenizer: "LLTokenizer", build: Callable[[], "LLMatcher"]) -> None:
        self.tokenizer, self._build = tokenizer, build
        started = time.thread_time()
        self._start = build()
        self._is_quick = time.thread_time() - started < _QUICK_BUILD_SECONDS
        self._spare: LLMatcher | None = None
        self.is_spoiled = False
        self.takes_drafts = True
        self.has_drafts = False  # whether one has gone through the present lexer
        self.draft_seconds_left = MAX_DRAFT_SECONDS

    @property
    def wants_spare(self) -> bool:
        return self._spare is None and (self.is_spoiled or not self._is_quick)

    def build_spare(self) -> None:
        """Build the next lexer ahead, off the engine thread."""
        if self.wants_spare:
            self._spare = self._build()

    def start(self) -> "LLMatcher":
        """A matcher with a sound lexer, which is only ever copied."""
        if self.is_spoiled:
            self._start, self._spare = self._spare or self._build(), None
            self.is_spoiled = self.has_drafts = False
        return self._start

    def note_error(self, start: "LLMatcher") -> bool:
        """Note an error of a copy of `start`, and return whether its own text was the cause."""
        probe = start.deep_copy()
        probe.compute_bitmask()  # This mask is known, so only a spoiled lexer fails on it.
        if not probe.is_error():
            return True
        if self.is_spoiled or start is not self._start:
            return False
        self.is_spoiled = True
        self.takes_drafts &= not self.has_drafts
        # Every sample's text adds to the lexer's states.
        return not (self.has_drafts or "too many states" in probe.get_error())
