"""Bounds the images whose patches are in memory, and chooses which is read next."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from multigraft.core.group import Call
from multigraft.core.images.job import Job
from multigraft.core.images.sequence import ImageSequence

# A call may read one image while it encodes another, and two more places are for other calls.
OPEN_FOR_A_CALL, OPEN_FOR_CALLS = 2, 4
MAX_OPEN, MAX_OPEN_PATCHES = 16, 2**15  # Small images get further places, to fill a GPU's step.

FirstUnopened = Callable[[ImageSequence], Job | None]


class Places:
    """An open job holds its image's patches and at most one encoding.

    Each tenant has places of its own, so that none waits for another's image.
    """

    def __init__(self) -> None:
        self._open: dict[str, list[Job]] = defaultdict(list)  # by tenant, oldest first
        self._changed: dict[str, None] = {}  # tenants that may now open a job
        self._turns = itertools.count(1)

    def of(self, tenant: str) -> list[Job]:
        return self._open[tenant]

    def enqueue(self, call: Call) -> None:
        """One of its sequences has begun to wait for an image."""
        call.image_turn = call.image_turn or next(self._turns)
        self._changed[call.tenant] = None

    def leave(self, job: Job) -> None:
        if job.is_open:
            self._open[job.tenant].remove(job)
        self._changed[job.tenant] = None

    def fill(self, sequences: Iterable[ImageSequence], unopened: FirstUnopened) -> list[Job]:
        """Open the jobs for which there are places, and return them."""
        opened = []
        for tenant in self._changed:
            own = [each for each in sequences if each.group.call.tenant == tenant]
            while job := self._choose(self._open[tenant], own, unopened):
                job.is_open = True
                self._open[tenant].append(job)
                opened.append(job)
        self._changed.clear()
        return opened

    def _choose(
        self, jobs: list[Job], sequences: list[ImageSequence], unopened: FirstUnopened
    ) -> Job | None:
        """The most urgent goes first, then the calls with the fewest places, which take turns."""
        counts = Counter(job.call for job in jobs)

        def rank(sequence: ImageSequence) -> tuple[object, ...]:
            call = sequence.group.call
            return call.priority, counts[call], call.image_turn, sequence.seniority

        first = min(filter(unopened, sequences), key=rank, default=None)
        if not (first and (job := unopened(first))):
            return None
        call, num_patches = first.group.call, sum(each.num_patches for each in (*jobs, job))
        is_owed = len(jobs) < OPEN_FOR_CALLS and counts[call] < OPEN_FOR_A_CALL
        if not (is_owed or (len(jobs) < MAX_OPEN and num_patches <= MAX_OPEN_PATCHES)):
            return None
        call.image_turn = next(self._turns)
        return job
