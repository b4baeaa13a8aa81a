"""Decides which tokens each step computes, and which sequences wait for room."""

import bisect
import itertools
from dataclasses import dataclass
from operator import attrgetter

from multigraft.backends.cache_size import CacheSize
from multigraft.core.budget import TokenBudget
from multigraft.core.cache import Cache, Hit
from multigraft.core.drafts import Drafts
from multigraft.core.request import Request
from multigraft.core.sequence import RequestListener, Sequence, SequenceGroup
from multigraft.core.speculation.interface import Speculator
from multigraft.core.waiting import Adapters, WaitingQueue
from multigraft.errors import MultigraftError

Plan = list[tuple[Sequence, int]]  # with the number of tokens to compute, before any draft
_SENIORITY = attrgetter("seniority")


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    block_size: int
    cache_size: CacheSize
    windows: tuple[int, ...]  # of each table, as in `CacheLayout`
    max_rows: int
    max_num_seqs: int
    break_even_context: float
    max_loras: int | None = None
    shares_cache: bool = True
    runs_ahead: bool = False


class Scheduler:
    def __init__(
        self, config: SchedulerConfig, adapters: Adapters, speculator: Speculator | None = None
    ) -> None:
        self.cache = Cache(
            config.windows,
            config.cache_size,
            config.block_size,
            config.max_rows,
            config.shares_cache,
        )
        self.drafts = Drafts(speculator, self.cache)
        self.waiting = WaitingQueue(adapters, config.max_loras)
        self.ready: list[Sequence] = []  # of started groups, without cache; oldest first
        self.running: list[Sequence] = []  # with cache; oldest first
        self.num_preemptions = 0
        self._config = config
        self._max_running = min(config.cache_size.max_running(config.max_num_seqs), config.max_rows)
        self._numbers = itertools.count()

    def add(self, request: Request, listener: RequestListener) -> SequenceGroup:
        number = next(self._numbers)
        group = self.waiting.groups[number] = SequenceGroup(request, listener, number, turn=number)
        return group

    def started_groups(self) -> set[SequenceGroup]:
        return {sequence.group for sequence in (*self.running, *self.ready)}

    def schedule(self) -> Plan:
        preempted = self._grow()
        budget = TokenBudget(self._config.max_rows, self._config.break_even_context)
        plan = [(each, 1) for each in self.running if len(each.tokens) - each.num_computed == 1]
        for sequence, _ in plan:
            budget.take_token(sequence.num_computed)
        for sequence in self.running if len(plan) < len(self.running) else ():
            if sequence.num_pending > 1 and budget.has_room:
                plan.append(_chunk(sequence, budget))
        if not preempted:
            plan += self._admit(budget)
        if self.cache.slots:
            self.cache.slots.assign(plan)
        self.drafts.assign(plan, budget)
        return plan

    def finish(self, sequence: Sequence) -> None:
        group = sequence.group
        self._free(sequence, finished=True)
        group.num_samples_finished += 1
        if group.num_samples_finished == group.request.rules.num_samples:
            self.end(group)

    def end(self, group: SequenceGroup, error: MultigraftError | None = None) -> None:
        """End a request in any state. Every request leaves here; only the first call counts."""
        if group.ended:
            return
        group.ended = True
        if not self.waiting.groups.pop(group.number, None):
            self.waiting.resuming.pop(group.turn, None)
            for sequence in [each for each in self.running if each.group is group]:
                self._free(sequence)
            self.ready = [each for each in self.ready if each.group is not group]
        group.adapters = ()
        group.listener.on_end(error)

    def _free(self, sequence: Sequence, finished: bool = False) -> None:
        self.running.remove(sequence)
        self.drafts.free(sequence, finished)
        self.cache.free(sequence)

    def _grow(self) -> bool:
        """Give each sequence the blocks for its next chunk, preempting the youngest if needed."""
        before = self.num_preemptions
        for sequence in [each for each in self.running if each.capacity < len(each.tokens)]:
            while sequence.capacity and not self.cache.grow(sequence, len(sequence.tokens)):
                youngest = self.running[-1]
                self._free(youngest)
                bisect.insort(self.ready, youngest, key=_SENIORITY)
                self.num_preemptions += 1
        for sequence in self.running if self._config.runs_ahead else ():
            # A back end that runs ahead also gets a place for the next token, if blocks are free.
            if sequence.capacity == len(sequence.tokens):
                self.cache.grow(sequence, sequence.capacity + 1)
        return self.num_preemptions > before

    def _admit(self, budget: TokenBudget) -> Plan:
        plan: Plan = []
        startable = self.waiting.startable(self.started_groups)
        index = 0  # `ready[:index]` wait for a shared prefix, and count towards max_num_seqs
        while budget.has_room and len(self.running) + index < self._max_running:
            if index == len(self.ready):
                if (group := next(startable, None)) is None:
                    break
                index = self._ready_next_sample(group)
            sequence = self.ready[index]
            if (hit := self._lookup(sequence)) is None:
                index += 1
            elif self._allocate(sequence, hit):
                plan.append(_chunk(sequence, budget))
            else:
                break
        return plan

    def _lookup(self, sequence: Sequence) -> Hit | None:
        """The cached prefix to start from, or None if the sequence should wait for a longer one."""
        group, size = sequence.group, self._config.block_size
        if group.is_scoring and sequence.sample > 0:
            return None
        # The last token is always computed, as is each token whose logits are still to be scored.
        num_known = len(group.prompt_scores) if group.is_scoring else len(sequence.tokens) - 1
        hashes = sequence.hashes()[: num_known // size]
        hit = self.cache.lookup(hashes)
        if (index := hit.num_blocks) == len(hashes):
            return hit
        known = len(hashes) * size
        for other in self.running:
            if other.num_computed < known and other.is_computing(hashes, index):
                common = other.num_common_blocks(hashes) * size
                if other.num_computed < common:
                    other.branches.add(common)
                    return None
        return hit

    def _allocate(self, sequence: Sequence, hit: Hit) -> bool:
        group = sequence.group
        if not self.cache.allocate(sequence, hit, is_new=not group.num_samples_admitted):
            return False
        self.ready.remove(sequence)
        bisect.insort(self.running, sequence, key=_SENIORITY)
        if sequence.sample == group.num_samples_admitted:
            if sequence.sample == 0:
                group.listener.on_start(group.adapter_digest, sequence.num_computed)
            group.num_samples_admitted += 1
            if group.num_samples_admitted < group.request.rules.num_samples:
                self._continue(group)
        return True

    def _continue(self, group: SequenceGroup) -> None:
        """Requeue a request after a batch's worth of samples, so a large `n` starves no other."""
        if group.num_samples_admitted % self._max_running:
            self._ready_next_sample(group)
        else:
            group.turn = next(self._numbers)
            self.waiting.resuming[group.turn] = group

    def _ready_next_sample(self, group: SequenceGroup) -> int:
        """Add the next sample to `ready` and return its index. Later samples take no memory yet."""
        config = self._config
        sequence = Sequence(
            group, group.num_samples_admitted, config.block_size, config.shares_cache
        )
        index = bisect.bisect(self.ready, sequence.seniority, key=_SENIORITY)
        self.ready.insert(index, sequence)
        return index


def _chunk(sequence: Sequence, budget: TokenBudget) -> tuple[Sequence, int]:
    return sequence, budget.take_chunk(sequence.num_computed, sequence.num_pending)
