"""Requests that have not started, and which of them get their adapters next."""

from collections.abc import Callable, Iterable, Iterator, Set
from itertools import islice
from typing import Protocol

from multigraft.adapter import AdapterRef, Resident
from multigraft.core.sequence import Job

# A request that waits for adapter room lets at most this many later ones with adapters start.
MAX_OVERTAKES = 64
_LOOKAHEAD = 512  # requests examined in one step


class Adapters(Protocol):
    def reserve(self, refs: Set[AdapterRef], pinned: Set[AdapterRef]) -> bool:
        """Have these loaded, evicting none of `pinned`. Returns False if there is no room."""

    def get(self, ref: AdapterRef) -> Resident | None:
        """A reserved adapter, once it is loaded."""


def refs_of(jobs: Iterable[Job]) -> set[AdapterRef]:
    return {ref for job in jobs for ref, _ in job.request.adapters}


class WaitingRoom:
    def __init__(self, adapters: Adapters, max_loras: int | None) -> None:
        self.jobs: dict[int, Job] = {}  # by number, in order of arrival
        self._adapters, self._max_loras = adapters, max_loras

    def startable(self, started: Callable[[], Iterable[Job]]) -> Iterator[Job]:
        """Takes out the jobs that can start, in order, each holding its adapters."""
        if not self.jobs:
            return
        in_use = refs_of(started())
        pinned = set(in_use)  # also those that load for a job further ahead
        blocked: list[Job] = []
        for job in list(islice(self.jobs.values(), _LOOKAHEAD)):
            if refs := refs_of([job]):
                # The first to be blocked has been overtaken at least as often as the others.
                if blocked and blocked[0].num_overtakes >= MAX_OVERTAKES:
                    continue
                if not self._adapters.reserve(refs, pinned):
                    blocked.append(job)
                    continue
                pinned |= refs
                if self._max_loras and len(in_use | refs) > self._max_loras:
                    blocked.append(job)
                    continue
                if not self._hold_adapters(job):
                    continue
                in_use |= refs
                for other in blocked:
                    other.num_overtakes += 1
            del self.jobs[job.number]
            yield job

    def _hold_adapters(self, job: Job) -> bool:
        wanted = job.request.adapters
        loaded = tuple((got, scale) for ref, scale in wanted if (got := self._adapters.get(ref)))
        if len(loaded) == len(wanted):
            job.adapters = loaded
        return bool(job.adapters)
