"""The bounds on waiting that docs/reliability.md states, counted apart from the scheduler."""

import math
from collections import Counter

from multigraft.core.waiting import refs_of
from tests.simulation.traffic import MAX_LENGTH


def _tenant(group):
    return group.request.tenant.name


def lacks_embeddings(sequence):
    return any(crop.embeddings is None for crop in getattr(sequence, "crops", {}).values())


def _queue(group):
    return _tenant(group), group.request.priority


class Waits:
    def __init__(self, scheduler, store, setup, seen):
        self._scheduler, self._store, self._setup, self._seen = scheduler, store, setup, seen
        self._config = setup.config
        self._started = set()  # calls that have had blocks
        self._num_waits = Counter()  # steps in a row, by newcomer and by tenant
        self._num_taken, self._arrivals = 0, {}  # of memory; that count at each request's arrival
        self._overtakes = {}  # by kind of memory and the number of a request that found no room
        self._was_over_max_loras = False
        cache, adapters = scheduler.cache, scheduler.adapters
        self._real_allocate, cache.allocate = cache.allocate, self._allocate
        self._real_start, scheduler._allocate = scheduler._allocate, self._start
        self._real_grow, cache.grow = cache.grow, self._grow
        self._real_take, adapters.take = adapters.take, self._take
        self._real_reserve, store.reserve = store.reserve, self._reserve
        self._real_divide, scheduler.policy.divide = scheduler.policy.divide, self._divide

    def before(self, groups):
        """Call it before the scheduler plans, with the requests in the engine, oldest first."""
        scheduler = self._scheduler
        self._groups, self._running = (
            groups,
            {each: each.num_computed for each in scheduler.running},
        )
        self._num_tenants = len({*map(_tenant, groups)})
        self._num_preemptions, self._lacked_room = scheduler.num_preemptions, False
        self._was_crowded = self._is_crowded()
        self._arrivals = {e.number: self._arrivals.get(e.number, self._num_taken) for e in groups}
        self._most_running = len(self._running)
        # Those that max_loras refused get a seat one by one, however many steps that takes.
        self._owed_a_seat = next(iter(scheduler._unseated), None)
        self._newcomers = [group for group in groups if self._is_first_in_line(group)]

    def after(self, plan):
        running, seated = self._scheduler.running, dict(plan)
        is_empty = not (plan or self._scheduler.encoder.planned)
        assert not is_empty or all(map(lacks_embeddings, running)), (
            "a step is empty, and a sequence could run"
        )
        self._check_blocks_are_kept(seated)
        # Preemption and max_loras take back a seat, or refuse one, whatever the order of turns.
        is_over = len(refs_of(self._groups)) > (self._config.max_loras or math.inf)
        has_turns = self._scheduler.num_preemptions == self._num_preemptions
        has_turns &= not (is_over or self._was_over_max_loras)
        self._was_over_max_loras = is_over
        late = []
        if has_turns and self._has_room_for_each_tenant:
            late = [*self._late_newcomers(seated), *self._late_tenants(seated)]
        self._num_waits = Counter({each: self._num_waits[each] + 1 for each in late})
        for each, count in self._num_waits.items():
            who = "a tenant" if isinstance(each, str) else "a newcomer"
            assert count < 2, f"{who} got nothing in two steps"
        if has_turns:
            self._check_priority(seated)
        self._started.update(group.call for group in self._groups if group.num_samples_admitted)
        self._groups = self._running = self._newcomers = ()  # They would keep weights alive.
        self._owed_a_seat = None

    def _check_blocks_are_kept(self, seated):
        running, seen = self._scheduler.running, self._seen
        if self._running:
            oldest = min(each.seniority for each in self._running)
            assert min(each.seniority for each in running) <= oldest, "the oldest was preempted"
        lacked_slots = self._most_running >= self._config.cache_size.max_running(10**6)
        for sequence, num_computed in self._running.items():
            if not (self._lacked_room or lacked_slots):
                assert sequence in running, "a sequence lost its blocks, and none were lacking"
                assert sequence.num_computed == num_computed, "a sequence lost its place"
                seen["yielded its seat"] += sequence not in seated and sequence.num_outputs > 0

    def _check_priority(self, seated):
        """A sequence gets a token only once its tenant's more urgent ones have all they want."""
        for each in self._scheduler.running:
            if lacks_embeddings(each):
                continue
            if seated.get(each, 0) < min(each.num_ready, self._config.max_chunk or math.inf):
                for other in (e for e in seated if e is not self._owed_a_seat):
                    if other.group.request.priority > each.group.request.priority:
                        assert _tenant(other.group) != _tenant(each.group), "priority is ignored"
                        self._seen["passed an urgent request of another tenant"] += 1

    def _start(self, sequence, hit):
        before = self._scheduler.num_preemptions
        has_started = self._real_start(sequence, hit)
        has_preempted = self._scheduler.num_preemptions > before
        assert has_started or not has_preempted, "a sequence preempted others, and did not start"
        self._seen["preempted for a start"] += has_preempted
        return has_started

    # Overtaking.

    def _allocate(self, sequence, *arguments):
        fits = self._real_allocate(sequence, *arguments)
        self._lacked_room |= not fits
        self._most_running = max(self._most_running, len(self._scheduler.running) + fits)
        self._note("blocks", sequence.group, fits)
        return fits

    def _grow(self, sequence, length):
        fits = self._real_grow(sequence, length)
        self._lacked_room |= not fits and length == len(sequence.tokens)
        return fits

    def _take(self, group, running):
        admitted, self._is_refused = self._scheduler.adapters.admitted, False
        was_admitted, is_loaded = group in admitted, self._real_take(group, running)
        if self._is_refused or (group in admitted and not was_admitted):
            self._note("adapters", group, not self._is_refused)
        return is_loaded

    def _reserve(self, refs, pinned):
        self._is_refused = not self._real_reserve(refs, pinned)
        self._seen["no adapter room"] += self._is_refused
        return not self._is_refused

    def _note(self, memory, group, has_taken):
        if not has_taken:
            self._overtakes.setdefault((memory, group.number), 0)
            return
        self._overtakes.pop((memory, group.number), None)
        self._num_taken += 1
        for other in self._groups:
            key = memory, other.number
            if key in self._overtakes and self._may_hold_back(other, group):
                # A preemption for this request can leave another tenant with nothing running.
                has_preempted = self._scheduler.num_preemptions > self._num_preemptions
                self._overtakes[key] += _tenant(other) == _tenant(group) or not has_preempted
                count, most = self._overtakes[key], self._setup.max_overtakes
                assert count <= most, f"a request that waits for {memory} was overtaken too often"
                self._seen[f"overtaken to the limit for {memory}"] += count == most

    def _may_hold_back(self, group, later):
        if group.number >= later.number:
            return False
        if _tenant(group) == _tenant(later):
            return group.request.priority <= later.request.priority
        return all(_tenant(each.group) != _tenant(group) for each in self._scheduler.running)

    # Newcomers and tenants.

    def _is_first_in_line(self, group):
        """No request of its tenant is more urgent, and no earlier call of its queue is new."""
        return group.call not in self._started and not any(
            _queue(other) < _queue(group)
            or (
                (_queue(other) == _queue(group) and other.call not in self._started)
                and other.number < group.number
            )
            for other in self._groups
            if _tenant(other) == _tenant(group)
        )

    @property
    def _has_room_for_each_tenant(self):
        dearest = 2 + MAX_LENGTH / self._config.break_even_context
        if self._config.images.stages:  # One piece or span may fill a step.
            dearest = math.inf
        room = min(self._scheduler.num_seats, self._config.max_rows // dearest)
        return self._num_tenants <= max(room, 1)

    def _divide(self, *arguments):
        """The cache's room counts once the running sequences have their blocks for this step."""
        self._was_crowded = self._is_crowded()
        self._real_divide(*arguments)

    def _late_newcomers(self, seated):
        calls = {sequence.group.call for sequence in seated}
        for group in self._newcomers:
            if group.call in calls:
                self._seen["newcomer in a full step"] += len(seated) < len(self._scheduler.running)
            elif not group.request.images and self._can_start(group):
                yield group.number

    def _late_tenants(self, seated):
        served = (*seated, *filter(lacks_embeddings, self._scheduler.running))
        return sorted(
            {_tenant(each.group) for each in self._running} - {_tenant(e.group) for e in served}
        )

    def _can_start(self, group):
        """Its adapters are loaded, its blocks fit, and none of the stated exceptions applies."""
        scheduler, size = self._scheduler, self._config.block_size
        prompt = list(group.request.prompt)
        calls = {each.call for each in self._groups if _queue(each) == _queue(group)}
        started = [call for call in calls if call in self._started or call.running]
        max_calls = scheduler.num_seats + (0 if self._was_crowded else self._setup.max_unseated)
        shares_a_prefix = len(prompt) > size and any(
            _tenant(each.group) == _tenant(group)
            and each.group.request.priority <= group.request.priority
            and list(each.tokens[:size]) == prompt[:size]
            and each.num_computed < len(prompt) - 1
            for each in scheduler.running
        )
        is_behind_overdue = any(
            self._num_taken - self._arrivals[other.number] >= self._setup.max_overtakes
            and (other in other.call.waiting or other.call.preempted or self._has_begun(other))
            and other.number < group.number
            and (
                other.request.priority <= group.request.priority
                if _tenant(other) == _tenant(group)
                else all(_tenant(each.group) != _tenant(other) for each in self._running)
            )
            for other in self._groups
        )
        return (
            all(self._store._entries.get(ref) for ref in group.refs)
            and len(prompt) <= self._free_tokens()
            and len(started) < max_calls
            and not (self._was_crowded and any(call.preempted for call in started))
            and not (shares_a_prefix or is_behind_overdue)
        )

    def _has_begun(self, group):
        """In this step."""
        return any(e.group is group and e not in self._running for e in self._scheduler.running)

    def _free_tokens(self):
        scheduler, config = self._scheduler, self._config
        if len(scheduler.running) >= config.cache_size.max_running(10**6):
            return 0
        free = [table.num_blocks - len(table._holders) for table in scheduler.cache.tables]
        return min(free, default=10**6) * config.block_size

    def _is_crowded(self):
        return self._free_tokens() <= sum(
            min(each.group.request.max_tokens - each.num_outputs, self._setup.expected_growth)
            for each in self._running
        )
