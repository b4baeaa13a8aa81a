"""The scheduling policy: who gets a step's seats and tokens, and who gives up blocks.

Tenants share by weighted fair queueing, on work done. Within a tenant a lower `priority` goes
first, and the calls of one priority share equally. Within a call, the oldest request goes first.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from multigraft.core.budget import Seats
from multigraft.core.group import Call
from multigraft.core.request import Request
from multigraft.core.sequence import Sequence

_QUANTA = 8  # in a step's budget; a quantum is the most work that is handed out at once
_STREAM_QUANTA = 3  # for each quantum of prompts, so streams get up to three quarters of a step
_MAX_LAG_STEPS = 2  # of work, by which a tenant can be behind its share or ahead of it
# From this much work on, a step is bound by arithmetic, so each further row slows all the others.
_LEAST_BUSY_WORK, _BUSY_SHARE = 16, 1 / 32
# These keep the time to plan a step from growing with the number of calls.
MAX_UNSEATED = 512  # calls of one queue that a step examines, and that hold blocks beyond the seats
_MAX_IDLE_QUEUES = 32  # of one tenant, that a step tries in vain

Start = Callable[[Call], Iterator[Sequence]]  # Each item has just been given its blocks.
_Grants = Iterator[float]  # Each item is the work that has just been added to the step.
_Backlog = list[tuple[float, int, Call, _Grants]]  # a heap


@dataclass(frozen=True)
class _Step:
    number: int
    seats: Seats
    quantum: float
    start: Start
    is_crowded: bool  # whether the cache is running out
    max_calls: int  # of one queue, with blocks
    has_one_tenant: bool


class _FairQueue:
    """The calls of one tenant and priority, in three lanes that take turns, as in FQ-CoDel.

    A newcomer gets a seat and one token. A stream gets its next token. All else is backlog, which
    goes to the call whose next quantum would end first on the virtual clock.
    """

    def __init__(self) -> None:
        self.new: dict[Call, None] = {}
        self.started: dict[Call, None] = {}
        self._clock = 0.0  # the work that a call would have had, if it had always been backlogged
        self._served: set[Call] = set()  # from the backlog, in the last step
        self._last_steps = [-1, -1, -1]  # in which each lane took a seat

    def grants(self, step: _Step) -> _Grants:
        """The first item is a newcomer's, or 0. Newcomers go first in every other step."""
        # A call saves no credit for work that it could not use. One that got none keeps its place.
        for call in self._served:
            call.work = max(call.work, self._clock - step.quantum)
        self._served.clear()
        backlog: _Backlog = []
        for call in filter(_is_backlogged, self.started):
            _push(backlog, call, _grants(call, step), step)
        newcomers, streams = self._newcomers(step, backlog, step.max_calls), self._streams(step)
        last_steps = self._last_steps
        if work := next(newcomers, 0) if last_steps[0] < step.number - 1 else 0:
            last_steps[0] = step.number
        yield work
        lanes = (newcomers, 1), (streams, _STREAM_QUANTA), (self._backlog(step, backlog), 1)
        # A step may end before a lane's turn, so the lane that has waited longest goes first.
        order, is_done = sorted(range(len(lanes)), key=last_steps.__getitem__), False
        while not is_done:
            is_done = True
            for index in order:
                lane, num_quanta = lanes[index]
                left, num_free = num_quanta * step.quantum, step.seats.num_free
                while left > 0 and (work := next(lane, 0)):
                    if step.seats.num_free < num_free:
                        last_steps[index] = step.number
                    left, is_done = left - work, False
                    yield work
                    num_free = step.seats.num_free
        # The started calls may all wait behind a newcomer that is overdue for memory.
        if len(self.started) >= step.max_calls and not any(each.running for each in self.started):
            yield from self._newcomers(step, backlog, len(self.started) + 1)

    def refund(self, call: Call, work: float, quantum: float) -> None:
        if call in self._served:  # Its credit is limited now, or the next step would cut this off.
            self._served.remove(call)
            call.work = max(call.work, self._clock - quantum)
        call.work -= work

    def _newcomers(self, step: _Step, backlog: _Backlog, max_calls: int) -> _Grants:
        # More calls in a cache that is running out would only be preempted, and computed twice.
        # A later call bars no newcomer, since it may be waiting behind that one.
        idle = (e.number for e in self.started if e.preempted and not e.running)
        last = min(idle, default=math.inf) if step.is_crowded else math.inf
        for call in [*islice(self.new, MAX_UNSEATED)]:
            if not step.seats.num_free or len(self.started) >= max_calls or call.number > last:
                return
            if sequence := next(step.start(call), None):
                del self.new[call]
                self.started[call], call.work = None, self._clock
                _push(backlog, call, _grants(call, step), step)
                if work := step.seats.give(sequence, most_work=0):
                    yield work

    def _streams(self, step: _Step) -> _Grants:
        """An item is one token, or a whole turn of this lane if no other tenant could cut in."""
        seats = step.seats
        left = turn = _STREAM_QUANTA * step.quantum if step.has_one_tenant else 0
        for call in sorted(self.started, key=attrgetter("last_step")):
            for sequence in call.running:
                if sequence.num_pending == 1:
                    if work := seats.give(sequence):
                        call.last_step, left = step.number, left - work
                    break
            if left < turn and (left <= 0 or not seats.budget.has_room):
                yield turn - left
                left = turn
        yield turn - left

    def _backlog(self, step: _Step, backlog: _Backlog) -> _Grants:
        """An item is 0 while the heap is empty, since newcomers may add to it."""
        unseated: list[float] = []  # Their turns stay as they are, so the clock must not pass them.
        while True:
            if not backlog:
                yield 0
                continue
            turn, _, call, grants = heapq.heappop(backlog)
            if work := next(grants, 0):
                call.work += work
                self._served.add(call)
                _push(backlog, call, grants, step)
                first = unseated[0] if unseated else backlog[0][0]
                even = self._clock + work / (len(backlog) + len(unseated))
                self._clock = max(even, first - step.quantum)
                yield work
            elif not (step.seats.num_free or call in self._served):
                unseated.append(turn)


