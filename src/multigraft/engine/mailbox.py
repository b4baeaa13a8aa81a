"""How results get from the engine thread to a caller, whether it blocks or awaits."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue

from multigraft.outputs import RequestOutput

Letter = tuple[int, RequestOutput]  # with the prompt's index in its call


class Mailbox:
    """It has one reader, and belongs to no event loop."""

    def __init__(self, on_letters: Callable[[], None] | None = None) -> None:
        self.on_letters = on_letters  # for a reader of many mailboxes; it must not block
        self.letters: SimpleQueue[Letter] = SimpleQueue()
        self.waiter: asyncio.Future[None] | None = None

    def take(self) -> list[Letter]:
        """Wait for a letter, and return all that there are."""
        letters = [self.letters.get()]
        while not self.letters.empty():
            letters.append(self.letters.get())
        return letters

    async def atake(self) -> list[Letter]:
        while self.letters.empty():
            waiter = self.waiter = asyncio.get_running_loop().create_future()
            if self.letters.empty():  # else one came before the sender could see the waiter
                await waiter
        self.waiter = None
        return self.take()


def wake(mailboxes: Iterable[Mailbox]) -> None:
    """Wake each event loop once: every wake-up costs the engine thread the GIL."""
    waiters = defaultdict(list)
    for mailbox in mailboxes:
        if mailbox.on_letters:
            mailbox.on_letters()
        if waiter := mailbox.waiter:
            waiters[waiter.get_loop()].append(waiter)
    for loop, futures in waiters.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
