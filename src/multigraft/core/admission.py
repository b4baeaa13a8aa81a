"""Chooses the waiting sequences that get blocks in a step, and finds their cached prefixes."""

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from multigraft.core.cache import Cache, Hit
from multigraft.core.config import SchedulerConfig
from multigraft.core.group import Call, SequenceGroup
from multigraft.core.images.encoder import EncoderScheduler
from multigraft.core.images.sequence import ImageSequence
from multigraft.core.prefix import num_common_blocks
from multigraft.core.sequence import Sequence
from multigraft.core.waiting import AdapterAdmission, Blocked

_LOOKAHEAD = 512  # requests of one call that a step examines
_MAX_LOOKED_UP = 2**19  # tokens of one tenant's prompts that a step hashes and then does not start

Allocate = Callable[[Sequence, Hit], bool]  # gives a sequence its blocks, unless they do not fit


@dataclass
class _Attempts:
    """What one tenant's sequences that could not start have cost in one step."""

    num_tokens: int = 0
    max_claim: float = math.inf  # in tokens, of those that may yet be owed room that is not free


class Admission:
    def __init__(
        self,
        config: SchedulerConfig,
        cache: Cache,
        encoder: EncoderScheduler,
        adapters: AdapterAdmission,
        running: list[Sequence],
        num_seats: int,
        max_running: int,
    ) -> None:
        """`running` is the scheduler's own list."""
        self.blocked = Blocked()
        self.losers: set[Call] = set()  # preempted in this step, so they start nothing in it
        self._config, self._cache, self._encoder = config, cache, encoder
        self._adapters, self._running = adapters, running
        self._num_seats, self._max_running = num_seats, max_running
        self._attempts: dict[str, _Attempts] = defaultdict(_Attempts)  # by tenant

    def begin_step(self) -> None:
        self._adapters.begin_step()
        self._attempts.clear()

    def start(self, allocate: Allocate, call: Call) -> Iterator[Sequence]:
        """Give blocks to a call's sequences, in order, until one does not fit."""
        attempts = self._attempts[call.tenant]
        for sequence in self._startable(call, attempts):
            if (hit := self._lookup(sequence)) and allocate(sequence, hit):
                yield sequence
                continue
            attempts.num_tokens += len(sequence.tokens)
            if hit:
                self.blocked.add(sequence.group)
                attempts.max_claim = min(attempts.max_claim, _claim(call, len(sequence.tokens)) / 2)
                return

    def _startable(self, call: Call, attempts: _Attempts) -> Iterator[Sequence]:
        """A call's preempted sequences, and then new samples, which take no memory until now."""
        for sequence in [*call.preempted]:
            if self._is_stopped(call, attempts):
                return
            if not self._must_wait(sequence.group):
                if self._is_hopeless(sequence.group, len(sequence.tokens), attempts):
                    return
                yield sequence
        for group in [*itertools.islice(call.waiting, _LOOKAHEAD)]:
            for sample in range(group.num_samples_admitted, group.request.rules.num_samples):
                is_next = sample == group.num_samples_admitted and not (sample and group.is_scoring)
                if self._is_stopped(call, attempts):
                    return
                if not is_next or self._must_wait(group):
                    break
                if self._is_hopeless(group, len(group.request.prompt), attempts):
                    return
                if group.refs and not (group.adapters or self._adapters.take(group, self._running)):
                    break
                yield self._new_sequence(group, sample)

    def _new_sequence(self, group: SequenceGroup, sample: int) -> Sequence:
        config = self._config
        common = group, sample, config.block_size, config.shares_cache
        if not group.request.images:
            return Sequence(*common)
        max_chunk = min(config.max_chunk or config.max_rows, config.max_rows)
        return ImageSequence(*common, config.images, max_chunk)

    def _is_stopped(self, call: Call, attempts: _Attempts) -> bool:
        is_spent = attempts.num_tokens >= _MAX_LOOKED_UP
        return is_spent or len(call.running) >= self._num_seats or call in self.losers

    def _must_wait(self, group: SequenceGroup) -> bool:
        if group.request.images and self._encoder.is_backed_up(group.call):
            return True
        return group.is_awaiting or self.blocked.holds_back(group, self._running)

    def _is_hopeless(self, group: SequenceGroup, length: int, attempts: _Attempts) -> bool:
        """A failed start costs a ranking of the victims, so only far smaller claims follow it."""
        if _claim(group.call, length) <= attempts.max_claim or length <= self.num_free_tokens:
            return False
        # One without its adapters must hold back none, since they may have pinned the room.
        if group.adapters or not group.refs:
            self.blocked.add(group)
        return True

    def _lookup(self, sequence: Sequence) -> Hit | None:
        """The cached prefix to start from, or None if the sequence should wait for a longer one."""
        group, size = sequence.group, self._config.block_size
        group.awaited = None
        hashes = sequence.hashes()[: sequence.num_skippable // size]
        hit = self._cache.lookup(hashes)
        if (index := hit.num_blocks) == len(hashes):
            return hit
        known, call = len(hashes) * size, group.call
        for other in self._running:
            if other.num_computed < known and other.is_computing(hashes, index):
                common, theirs = num_common_blocks(other.hashes(), hashes) * size, other.group.call
                is_as_urgent = theirs.tenant == call.tenant and theirs.priority <= call.priority
                if other.num_computed < common and is_as_urgent:
                    other.branches.add(common)
                    group.awaited = weakref.ref(other), common
                    if not group.num_samples_admitted:
                        group.prompt_hashes = []  # They are larger than the prompt.
                    return None
        return hit

    @property
    def num_free_tokens(self) -> int:
        return self._cache.num_free_tokens if len(self._running) < self._max_running else 0


def _claim(call: Call, length: int) -> int:
    """About how many tokens a call would hold with one more sequence of this length."""
    return length * (len(call.running) + 1)
