"""Bounds the images whose patches are in memory, and chooses which is read next."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from multigraft.core.group import Call
from multigraft.core.images.sequence import ImageSequence
from multigraft.core.images.task import EncodeTask

# A call may read one image while it encodes another, and two more are for other calls.
OPEN_FOR_A_CALL, OPEN_FOR_CALLS = 2, 4
MAX_OPEN, MAX_OPEN_PATCHES = 16, 2**15  # More may be open if they are small, to fill a GPU's step.

FirstUnopened = Callable[[ImageSequence], EncodeTask | None]


class TaskQueue:
    """An open task holds its image's patches and at most one encoding.

    Each tenant has limits of its own, so that none waits for another's image.
    """

    def __init__(self) -> None:
        self._open: dict[str, list[EncodeTask]] = defaultdict(list)  # by tenant, oldest first
        self._changed: dict[str, None] = {}  # tenants that may now open a task
        self._turns = itertools.count(1)

    def of(self, tenant: str) -> list[EncodeTask]:
        return self._open[tenant]

    def enqueue(self, call: Call) -> None:
        """One of its sequences has begun to wait for an image."""
        call.image_turn = call.image_turn or next(self._turns)
        self._changed[call.tenant] = None

    def leave(self, task: EncodeTask) -> None:
        if task.is_open:
            self._open[task.tenant].remove(task)
        self._changed[task.tenant] = None

    def fill(self, sequences: Iterable[ImageSequence], unopened: FirstUnopened) -> list[EncodeTask]:
        """Open the tasks that the limits allow, and return them."""
        opened = []
        for tenant in self._changed:
            own = [each for each in sequences if each.group.call.tenant == tenant]
            while task := self._choose(self._open[tenant], own, unopened):
                task.is_open = True
                self._open[tenant].append(task)
                opened.append(task)
        self._changed.clear()
        return opened

    def _choose(
        self, tasks: list[EncodeTask], sequences: list[ImageSequence], unopened: FirstUnopened
    ) -> EncodeTask | None:
        """The most urgent goes first, then the calls with the fewest open tasks, in turn."""
        counts = Counter(task.call for task in tasks)

        def rank(sequence: ImageSequence) -> tuple[object, ...]:
            call = sequence.group.call
            return call.priority, counts[call], call.image_turn, sequence.seniority

        first = min(filter(unopened, sequences), key=rank, default=None)
        if not (first and (task := unopened(first))):
            return None
        call, num_patches = first.group.call, sum(each.num_patches for each in (*tasks, task))
        is_owed = len(tasks) < OPEN_FOR_CALLS and counts[call] < OPEN_FOR_A_CALL
        if not (is_owed or (len(tasks) < MAX_OPEN and num_patches <= MAX_OPEN_PATCHES)):
            return None
        call.image_turn = next(self._turns)
        return task
