"""Heavy work on the event loop is done a piece at a time, and tenants take turns at it."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary


class Lines:
    """A line for each key, in which `width` tasks go ahead at once. An empty line is dropped."""

    def __init__(self) -> None:
        self._lines: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, key: Hashable, width: int = 1) -> asyncio.Semaphore:
        return self._lines.setdefault(key, asyncio.Semaphore(width))


class Turns:
    """A lock that goes round the tenants, however many tasks each has waiting."""

    def __init__(self) -> None:
        self._lines = Lines()

    @asynccontextmanager
    async def take(self, tenant: str) -> AsyncIterator[None]:
        async with self._lines.of(tenant), self._lines.of(None):
            yield
