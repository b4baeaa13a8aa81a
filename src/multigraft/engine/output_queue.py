"""How results get from the engine thread to a caller, whether it blocks or awaits."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from multigraft.api.outputs import RequestOutput
from multigraft.engine.token_counts import TokenCounts
from multigraft.utils.deferred import SIGNAL_SECONDS

IndexedOutput = tuple[int, RequestOutput]  # with the prompt's index in its call

_MAX_UNREAD_SAMPLES = 16


class OutputQueue:
    """A queue has one reader, and belongs to no event loop."""

    def __init__(
        self, on_output: Callable[[], None] | None = None, caller: Hashable | None = None
    ) -> None:
        self.caller = object() if caller is None else caller  # whose requests share one turn
        self.on_output = on_output  # for a reader of many queues; it must not block
        self.items: SimpleQueue[IndexedOutput] = SimpleQueue()
        self.token_counts = TokenCounts()
        self.waiter: asyncio.Future[None] | None = None
        self._num_unread = 0  # samples' deltas since the queue was last found empty

    def put(self, index: int, output: RequestOutput) -> None:
        """For the engine thread, as is `is_backed_up`."""
        self._num_unread = len(output.outputs) + (0 if self.items.empty() else self._num_unread)
        self.items.put((index, output))

    @property
    def is_backed_up(self) -> bool:
        return self._num_unread >= _MAX_UNREAD_SAMPLES and not self.items.empty()

    def take(self) -> list[IndexedOutput]:
        """Wait for an output, and return all that there are."""
        items: list[IndexedOutput] = []
        while not items:
            with suppress(Empty):
                items.append(self.items.get(timeout=SIGNAL_SECONDS))
        while not self.items.empty():
            items.append(self.items.get())
        return items

    async def atake(self) -> list[IndexedOutput]:
        while self.items.empty():
            waiter = self.waiter = asyncio.get_running_loop().create_future()
            if self.items.empty():  # An output may have come before the waiter was set.
                await waiter
        self.waiter = None
        return self.take()


def wake(output_queues: Iterable[OutputQueue]) -> None:
    """Wake each event loop once: every wake-up costs the engine thread the GIL."""
    waiters = defaultdict(list)
    for output_queue in output_queues:
        if output_queue.on_output:
            output_queue.on_output()
        if waiter := output_queue.waiter:
            waiters[waiter.get_loop()].append(waiter)
    for loop, futures in waiters.items():
        with suppress(RuntimeError):  # The event loop has closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
