"""Heavy work on the event loop is done a piece at a time, and tenants take turns at it."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

_TASKS_A_PASS = 16


class Lines:
    """A line for each key, in which `width` tasks go ahead at once. An empty line is dropped."""

    def __init__(self) -> None:
        self._lines: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, key: Hashable, width: int = 1) -> asyncio.Semaphore:
        return self._lines.setdefault(key, asyncio.Semaphore(width))


class Pacer:
    """Lets only a few of a tenant's tasks go on in each pass of the event loop.

    A request needs about ten passes, so hundreds of others in each would make it wait for seconds.
    """

    def __init__(self) -> None:
        self._lines = Lines()

    async def wait(self, tenant: str) -> None:
        async with self._lines.of(tenant, _TASKS_A_PASS):
            await asyncio.sleep(0)


class Turns:
    """A lock that goes round the tenants, however many tasks each has waiting."""

    def __init__(self) -> None:
        self._lines = Lines()

    @asynccontextmanager
    async def take(self, tenant: str) -> AsyncIterator[None]:
        async with self._lines.of(tenant), self._lines.of(None):
            yield
