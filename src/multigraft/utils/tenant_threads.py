"""The tenant for whom a task works, and the threads on which its requests are prepared."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

# A tenant's threads, by the least size of a body. Preparing a request is Python's work, which grows
# with the body, and each busy thread makes the engine wait about 5 ms longer for the GIL.
_THREADS = {256 << 10: 1, 16 << 10: 2, 0: 8}

T = TypeVar("T")

current_tenant = ContextVar("current_tenant", default="")  # Shared pools take turns by this name.
_executor = ContextVar[ThreadPoolExecutor | None]("executor", default=None)
# An executor's threads end once no task refers to it.
_executors = WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str, int], ThreadPoolExecutor]()


def work_for(tenant: str, body_bytes: int) -> None:
    """Make the rest of this task wait only behind the same tenant's bodies of about this size."""
    floor = next(size for size in _THREADS if body_bytes >= size)
    key = asyncio.get_running_loop(), tenant, floor
    if (executor := _executors.get(key)) is None:
        executor = _executors[key] = ThreadPoolExecutor(_THREADS[floor], "multigraft-request")
    current_tenant.set(tenant)
    _executor.set(executor)


async def to_thread(function: Callable[..., T], *arguments: Any) -> T:
    """`asyncio.to_thread`, on the threads that `work_for` has chosen, if it has."""
    work = partial(copy_context().run, function, *arguments)
    return await asyncio.get_running_loop().run_in_executor(_executor.get(), work)
