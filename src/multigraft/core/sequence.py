"""One sample of a request."""

import copy
import hashlib
import itertools
import struct
from array import array
from collections import abc

from multigraft.backends.interface import NO_SLOT, NO_TOKEN, SampleSpec, SequenceInput
from multigraft.core.group import SequenceGroup
from multigraft.core.prefix import HashChain
from multigraft.core.request import Matcher

_KEYS = itertools.count(1)
_EMPTY_HASH, _pack_key = hashlib.blake2b(digest_size=8), struct.Struct("<3Q").pack


class Sequence:
    """One sample. `num_computed` counts the tokens whose KV and state are in the cache."""

    never_drafted = NO_TOKEN

    def __init__(
        self, group: SequenceGroup, sample: int, block_size: int, shares_cache: bool
    ) -> None:
        self.group, self.sample, self.rules = group, sample, group.request.rules
        self.seniority = group.number, sample
        self.tokens = array("i", group.request.prompt)
        self.num_computed = 0
        # A table for each window. They are immutable, so a back end can skip those it has seen.
        self.blocks: list[tuple[int, ...]] = []
        self.capacity = 0  # the positions that every table covers; 0 unless it is running
        self.state = NO_SLOT
        self.state_writes: abc.Sequence[tuple[int, int]] = ()  # of the step that is planned
        self.draft: abc.Sequence[int] = ()  # what that step verifies after `tokens`
        self.draft_specs: abc.Sequence[SampleSpec] = ()  # one more than the draft's tokens
        self.may_defer = True  # not twice in a row, so that it makes progress
        self.branches: set[int] = set()  # positions at which other sequences part from this one
        self.latest_snapshot = b""  # the hash of the one that its next block boundary replaces
        self._key = next(_KEYS)
        self._prompt_length = len(self.tokens)
        self._max_length = self._prompt_length + group.request.max_tokens
        self._seed = self.group.request.seed
        self._reads_history = self.rules.sampling.reads_history
        self._block_size = block_size
        self._adapters = self._weights_at(self._prompt_length - 1)
        self._last_activation = group.activations[-1] if group.activations else 0
        if self._last_activation and shares_cache:  # The base and other adapters part there.
            self.branches.update(at - at % block_size for at in group.activations)
        self._chain = HashChain(group, block_size, shares_cache)
        self.root_hash = self._chain.root
        group.prompt_hashes = group.prompt_hashes or self.hashes()[:]
        self._matcher: Matcher | None = None  # made late, so a failure ends only its request
        # These states change only in `append`, so a retried step or a preemption leaves them right.
        self._begun_words: tuple[int, ...] = ()
        self._thinking: object = None

    @property
    def num_outputs(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_ready(self) -> int:
        """The pending tokens that have the same adapters, so that one step can take them."""
        if (start := self.num_computed) >= self._last_activation:
            return len(self.tokens) - start
        return next(at for at in self.group.activations if at > start) - start

    @property
    def num_skippable(self) -> int:
        """The first tokens, from which the request wants nothing but their KV and state."""
        group = self.group
        if group.next_hidden is not None:
            return group.next_hidden
        return group.num_prompt_scores if group.is_scoring else len(self.tokens) - 1

    @property
    def may_force_tokens(self) -> bool:
        """Whether `forced_token` can give one, now or later."""
        if self.rules.thinking_budget:
            return self._thinking is not None or not self.num_outputs
        return self.rules.constraint is not None

    def max_draft_length(self, num_tokens: int) -> int:
        """The most tokens that may be drafted in a step that computes this many."""
        length = len(self.tokens)
        if self.num_computed + num_tokens < length or self.group.is_scoring:
            return 0
        if self.rules.step_share(0.0, len(self._begun_words)):  # Each row would read the lists.
            return 0
        return self._max_length - length - 1

    def hashes(self) -> list[bytes]:
        return self._chain.of(self.tokens)

    def is_computing(self, hashes: list[bytes], index: int) -> bool:
        """Whether it has a block still to fill, and begins with these blocks up to this one."""
        size = self._block_size
        count = len(self.tokens) // size
        return (
            self.num_computed < count * size
            and index < count
            and self.hashes()[index] == hashes[index]
        )

    def step_input(self, num_tokens: int) -> SequenceInput:
        group, rules = self.group, self.rules
        start, end = self.num_computed, self.num_computed + num_tokens
        tokens, sample_specs = self.tokens[start:end], self.draft_specs
        num_hidden = 0
        if sample_specs:
            tokens.extend(self.draft)
        elif group.next_hidden is not None:
            num_hidden = max(end - max(start, group.next_hidden), 0)
        elif end == len(self.tokens) and not group.request.targets:
            sample_specs = (self.sample_spec(),)
        if (substitutes := group.substitutes) and not substitutes.keys().isdisjoint(tokens):
            tokens = array("i", map(substitutes.get, tokens, tokens))
        seq_input = SequenceInput(
            tokens,
            start,
            self.blocks,
            self._adapters if start >= self._last_activation else self._weights_at(start),
            sample_specs,
            (),
            0,
            0,
            self.state,
            self.state_writes,
            num_hidden,
            (),
            0,
            self._key,
            self.may_defer,
        )
        if rules.is_plain or not group.is_scoring:
            return seq_input
        return seq_input._replace(
            targets=group.targets_until(end),
            num_target_logprobs=rules.num_prompt_logprobs,
            target_vocab_size=rules.vocab_size,
        )

    def append(self, token: int) -> str | None:
        """Append a sampled token, and return the finish reason that it brings, if any."""
        rules, matcher = self.rules, self._matcher
        self.tokens.append(token)
        if rules.bad_words:
            self._begun_words = rules.bad_words.advance(self._begun_words, token)
        if rules.thinking_budget:
            self._thinking = rules.thinking_budget.advance(self._thinking, token)
        if matcher.advance(token) if matcher else token in rules.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) >= self._max_length else None

    def fork(self) -> "Sequence":
        """A copy, made after `sample_spec`, that can `append` a draft. It is never scheduled."""
        fork = copy.copy(self)
        fork.tokens, fork._matcher = self.tokens[:], self._matcher and self._matcher.fork()
        return fork

    def forced_token(self) -> int | None:
        """After `sample_spec`, the token that a grammar or a thinking budget forces next."""
        if self._matcher:
            return self._matcher.forced_token()
        budget = self.rules.thinking_budget
        return budget.forced_token(self._thinking) if budget else None

    def step_share(self) -> float:
        """Work out the next token's mask, and return the part of a step that sampling it takes."""
        rules, seconds = self.rules, 0.0
        if not (rules.constraint or rules.bad_words or rules.list_seconds):
            return 0.0
        if rules.constraint:
            try:
                self._matcher = self._matcher or rules.constraint.matcher()
                seconds = self._matcher.prepare()
            except Exception:  # The step meets this error too, and ends the request.
                return 1.0
        return rules.step_share(seconds, len(self._begun_words))

    def sample_spec(self) -> SampleSpec:
        rules, sampling = self.rules, self.rules.sampling
        banned, allowed = ((), rules.allowed) if rules.is_plain else self._token_filter()
        return SampleSpec(
            sampling,
            rules.vocab_size,
            self._uniform() if sampling.temperature else 0.0,
            rules.num_logprobs,
            self.tokens if self._reads_history else (),
            self._prompt_length,
            banned,
            allowed,
        )

    def _token_filter(self) -> tuple[tuple[int, ...], bytes]:
        rules = self.rules
        banned, unbanned = rules.bans(self.num_outputs)
        allowed = rules.allowed
        if rules.bad_words:
            banned_ends, allowed = rules.bad_words.token_filter(self._begun_words)
            banned += banned_ends
        if rules.constraint:
            self._matcher = self._matcher or rules.constraint.matcher()
            banned, mask = self._matcher.token_filter(banned)
            allowed = _intersection(mask, allowed) if rules.bad_words else mask
        elif budget := rules.thinking_budget:
            if not self.num_outputs:
                self._thinking = self.group.thinking_start
            if (token := budget.forced_token(self._thinking)) is not None:
                banned, allowed = (), (1 << token).to_bytes((rules.vocab_size + 7) // 8, "little")
        if banned and unbanned:
            allowed = _intersection(allowed, unbanned) if allowed else unbanned
        return banned, allowed

    def _weights_at(self, position: int) -> tuple[tuple[object, float], ...]:
        return tuple(
            (each.weights, strength) for each, strength in self.group.adapters_at(position)
        )

    def _uniform(self) -> float:
        """Hash the seed, the sample and the position, so that no other request changes it."""
        hashed = _EMPTY_HASH.copy()  # which is quicker than a new one
        hashed.update(_pack_key(self._seed, self.sample, len(self.tokens)))
        return (int.from_bytes(hashed.digest()) >> 11) * 2.0**-53


def _intersection(mask: bytes, other: bytes) -> bytes:
    bits = int.from_bytes(mask, "little") & int.from_bytes(other, "little")
    return bits.to_bytes(len(mask), "little")
