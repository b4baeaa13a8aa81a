"""Hold samples to a compiled grammar. Matchers run on the engine thread."""

import time
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from multigraft.core.request import SamplingRules
from multigraft.errors import GenerationError
from multigraft.text.grammar.checker import explained
from multigraft.text.grammar.forced import forced_token
from multigraft.text.grammar.grammar import MAX_DRAFT_SECONDS, Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Every request waits while a mask is worked out. A sample has this much CPU time in hand, and
# each token gives some back.
MAX_SECONDS, SECONDS_A_TOKEN = 0.5, 0.02
_TOO_SLOW = f"it takes more than {1000 * SECONDS_A_TOKEN:g} ms a token to follow"
_MAX_REPLAY_SECONDS = 1.0  # to follow a whole text again
_WASTED_SECONDS_A_TOKEN = 0.001  # on the masks of drafts that are then rejected


@dataclass(slots=True)
class _Position:
    """The mask after some tokens. A sample and its drafts share it, so it is computed once."""

    mask: bytes = b""  # empty until it is known
    is_complete: bool = False
    must_end: bool = False
    draft_seconds: float = 0.0  # that a draft spent on the mask
    after: dict[int, "_Position"] = field(default_factory=dict)  # by drafted token


class GrammarConstraint:
    """A grammar together with a request's other rules. Sets of tokens are bits of an integer."""

    def __init__(self, grammar: Grammar, rules: SamplingRules) -> None:
        self.grammar, self.size = grammar, rules.vocab_size
        self.is_limited = bool(rules.allowed)
        self.allowed = int.from_bytes(rules.allowed, "little") or (1 << self.size) - 1
        self.stop_token_ids = rules.stop_token_ids
        self.stops = self._bits(rules.stop_token_ids)
        self.last_resort = self._bits(rules.early_banned)  # with those that ignore_eos leaves out

    def matcher(self) -> "Matcher":
        return Matcher(self)

    def text_matcher(self) -> "TextMatcher":
        return TextMatcher(self)

    def accepts(self, text: str) -> bool:
        start = self.grammar.start()
        matcher = _after(start, self.grammar.tokenizer.greedy_tokenize(text))
        if matcher.is_error():
            self.grammar.note_error(start)
        return matcher.is_accepting()

    def fill(self, position: _Position, inner: "LLMatcher") -> None:
        """Work out the mask of the position at which this matcher is."""
        mask = inner.compute_bitmask()
        if inner.is_error():
            return
        position.mask = mask
        # The made-up end token comes after the vocabulary.
        position.is_complete = bool(mask[self.size // 8] >> self.size % 8 & 1)
        if not (position.is_complete or self.is_limited):
            return
        bits = int.from_bytes(mask, "little") & self.allowed
        if position.is_complete:
            position.must_end = not bits
            bits = bits | (self.stops & self.allowed) if bits else self.last_resort
        position.mask = bits.to_bytes(len(mask), "little")

    def _bits(self, tokens: Iterable[int]) -> int:
        mask = bytearray(self.size // 8 + 1)
        for token in tokens:
            mask[token // 8] |= 1 << token % 8
        return int.from_bytes(mask, "little")


class _Follower:
    """A stop token ends a sample only where its text is complete, and elsewhere is text."""

    def __init__(
        self, constraint: GrammarConstraint, start: "LLMatcher", inner: "LLMatcher", at: _Position
    ) -> None:
        self._constraint, self._grammar, self._start = constraint, constraint.grammar, start
        self._inner, self._position = inner.deep_copy(), at

    def fork(self) -> "DraftMatcher":
        return DraftMatcher(self._constraint, self._start, self._inner, self._position)

    def forced_token(self) -> int | None:
        at = self._position
        return None if at.is_complete else forced_token(at.mask, self._grammar.tokenizer)

    def _ends_with(self, token: int) -> bool:
        at = self._position
        return at.must_end or (at.is_complete and token in self._constraint.stop_token_ids)


class Matcher(_Follower):
    """One sample. A limit that it passes fails it alone."""

    def __init__(self, constraint: GrammarConstraint) -> None:
        started, start = time.thread_time(), constraint.grammar.start()
        super().__init__(constraint, start, start, _Position())
        self._tokens = array("i")
        self._problem = ""
        self._seconds_left = MAX_SECONDS
        self._seconds = time.thread_time() - started  # that the next token has cost
        self._is_prepared = False

    def prepare(self) -> float:
        # This is wall time, as a mask releases the GIL, and the step waits to get it back.
        started = time.perf_counter()
        self.token_filter(())
        self._seconds += time.perf_counter() - started
        self._is_prepared = True
        return self._seconds

    def token_filter(self, banned: tuple[int, ...]) -> tuple[tuple[int, ...], bytes]:
        if not (self._position.mask or self._inner.is_error()):
            started = time.thread_time()
            self._constraint.fill(self._position, self._inner)
            self._check(time.thread_time() - started)
        if self._inner.is_error() and not self._problem:
            self._replay()
        if self._problem:
            raise _failure(self._problem)
        return () if self._position.must_end else banned, self._position.mask

    def advance(self, token: int) -> bool:
        if self._ends_with(token):
            return True
        at = self._position = self._position.after.get(token) or _Position()
        self._tokens.append(token)
        # The time for an accepted token's mask is the sample's, as it would be without the draft.
        grammar, refund = self._grammar, at.draft_seconds + _WASTED_SECONDS_A_TOKEN
        grammar.draft_seconds_left = min(grammar.draft_seconds_left + refund, MAX_DRAFT_SECONDS)
        self._seconds_left = min(self._seconds_left + SECONDS_A_TOKEN, MAX_SECONDS)
        if self._is_prepared:
            self._seconds, self._is_prepared = 0.0, False
        started = time.thread_time()
        self._inner.consume_token(token)
        self._check(seconds := time.thread_time() - started + at.draft_seconds)
        self._seconds += seconds
        if self._problem:
            raise _failure(self._problem)
        return False

    def _check(self, seconds: float) -> None:
        self._seconds_left -= seconds
        if self._inner.is_error():
            if self._grammar.note_error(self._start):
                self._problem = explained(self._inner.get_error())
        elif self._seconds_left < 0:
            self._problem = _TOO_SLOW

    def _replay(self) -> None:
        """Come to the same position with a sound lexer."""
        self._start = self._grammar.start()
        self._problem = _TOO_SLOW  # If `_after` raises, a retried step must not wait for it again.
        self._inner, self._position = _after(self._start, self._tokens), _Position()
        self._constraint.fill(self._position, self._inner)
        self._problem = ""
        if self._inner.is_error():
            self._grammar.note_error(self._start)
            self._problem = explained(self._inner.get_error())


class DraftMatcher(_Follower):
    """A copy that follows a draft, so that the sample's own matcher never has to roll back."""

    def prepare(self) -> float:
        return 0.0  # The sample pays for the masks of the drafts that it accepts.

    def token_filter(self, banned: tuple[int, ...]) -> tuple[tuple[int, ...], bytes]:
        at, grammar = self._position, self._grammar
        if not at.mask:
            started = time.thread_time()
            self._constraint.fill(at, self._inner)
            at.draft_seconds = time.thread_time() - started
            grammar.draft_seconds_left -= at.draft_seconds
        if self._inner.is_error():
            grammar.note_error(self._start)
            raise GenerationError("the grammar failed on a draft")
        return () if at.must_end else banned, at.mask

    def advance(self, token: int) -> bool:
        """Also ends a draft that the grammar cannot afford."""
        grammar = self._grammar
        if self._ends_with(token) or not grammar.takes_drafts or grammar.draft_seconds_left < 0:
            return True
        grammar.has_drafts = True
        self._inner.consume_token(token)
        self._position = self._position.after.setdefault(token, _Position())
        return False


class TextMatcher:
    """Follows the text that a sample has released, which a stop string may end within a token.

    The lexer has just seen these bytes in the sample's own masks, so they need no more.
    """

    def __init__(self, constraint: GrammarConstraint) -> None:
        self._constraint, self._start = constraint, constraint.grammar.start()
        self._inner, self._pieces = self._start.deep_copy(), list[str]()

    def push(self, piece: str) -> None:
        self._pieces.append(piece)
        grammar, inner = self._constraint.grammar, self._inner
        if not (inner.is_error() or inner.consume_tokens(grammar.tokenizer.greedy_tokenize(piece))):
            grammar.note_error(self._start)

    def is_complete(self) -> bool:
        grammar = self._constraint.grammar
        if grammar.is_spoiled or self._start is not grammar.start():
            return self._constraint.accepts("".join(self._pieces))
        return self._inner.is_accepting()


def _after(start: "LLMatcher", tokens: Iterable[int]) -> "LLMatcher":
    """A copy of `start` that has taken these tokens, or has an error."""
    matcher, deadline = start.deep_copy(), time.thread_time() + _MAX_REPLAY_SECONDS
    for token in tokens:
        if time.thread_time() > deadline:
            raise _failure(f"its text takes more than {_MAX_REPLAY_SECONDS:g} s to follow again")
        matcher.compute_bitmask()  # Only this renews the lexer's budget.
        if not matcher.consume_token(token):
            break
    return matcher


def _failure(problem: str) -> GenerationError:
    return GenerationError(f"structured_outputs failed part of the way: {problem}; simplify it")
