"""Long texts take turns at the tokenizer, which needs up to 400 bytes of memory for each byte."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from multigraft.errors import EngineClosedError
from multigraft.text.tokenizer import MAX_TEXT_BYTES

# Threads, by the bytes that a text must exceed. A huge text never holds up one that is only long.
_THREADS = {256 << 10: 1, 16 << 10: 4}

T = TypeVar("T")


class Turn(NamedTuple, Generic[T]):
    """Work on a long text, which has yet to wait for its lane."""

    lane: ThreadPoolExecutor
    work: Callable[[], T]

    def take(self) -> T:
        try:
            future = self.lane.submit(self.work)
        except RuntimeError:  # A lane also refuses work once the main thread has returned.
            return self.work()
        return future.result()

    async def atake(self) -> T:
        """It holds no thread while it waits, and gives up its place if it is cancelled."""
        try:
            future = self.lane.submit(self.work)
        except RuntimeError as error:
            raise EngineClosedError("the engine is closed; make a new one") from error
        return await asyncio.wrap_future(future)


class Lanes:
    """A lane's threads start on first use, and end when it is closed or dropped."""

    def __init__(self) -> None:
        # By process id too: a forked child has none of its parent's threads.
        self._lanes: dict[tuple[int, int], ThreadPoolExecutor] = {}

    def run(self, text: str, work: Callable[[], T]) -> T | Turn[T]:
        """Do `work`, which tokenizes `text`, unless it has to wait its turn."""
        size = len(text[: MAX_TEXT_BYTES + 1].encode(errors="replace"))
        for floor, num_threads in _THREADS.items():
            if floor < size <= MAX_TEXT_BYTES:  # A larger one is refused at once.
                lane = ThreadPoolExecutor(num_threads, "multigraft-tokenizer")
                return Turn(self._lanes.setdefault((os.getpid(), floor), lane), work)
        return work()

    def close(self) -> None:
        for (process, _), lane in self._lanes.copy().items():
            if process == os.getpid():
                lane.shutdown(wait=False)
