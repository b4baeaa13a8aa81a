"""Drafts from a second back end, whose cache catches up with a sequence only when asked."""

import math
from collections import abc
from dataclasses import dataclass
from itertools import accumulate

from multigraft.backends.interface import Backend, DeviceLostError, SequenceOutput
from multigraft.core.budget import TokenBudget
from multigraft.core.cache import Cache
from multigraft.core.lookahead import Lookahead
from multigraft.core.sequence import Sequence
from multigraft.core.speculation.draft_sequence import DraftSequence
from multigraft.core.speculation.interface import Candidate

MAX_SEQUENCES = 64  # in one step; a larger batch has no arithmetic to spare
CATCH_UP_ROWS = 128  # in one call, so that a long prompt holds up no other stream
_ROW_COST = 0.03  # of verifying a drafted token, in the base's steps
_NUM_BINS, _LEARNING_RATE = 8, 1 / 32


@dataclass(frozen=True, kw_only=True)
class DraftModelConfig:
    windows: tuple[int, ...]  # of its block tables
    max_length: int
    vocab_size: int
    break_even_context: float
    cost: float  # of its step, in the base's steps
    carries_adapters: bool = False
    shares_cache: bool = True


class _Acceptance:
    """How often a drafted token is accepted, by the probability that the draft model gave it."""

    def __init__(self) -> None:
        self.mean = 0.7
        # Greedy tokens have the first half.
        self.rates = [math.sqrt((index + 0.5) / _NUM_BINS) for index in range(_NUM_BINS)] * 2

    @staticmethod
    def bin(logprob: float, is_random: bool) -> int:
        return min(int(math.exp(logprob) * _NUM_BINS), _NUM_BINS - 1) + _NUM_BINS * is_random

    def least_chance(self, cost: float) -> float:
        """A draft must be this likely for one more token to repay what else its time would give."""
        yields = accumulate(self.mean**length for length in range(6))
        rate = max(tokens / (1 + length * cost) for length, tokens in enumerate(yields))
        return rate * cost / max(self.mean, cost)

    def record(self, index: int, is_accepted: bool) -> None:
        self.rates[index] += _LEARNING_RATE * (is_accepted - self.rates[index])
        self.mean += _LEARNING_RATE * (is_accepted - self.mean)


