"""Hold samples to a compiled grammar. Matchers run on the engine thread."""

import time
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from multigraft.core.request import SamplingRules
from multigraft.errors import GenerationError
from multigraft.text.grammar.checker import explained
from multigraft.text.grammar.forced import forced_token

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Every request waits while a mask is worked out. A sample has this much CPU time in hand, and
# each token gives some back.
MAX_SECONDS, SECONDS_A_TOKEN = 0.5, 0.02
TOO_SLOW = f"it takes more than {1000 * SECONDS_A_TOKEN:g} ms a token to follow"
_WASTED_SECONDS_A_TOKEN = 0.001  # on the masks of drafts that are then rejected


class Grammar:
    def __init__(self, tokenizer: "LLTokenizer", build: Callable[[], "LLMatcher"]) -> None:
        self.tokenizer, self._build = tokenizer, build
        started = time.thread_time()
        self.start = build()  # only ever copied
        self.is_too_slow = False  # One slow sample sets this, so that no other stalls the engine.
        self.is_spoiled = False  # Copies share their lexer, which never recovers from an error.
        # Every request would wait for `drop_drafts` to build it again.
        self.takes_drafts = time.thread_time() - started < MAX_SECONDS
        self.has_drafts = False  # whether one has gone through the lexer of `start`
        self.draft_seconds_left = MAX_SECONDS

    def drop_drafts(self) -> None:
        """After an error that a draft may have caused, go on with a new lexer and no drafts."""
        if self.has_drafts:
            self.takes_drafts = self.has_drafts = False
            self.start = self._build()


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

    def accepts(self, text: str) -> bool:
        matcher = self.grammar.start.deep_copy()
        for token in self.grammar.tokenizer.greedy_tokenize(text):
            matcher.compute_bitmask()  # Only this renews the budget of the lexer that copies share.
            if not matcher.consume_token(token):
                return False
        return matcher.is_accepting()

    def fill(self, position: _Position, inner: "LLMatcher") -> None:
        """Work out the mask of the position at which this matcher is."""
        position.mask = mask = inner.compute_bitmask()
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

    def __init__(self, constraint: GrammarConstraint, inner: "LLMatcher", at: _Position) -> None:
        self._constraint, self._grammar = constraint, constraint.grammar
        self._inner, self._position = inner.deep_copy(), at

    def fork(self) -> "DraftMatcher":
        return DraftMatcher(self._constraint, self._inner, self._position)

    def forced_token(self) -> int | None:
        at = self._position
        return None if at.is_complete else forced_token(at.mask, self._grammar.tokenizer)

    def _ends_with(self, token: int) -> bool:
        at = self._position
        return at.must_end or (at.is_complete and token in self._constraint.stop_token_ids)


class Matcher(_Follower):
    """One sample."""

    def __init__(self, constraint: GrammarConstraint) -> None:
        self._start = constraint.grammar.start
        super().__init__(constraint, self._start, _Position())
        self._tokens = array("i")
        self._seconds_left = MAX_SECONDS

    def prepare(self) -> float:
        before = self._seconds_left
        self.token_filter(())
        return before - self._seconds_left

    def token_filter(self, banned: tuple[int, ...]) -> tuple[tuple[int, ...], bytes]:
        if not (self._position.mask or self._grammar.is_too_slow):
            started = time.thread_time()
            self._constraint.fill(self._position, self._inner)
            self._seconds_left -= time.thread_time() - started
        self._check()
        return () if self._position.must_end else banned, self._position.mask

    def advance(self, token: int) -> bool:
        if self._ends_with(token):
            return True
        at = self._position = self._position.after.get(token) or _Position()
        self._tokens.append(token)
        # The time for an accepted token's mask is the sample's, as it would be without the draft.
        grammar, refund = self._grammar, at.draft_seconds + _WASTED_SECONDS_A_TOKEN
        grammar.draft_seconds_left = min(grammar.draft_seconds_left + refund, MAX_SECONDS)
        self._seconds_left = min(self._seconds_left + SECONDS_A_TOKEN, MAX_SECONDS)
        started = time.thread_time()
        self._inner.consume_token(token)
        self._seconds_left -= time.thread_time() - started + at.draft_seconds
        self._check()
        return False

    def _check(self) -> None:
        grammar = self._grammar
        grammar.is_too_slow |= self._seconds_left < 0
        if self._inner.is_error():
            grammar.drop_drafts()
        if self._start is not grammar.start and not grammar.is_too_slow:
            self._replay()
        if self._inner.is_error():
            grammar.is_spoiled = True
            problem = explained(self._inner.get_error())
        elif grammar.is_too_slow:
            problem = TOO_SLOW
        else:
            return
        raise GenerationError(f"structured_outputs failed part of the way: {problem}; simplify it")

    def _replay(self) -> None:
        """Come to the same position with the grammar's new lexer."""
        self._start = self._grammar.start
        self._inner, self._position = self._start.deep_copy(), _Position()
        for token in self._tokens:
            self._inner.compute_bitmask()  # for the lexer's budget, as in `accepts`
            self._inner.consume_token(token)
        self._constraint.fill(self._position, self._inner)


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
            grammar.drop_drafts()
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