def _is_backlogged(call: Call) -> bool:
    """Whether it wants more than one decode token."""
    running = call.running
    return bool(call.waiting or call.preempted or len(running) > 1 or running[0].num_pending > 1)


def _push(backlog: _Backlog, call: Call, grants: _Grants, step: _Step) -> None:
    size = step.quantum
    if len(call.running) == 1 and not (call.waiting or call.preempted):
        size = min(size, call.running[0].num_ready)
    heapq.heappush(backlog, (call.work + size, call.number, call, grants))


def _grants(call: Call, step: _Step) -> _Grants:
    """A call's decodes, then its prompts, and then the sequences that it can start."""
    seats, starts = step.seats, step.start(call)
    held = iter(sorted(call.running, key=lambda sequence: sequence.num_pending > 1))
    while sequence := next(held, None) or (next(starts, None) if seats.num_free else None):
        while work := seats.give(sequence):
            yield work


@dataclass(eq=False)
class _Share:
    """A tenant that has requests in the engine."""

    name: str
    weight: float
    work: float  # over its weight, and less that of the tenant whose turn is next
    last_step: int = -1  # in which it got more than a first newcomer's token
    queues: dict[int, _FairQueue] = field(default_factory=dict)  # by priority

    def grants(self, step: _Step) -> _Grants:
        """The first item is a newcomer's of the most urgent queue, or 0."""
        is_first, num_idle = True, 0
        for priority in sorted(self.queues):
            queue, before = self.queues[priority], self.work
            if num_idle >= _MAX_IDLE_QUEUES and not queue.started and step.seats.tokens:
                continue
            for work in queue.grants(step):
                if work or is_first:
                    self.work += work / self.weight
                    self.last_step = self.last_step if is_first else step.number
                    is_first = False
                    yield work
            num_idle += self.work == before


