"""The bound on waiting that docs/reliability.md states, counted apart from the scheduler.

Requests start in order of arrival, and each starts at most `max_num_seqs` samples before it goes to
the back of the queue. Only a request that waits for an adapter is passed: by any while its adapter
loads, and by at most MAX_OVERTAKES later requests with adapters while it waits for adapter room.
The oldest running sequence advances in every step.
"""

from collections import Counter, defaultdict

from multigraft.core.waiting import refs_of
from tests.simulation.traffic import AMPLE_VALUES


class Waits:
    def __init__(self, scheduler, store, setup, seen):
        self._scheduler, self._store, self._setup, self._seen = scheduler, store, setup, seen
        self._overtakers = defaultdict(set)  # by waiting group
        self._samples_ahead = defaultdict(Counter)  # by waiting group, then by the group that went
        self._num_begun = Counter()  # samples, by group

    def before(self):
        """Call it before the scheduler plans."""
        self._queue = list(self._scheduler.waiting.groups.values())
        self._running, self._ready = list(self._scheduler.running), list(self._scheduler.ready)

    def after(self, plan, loaded_for):
        """`loaded_for` has each set of adapters for which the planning began a load."""
        scheduler, running = self._scheduler, self._scheduler.running
        assert not self._running or self._running[0] in running, "the oldest was preempted"
        if running:
            oldest = min(running, key=lambda sequence: sequence.seniority)
            assert any(each is oldest for each, _ in plan), "the oldest did not advance"
        admitted = [each for each in running if each not in self._running]
        begun = [each.group for each in admitted if each.sample >= self._num_begun[each.group]]
        self._num_begun.update(begun)
        if admitted:
            self._check_admission(admitted[-1])
        left = [group for group in self._queue if group.number not in scheduler.waiting.groups]
        loaders = [
            next(group for group in self._queue if refs_of([group]) == refs) for refs in loaded_for
        ]
        if left or loaders or begun:
            for place, group in enumerate(self._queue):
                if group not in left:
                    self._check_order(group, left, loaders)
                    if place < self._setup.lookahead:
                        self._check_turns(group, begun)
        self._running = self._ready = ()  # They would keep weights alive.

    def _check_admission(self, youngest):
        """A sequence that has left the queue is passed only while another computes its prompt."""
        for each in self._ready:
            if not each.capacity and each.seniority < youngest.seniority:
                assert any(
                    other.group is each.group or other.hashes()[:1] == each.hashes()[:1]
                    for other in self._scheduler.running
                ), "a younger sequence was admitted before an older one"

    def _check_order(self, group, left, loaders):
        later = [other for other in (*left, *loaders) if other.number > group.number]
        if not group.request.adapters:
            assert not any(other in left for other in later), "a later request started first"
        elif later and None not in self._loaded_adapters(group):
            overtakers = self._overtakers[group]
            overtakers.update(other for other in later if other.request.adapters)
            assert len(overtakers) <= self._setup.max_overtakes, "it was overtaken too often"
            self._seen["overtaken to the limit"] += len(overtakers) == self._setup.max_overtakes

    def _check_turns(self, group, begun):
        setup, counts = self._setup, self._samples_ahead[group]
        if group.request.adapters:
            has_memory = setup.adapter_values == AMPLE_VALUES and not setup.max_cpu_loras
            if not (has_memory and all(self._loaded_adapters(group))):
                return
            if setup.config.max_loras:  # The base model takes no adapter room.
                begun = [other for other in begun if other.request.adapters]
        for other in begun:
            counts[other] += 1
            assert counts[other] <= setup.config.max_num_seqs, "a large n kept another waiting"
            self._seen["waited a whole turn"] += counts[other] == setup.config.max_num_seqs > 1

    def _loaded_adapters(self, group):
        """None for an adapter that loads, and False for one that has no room yet."""
        return [self._store._entries.get(ref, False) for ref, _ in group.request.adapters]
