"""Requests that have not started, and which of them get their adapters next."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import islice
from typing import Protocol

from multigraft.adapter import AdapterRef, Resident
from multigraft.core.sequence import Job

# A request that waits for adapter room lets at most this many later ones with adapters start.
MAX_OVERTAKES = 64
_LOOKAHEAD = 512  # requests examined in one step
_MAX_REFUSALS = 8  # in one step, since each costs a search of the adapters in memory


class Adapters(Protocol):
    def reserve(self, refs: Set[AdapterRef], pinned: Set[AdapterRef]) -> bool:
        """Have these loaded, evicting none of `pinned`. Returns False if there is no room."""

    def get(self, ref: AdapterRef) -> Resident | None:
        """A reserved adapter, once it is loaded."""


def refs_of(jobs: Iterable[Job]) -> set[AdapterRef]:
    return {ref for job in jobs for ref, _ in job.request.adapters}


class WaitingRoom:
    def __init__(self, adapters: Adapters, max_loras: int | None) -> None:
        self.jobs: OrderedDict[int, Job] = OrderedDict()  # by number, in order of arrival
        self._adapters, self._max_loras = adapters, max_loras or math.inf

    def startable(self, started: Callable[[], Iterable[Job]]) -> Iterator[Job]:
        """Takes out the jobs that can start, in order, each holding its adapters."""
        if not self.jobs:
            return
        in_use = refs_of(started())
        pinned = set(in_use)  # also those that load for a job further ahead
        blocked: list[Job] = []
        overdue = False  # whether one of `blocked` may be overtaken no more
        for job in list(islice(self.jobs.values(), _LOOKAHEAD)):
            if refs := refs_of([job]):
                if overdue:
                    continue
                fits = refs <= pinned or (
                    len(blocked) < _MAX_REFUSALS and self._adapters.reserve(refs, pinned)
                )
                if fits:
                    pinned |= refs
                if not fits or len(in_use) + len(refs - in_use) > self._max_loras:
                    blocked.append(job)
                    overdue = job.num_overtakes >= MAX_OVERTAKES
                    continue
                if not self._hold_adapters(job):
                    continue
                in_use |= refs
                for other in blocked:
                    other.num_overtakes += 1
                    overdue |= other.num_overtakes >= MAX_OVERTAKES
            del self.jobs[job.number]
            yield job

    def _hold_adapters(self, job: Job) -> bool:
        wanted = job.request.adapters
        loaded = tuple((got, scale) for ref, scale in wanted if (got := self._adapters.get(ref)))
        if len(loaded) == len(wanted):
            job.adapters = loaded
        return bool(job.adapters)