class BackendDraftModel:
    """A `DraftModel` on a back end that reports processed logprobs.

    It samples with the request's own rules and uniforms, so the models agree at temperature too.
    """

    def __init__(
        self,
        backend: Backend,
        config: DraftModelConfig,
        on_failure: abc.Callable[[Exception], None],
    ) -> None:
        self.cost = config.cost
        self.cache = Cache(
            *(config.windows, backend.cache_size, backend.block_size),
            *(backend.max_rows, config.shares_cache),
        )
        self._backend, self._config, self._on_failure = backend, config, on_failure
        self._sequences: dict[Sequence, DraftSequence | None] = {}  # None gets no more drafts
        self._allocated: set[DraftSequence] = set()
        self._max_allocated = backend.cache_size.max_running(2**31)
        self._acceptance, self._least_chance = _Acceptance(), 0.0

    def propose(self, wanted: abc.Sequence[Candidate]) -> list[list[int]]:
        ready = [own for each in wanted[:MAX_SEQUENCES] if (own := self._prepare(*each))]
        self._least_chance = self._acceptance.least_chance(self.cost + _ROW_COST)
        try:
            going = self._catch_up(ready)
            while going:
                outputs = self._backend.run([own.drafted_input() for own in going])
                for own in going:
                    own.num_fed += 1
                going = [
                    own for own, out in zip(going, outputs, strict=True) if self._add(own, out)
                ]
        except DeviceLostError:
            raise
        except Exception as error:
            self._on_failure(error)
            for own in ready:
                self._give_up(own.served)
        finally:
            for own in ready:
                self._release_slots(own)
        drafts = {own.served: own.ahead.tokens.copy() for own in ready}
        return [drafts.get(sequence, []) for sequence, _ in wanted]

    def free(self, sequence: Sequence) -> None:
        if (own := self._sequences.pop(sequence, None)) and own in self._allocated:
            self._allocated.remove(own)
            self.cache.free(own)

    def _give_up(self, sequence: Sequence) -> None:
        self.free(sequence)
        self._sequences[sequence] = None

    def _prepare(self, sequence: Sequence, count: int) -> DraftSequence | None:
        """The model's own copy of a sequence, if it has tokens to compute and blocks for them."""
        config, length = self._config, len(sequence.tokens)
        if length > config.max_length:
            self._give_up(sequence)
        elif sequence not in self._sequences:
            size = None if config.carries_adapters else config.vocab_size
            self._sequences[sequence] = DraftSequence(
                sequence, self._backend.block_size, config.shares_cache, size
            )
        if not (own := self._sequences[sequence]) or not count:
            return None
        own.follow()
        if own.bins and own.num_pending:
            self._keep_accepted(own)
        end = min(length + count - 1, config.max_length)
        if not own.num_pending or not self._make_room(own, end):
            return None
        try:
            own.ahead = Lookahead(sequence)
        except Exception:  # The base's step meets this error too, and ends the request.
            return None
        own.max_tokens, own.chance = end - length + 1, 1.0
        return own

    def _keep_accepted(self, own: DraftSequence) -> None:
        num_accepted, start = 0, own.num_computed
        verified = own.tokens[start : start + len(own.bins)]
        for drafted, token, index in zip(own.ahead.tokens, verified, own.bins, strict=False):
            self._acceptance.record(index, drafted == token)
            if drafted != token:
                break
            num_accepted += 1
        # Recurrent state is computed again, which only adds rows to a step that runs anyway.
        num_kept = min(num_accepted, own.num_fed, own.num_pending - 1)
        if num_kept and not self.cache.slots:
            self.cache.advance(own, num_kept)
        own.bins, own.num_fed = [], 0

    def _make_room(self, own: DraftSequence, end: int) -> bool:
        if own not in self._allocated:
            if len(self._allocated) == self._max_allocated:
                return False
            num_blocks = (len(own.tokens) - 1) // self._backend.block_size
            if not self.cache.allocate(own, self.cache.lookup(own.hashes()[:num_blocks]), True):
                return False
            self._allocated.add(own)
        return own.capacity >= end or self.cache.grow(own, end)

    def _catch_up(self, ready: list[DraftSequence]) -> list[DraftSequence]:
        """Compute verified tokens in one step, and return those whose drafts go on."""
        num_rows = min(CATCH_UP_ROWS + len(ready), self._backend.max_rows)
        budget = TokenBudget(num_rows, self._config.break_even_context)
        plan = [
            (own, budget.take_chunk(own.num_computed, own.num_ready))
            for own in sorted(ready, key=lambda own: own.num_pending)
            if budget.has_room
        ]
        if not plan:
            return []
        if self.cache.slots:
            self.cache.slots.assign(plan)
        outputs, sampled = self._backend.run([own.verified_input(n) for own, n in plan]), []
        for (own, count), output in zip(plan, outputs, strict=True):
            if not output.finite:
                self._give_up(own.served)
                continue
            self.cache.advance(own, count)
            if output.tokens and self._add(own, output):
                sampled.append(own)
        return [own for own in sampled if self._take_slots(own)]

    def _add(self, own: DraftSequence, output: SequenceOutput) -> bool:
        """Add a step's token to the draft, and return whether another step is likely to pay."""
        if not (output.finite and own.ahead.take(output.tokens[0])):
            return False
        acceptance, sampling = self._acceptance, own.group.request.rules.sampling
        own.bins.append(index := acceptance.bin(output.scores[0].value, sampling.temperature > 0))
        own.chance *= acceptance.rates[index]
        return (
            len(own.bins) < own.max_tokens
            and own.num_computed + own.num_fed < own.capacity  # A window's table may end sooner.
            and own.chance > self._least_chance
        )

    def _take_slots(self, own: DraftSequence) -> bool:
        if (slots := self.cache.slots) and slots.has_room((), 2):
            own.slots = slots.acquire((), 2)
        return not slots or bool(own.slots)

    def _release_slots(self, own: DraftSequence) -> None:
        if slots := self.cache.slots:
            slots.release(own.slots)
            own.slots = []