class Policy:
    def __init__(self, max_rows: int, num_seats: int) -> None:
        self.calls: dict[Hashable, Call] = {}
        self._shares: dict[str, _Share] = {}  # by tenant
        self._max_rows, self._num_seats = max_rows, num_seats
        self._quantum = max(max_rows / _QUANTA, 1)
        self._num_steps = 0

    @property
    def num_tenants(self) -> int:
        return len(self._shares)

    def join(self, caller: Hashable, request: Request, number: int) -> Call:
        """Return the call that a request belongs to."""
        name, weight = request.tenant
        # A tenant saves no credit while it is away, and has the first turn when it comes back.
        share = self._shares.setdefault(name, _Share(name, weight, -self._quantum / weight))
        share.weight = weight
        if (key := (caller, name, request.priority)) not in self.calls:
            call = self.calls[key] = Call(key, name, request.priority, number)
            share.queues.setdefault(call.priority, _FairQueue()).new[call] = None
        return self.calls[key]

    def leave(self, call: Call) -> None:
        queues = self._shares[call.tenant].queues
        queue = queues[call.priority]
        del self.calls[call.key]
        del (queue.new if call in queue.new else queue.started)[call]
        if not (queue.new or queue.started):
            del queues[call.priority]
        if not queues:
            del self._shares[call.tenant]

    def refund(self, call: Call, work: float) -> None:
        """Take back the charge for work that a later step will be asked for again."""
        share = self._shares[call.tenant]
        share.work -= work / share.weight
        share.queues[call.priority].refund(call, work, self._quantum)

    def divide(self, seats: Seats, start: Start, is_crowded: bool) -> None:
        """Hand out a step. `is_crowded` says that the cache is running out."""
        self._num_steps += 1
        max_calls = self._num_seats + (0 if is_crowded else MAX_UNSEATED)
        shares, budget = [*self._shares.values()], seats.budget
        step = _Step(
            self._num_steps, seats, self._quantum, start, is_crowded, max_calls, len(shares) == 1
        )
        grants = {share: share.grants(step) for share in shares}
        before = {share: share.work for share in shares}
        # However far ahead a tenant is, it gets a token in every other step, and so do newcomers.
        seats.most_work = 0
        for share in sorted(shares, key=attrgetter("last_step")):
            if budget.has_room and not next(grants[share]) and share.last_step < step.number - 1:
                next(grants[share], 0)
        seats.most_work = self._quantum
        turns = sorted((share.work, index, share) for index, share in enumerate(shares))
        busy_work = max(_LEAST_BUSY_WORK, _BUSY_SHARE * self._max_rows)
        lag, limit = _MAX_LAG_STEPS * self._max_rows, math.inf
        while turns and budget.has_room and turns[0][0] < limit:
            _, index, share = turns[0]
            if next(grants[share], 0):
                heapq.heapreplace(turns, (share.work, index, share))
                continue
            heapq.heappop(turns)
            # The others are ahead of this tenant, and more rows for them would take its time.
            if (share.work - before[share]) * share.weight >= busy_work:
                break
            # It lacks only seats. The others may fill the step, as far as it can catch up later.
            if share.name in seats.short_tenants:
                limit = min(limit, share.work + lag / 2 / share.weight)
        clock = turns[0][0] if turns else max((share.work for share in shares), default=0)
        for share in shares:
            share.work = min(max(share.work - clock, -lag / share.weight), lag / share.weight)

    def victims(
        self, running: list[Sequence], size: Callable[[Sequence], int], claimant: Sequence | None
    ) -> list[Sequence]:
        """The sequences to preempt, in order: for a claimant, only those that hold past its share.

        The oldest is never among them, so some request always finishes.
        """
        by_call: Counter[Call] = Counter()
        by_tenant: Counter[str] = Counter()
        for sequence in (*running, *filter(None, [claimant])):
            by_call[sequence.group.call] += size(sequence)
            by_tenant[sequence.group.call.tenant] += size(sequence)

        def held(tenant: str, less: int = 0) -> float:
            return (by_tenant[tenant] - less) / self._shares[tenant].weight

        def rank(sequence: Sequence) -> tuple[object, ...]:
            call = sequence.group.call
            of_samples = by_call[call] if len(call.running) > 1 else 0
            return held(call.tenant), call.priority, of_samples, sequence.seniority

        ranked = sorted(running[1:], key=rank, reverse=True)
        if not claimant:
            return ranked
        own, victims = claimant.group.call, []
        for sequence in ranked:
            call, count = sequence.group.call, size(sequence)
            if call.tenant != own.tenant:
                yields = held(call.tenant, less=count) >= held(own.tenant)
            elif call.priority != own.priority:
                yields = call.priority > own.priority
            else:
                yields = by_call[call] - count >= by_call[own]
            if yields:
                by_call[call] -= count
                by_tenant[call.tenant] -= count
                victims.append(sequence)
        return victims
