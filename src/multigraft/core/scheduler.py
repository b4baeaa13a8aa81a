"""Starts, preempts and ends sequences, and plans each step as the policy divides it."""

import bisect
import itertools
from collections.abc import Hashable, Iterator
from functools import partial
from operator import attrgetter

from multigraft.core.admission import Admission
from multigraft.core.budget import Seats, TokenBudget
from multigraft.core.cache import Cache, Hit
from multigraft.core.config import SchedulerConfig
from multigraft.core.drafts import Drafts
from multigraft.core.group import RequestListener, SequenceGroup
from multigraft.core.images.encoder import EncoderScheduler
from multigraft.core.images.seats import ImageSeats
from multigraft.core.images.sequence import ImageSequence
from multigraft.core.policy import Policy
from multigraft.core.request import Request
from multigraft.core.sequence import Sequence
from multigraft.core.speculation.interface import Speculator
from multigraft.core.waiting import AdapterAdmission, Adapters, refs_of
from multigraft.errors import MultigraftError

Plan = list[tuple[Sequence, int]]  # with the number of tokens to compute, before any draft
_SENIORITY = attrgetter("seniority")
EXPECTED_GROWTH = 512  # tokens that a sequence is taken to add, unless `max_tokens` is nearer
_UNLIMITED = 2**31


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
        self.encoder = EncoderScheduler(config.images)
        self.max_rows, self.num_rows = config.max_rows, 0  # the latter in the last plan
        self.running: list[Sequence] = []  # with blocks, seated or not; oldest first
        self.num_waiting = 0  # requests with samples to start, and preempted sequences
        self.num_preemptions = 0
        self.num_seats = min(config.cache_size.max_running(config.max_num_seqs), config.max_rows)
        self.policy = Policy(config.max_rows, self.num_seats)
        self.adapters = AdapterAdmission(adapters)
        self._config = config
        self._max_running = config.cache_size.max_running(_UNLIMITED)
        self._admission = Admission(
            *(config, self.cache, self.encoder, self.adapters, self.running),
            *(self.num_seats, self._max_running),
        )
        self._unseated: dict[Sequence, None] = {}  # for `max_loras`, by how long they have waited
        # Counting victims' blocks is slow, so a request's failure stands until a sequence is freed.
        self._too_few: dict[int, int] = {}  # victims, by the request's number
        self._numbers = itertools.count()

    def add(
        self, request: Request, listener: RequestListener, caller: Hashable | None = None
    ) -> SequenceGroup:
        """Requests with the same `caller` count as one in the policy."""
        number = next(self._numbers)
        call = self.policy.join(number if caller is None else caller, request, number)
        images = self._config.images
        group = SequenceGroup(
            *(request, listener, number, call),
            is_bidirectional=images.is_bidirectional,
            substitutes=images.substitutes,
        )
        call.waiting[group] = None
        self.num_waiting += 1
        return group

    def schedule(self) -> Plan:
        self._admission.losers.clear()
        self._grow()
        budget = TokenBudget(self._config.max_rows, self._config.break_even_context)
        plan = self._only_decodes(budget) or self._divide(budget)
        if self.running and not (plan or self.encoder.planned):
            # All that had a seat were preempted afterwards, or all wait for their images' patches.
            budget = TokenBudget(self._config.max_rows, self._config.break_even_context)
            seats = self._seats(budget)
            any(seats.give(each, most_work=0) for each in self.running)
            plan = [(each, count) for each, count in seats.tokens.items() if count]
        if self.encoder.holders:  # only now, so that sequences that have just started share crops
            self.encoder.release_computed()
        self.num_rows = budget.num_rows
        if self.cache.slots:
            self.cache.slots.assign(plan)
        self.drafts.assign(plan, budget)
        return plan

    def defer(self, sequence: Sequence, num_tokens: int) -> None:
        """The back end computes these tokens once, though the next step plans them again."""
        if not sequence.group.ended:
            budget = TokenBudget(self._config.max_rows, self._config.break_even_context)
            self.policy.refund(sequence.group.call, budget.cost(sequence.num_computed, num_tokens))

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
        group.ended, call = True, group.call
        if group in call.waiting:
            del call.waiting[group]
            self.num_waiting -= 1
        if group.num_samples_admitted > group.num_samples_finished:
            for sequence in [each for each in call.running if each.group is group]:
                self._free(sequence)
            others = [each for each in call.preempted if each.group is not group]
            self.num_waiting -= len(call.preempted) - len(others)
            call.preempted = others
        if not (call.waiting or call.preempted or call.running):
            self.policy.leave(call)
        self.adapters.discard(group)
        self._admission.blocked.discard(group)
        group.adapters, group.awaited = (), None
        group.listener.on_end(error)

    def _only_decodes(self, budget: TokenBudget) -> Plan:
        """The usual step, in which there is nothing to divide; or else no plan."""
        running = self.running
        if self.num_waiting or len(running) > self.num_seats or self.policy.num_tenants > 1:
            return []
        if self.encoder.tasks:
            return []
        plan = [(each, 1) for each in running if len(each.tokens) - each.num_computed == 1]
        if len(plan) < len(running):
            return []
        if (most := self._config.max_loras) and len(refs_of(e.group for e in running)) > most:
            return []
        return plan if budget.take_decodes(running) else []

    def _seats(self, budget: TokenBudget) -> Seats:
        config = self._config
        limits = budget, self.num_seats, config.max_chunk or _UNLIMITED, config.max_loras
        return ImageSeats(*limits, self.encoder) if config.images.stages else Seats(*limits)

    def _divide(self, budget: TokenBudget) -> Plan:
        config, seats = self._config, self._seats(budget)
        if self._unseated:
            seats.give(next(iter(self._unseated)), most_work=0)
        self._admission.begin_step()
        start = partial(self._admission.start, self._allocate)
        self.policy.divide(seats, start, self._is_crowded())
        if config.max_loras:
            waited = (*self._unseated, *seats.refused)
            self._unseated = {e: None for e in waited if e.capacity and e not in seats.tokens}
        decodes: Plan = []
        prompts: Plan = []
        for each in self.running:
            if count := seats.tokens.get(each):
                (prompts if each.num_pending > 1 else decodes).append((each, count))
        return decodes + prompts

    def _is_crowded(self) -> bool:
        """Whether the sequences that hold blocks are likely to need all that are free."""
        free = self._admission.num_free_tokens
        return free <= EXPECTED_GROWTH * len(self.running) and free <= sum(
            min(each.group.request.max_tokens - each.num_outputs, EXPECTED_GROWTH)
            for each in self.running
        )

    def _grow(self) -> None:
        """Give each sequence the blocks for its next chunk, preempting others if needed."""
        for sequence in [each for each in self.running if each.capacity < len(each.tokens)]:
            victims = self._victims(None)
            while sequence.capacity and not self.cache.grow(sequence, len(sequence.tokens)):
                self._preempt(next(victims))
        for sequence in self.running if self._config.runs_ahead else ():
            # A back end that runs ahead also gets a place for the next token, if blocks are free.
            if sequence.capacity == len(sequence.tokens) and sequence.group.request.max_tokens:
                self.cache.grow(sequence, sequence.capacity + 1)

    def _allocate(self, sequence: Sequence, hit: Hit) -> bool:
        group, call = sequence.group, sequence.group.call
        is_preempted = sequence.sample < group.num_samples_admitted

        def fits() -> bool:
            # Without a block to spare for each of the others, it would soon be preempted again.
            num_spare = len(self.running) if is_preempted else 0
            return len(self.running) < self._max_running and self.cache.allocate(
                sequence, hit, not group.num_samples_admitted, num_spare
            )

        if not (fits() or (self._make_room(sequence, hit, is_preempted) and fits())):
            return False
        self._admission.blocked.note_taken(group)
        bisect.insort(self.running, sequence, key=_SENIORITY)
        bisect.insort(call.running, sequence, key=_SENIORITY)
        if isinstance(sequence, ImageSequence):
            self.encoder.hold(sequence)
        if is_preempted:
            call.preempted.remove(sequence)
            self.num_waiting -= 1
            return True
        if sequence.sample == 0:
            group.listener.on_start(group.adapter_digest, sequence.num_computed)
        group.num_samples_admitted += 1
        if group.num_samples_admitted == group.request.rules.num_samples:
            del call.waiting[group]
            self.num_waiting -= 1
        return True

    def _make_room(self, sequence: Sequence, hit: Hit, needs_spare: bool) -> bool:
        """Preempt only if the sequence then fits, since a failed start is retried every step."""
        victims, number = [*self._victims(sequence)], sequence.group.number
        if len(victims) <= self._too_few.get(number, 0):
            return False
        for count, num_spare in enumerate(self.cache.spare_after(sequence, hit, victims), 1):
            if num_spare >= (len(self.running) - count if needs_spare else 0):
                for victim in victims[:count]:
                    self._preempt(victim)
                return True
        self._too_few[number] = len(victims)
        return False

    def _victims(self, claimant: Sequence | None) -> Iterator[Sequence]:
        yield from self.policy.victims(self.running, self._size, claimant)

    def _size(self, sequence: Sequence) -> int:
        """About how much of the cache a sequence holds, in tokens. Samples share their prompt."""
        length = sequence.num_outputs if sequence.sample else len(sequence.tokens)
        return length + self._config.block_size + self.cache.num_tokens // self._max_running

    def _preempt(self, sequence: Sequence) -> None:
        self._free(sequence)
        bisect.insort(sequence.group.call.preempted, sequence, key=_SENIORITY)
        self._admission.losers.add(sequence.group.call)
        self.num_waiting += 1
        self.num_preemptions += 1

    def _free(self, sequence: Sequence, finished: bool = False) -> None:
        self.running.remove(sequence)
        sequence.group.call.running.remove(sequence)
        self._unseated.pop(sequence, None)
        self._too_few.clear()
        self.drafts.free(sequence, finished)
        self.cache.free(sequence)
        if isinstance(sequence, ImageSequence):
            self.encoder.free(sequence)
