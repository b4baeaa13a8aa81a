"""Work that waits for futures, written once for callers that block and callers that await.

A `Deferred` is a generator that yields wherever it waits. `run` blocks there, and `arun` awaits
without holding a thread, so any number of requests can wait for one slow adapter or grammar.
"""

import asyncio
import math
import time
from collections.abc import Generator
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, NamedTuple, TypeVar

from multigraft.utils.tenant_threads import to_thread

# A blocking wait misses a signal that comes just before it, so waits end this often to look.
SIGNAL_SECONDS = 0.1

T = TypeVar("T")


class Wait(NamedTuple):
    future: Future[Any]
    timeout: float | None


Deferred = Generator[Wait, None, T]


def wait(future: Future[T], timeout: float | None = None) -> Deferred[T]:
    """The future's result, or `TimeoutError`. The future is cancelled if its waiter leaves."""
    try:
        if not future.done():
            yield Wait(future, timeout)
        return future.result(0)
    finally:
        future.cancel()


def run(deferred: Deferred[T]) -> T:
    with closing(deferred):
        while isinstance(state := _advance(deferred), Wait):
            deadline = math.inf if state.timeout is None else time.monotonic() + state.timeout
            while not state.future.done() and time.monotonic() < deadline:
                futures.wait([state.future], SIGNAL_SECONDS)
        return state[0]


async def arun(deferred: Deferred[T]) -> T:
    """The code between two waits runs on a worker thread, so that it never holds the event loop."""
    state: Wait | list[T]
    try:
        while isinstance(state := await to_thread(_advance, deferred), Wait):
            await _until_done(*state)
        return state[0]
    finally:
        with suppress(ValueError):  # A thread still runs it, and dropping it then closes it.
            deferred.close()


def _advance(deferred: Deferred[T]) -> Wait | list[T]:
    """The next wait, or a list that holds the result."""
    try:
        return next(deferred)
    except StopIteration as end:
        return [end.value]


async def _until_done(future: Future[Any], timeout: float | None) -> None:
    loop, is_done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            loop.call_soon_threadsafe(is_done.set)

    future.add_done_callback(wake)
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await is_done.wait()
