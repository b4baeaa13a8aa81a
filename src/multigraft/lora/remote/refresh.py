"""When to ask a store again, and how long a request that has a cached answer waits for it."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial

from multigraft.errors import MultigraftError
from multigraft.lora.remote.store import StoreError
from multigraft.lora.remote.url import split_bucket
from multigraft.utils.deferred import Deferred, wait
from multigraft.utils.pool import WorkerPool

FRESH_SECONDS = 2.0  # for which an answer is used without asking again
STALE_SECONDS = 10.0  # after which a request waits for the next answer
WAIT_SECONDS = 2.0  # at most, from when the store was asked
DOWNLOAD_SECONDS = 5.0  # likewise, if the answer is a new version
_DOWN_SECONDS = 30.0  # after a failure, in which no request with a cached answer waits

Begin = Callable[[Future[None]], None]  # starts work that will settle the future


class Health:
    """Which buckets have failed lately."""

    def __init__(self) -> None:
        self._failed: dict[str, float] = {}

    def is_down(self, url: str) -> bool:
        return self.has_failed_since(url, time.monotonic() - _DOWN_SECONDS)

    def has_failed_since(self, url: str, moment: float) -> bool:
        return self._failed.get(split_bucket(url)[0], -math.inf) > moment

    def note_failure(self, url: str) -> None:
        self._failed[split_bucket(url)[0]] = time.monotonic()

    @contextmanager
    def watching(self, url: str) -> Iterator[None]:
        """A slow answer is as good as none to a request that has a cached one."""
        started = time.monotonic()
        try:
            yield
        except StoreError:
            self.note_failure(url)
            raise
        if time.monotonic() - started < WAIT_SECONDS:
            self._failed.pop(split_bucket(url)[0], None)


class Refresh:
    """The calls that renew one cached answer."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: Future[None] | None = None
        self._started = self._ended = -math.inf  # of the latest
        self.confirmed = -math.inf  # the start of the latest that succeeded
        self._answered = self._failed = -math.inf

    def start(self, begin: Begin, joins: bool = True) -> Future[None]:
        """No waiter can cancel the result, so the work goes on when its callers leave."""
        with self._lock:
            if joins and self._latest and not self._latest.done():
                return self._latest
            future = self._latest = Future[None]()
            self._started = time.monotonic()
            future.set_running_or_notify_cancel()
            future.add_done_callback(partial(self._end, self._started))
        try:
            begin(future)
        except RuntimeError as error:  # No thread could be started.
            future.set_exception(error)
        return future

    def start_if_older(self, seconds: float, begin: Begin) -> Future[None] | None:
        """The call under way, if there is one now."""
        is_idle = not self._latest or self._latest.done()
        return None if is_idle and time.monotonic() < self._ended + seconds else self.start(begin)

    def revalidate(
        self, begin: Begin, health: Health, url: str, rest: float = 0.0
    ) -> Deferred[None]:
        """`rest` lengthens the time between two calls. A failure leaves the cached answer."""
        future = self.start_if_older(max(FRESH_SECONDS, rest), begin)
        started = self._started
        was_idle = started > max(self.confirmed + STALE_SECONDS, self._failed + _DOWN_SECONDS)
        if not future or not was_idle or health.is_down(url):
            return
        for seconds in (WAIT_SECONDS, DOWNLOAD_SECONDS):
            with suppress(TimeoutError):
                with suppress(MultigraftError):
                    yield from wait(future, max(started + seconds - time.monotonic(), 0))
                return
            if self._answered < started:
                health.note_failure(url)
                return

    def note_answer(self) -> None:
        """The store has a new version, which is worth a longer wait."""
        self._answered = time.monotonic()

    @property
    def has_ended(self) -> bool:
        """Whether any call has."""
        return self._ended > -math.inf

    def last_error(self) -> BaseException | None:
        latest = self._latest
        error = latest.exception() if latest and latest.done() else None
        return type(error)(*error.args) if isinstance(error, MultigraftError) else None

    def recent_error(self) -> BaseException | None:
        return self.last_error() if time.monotonic() < self._ended + FRESH_SECONDS else None

    def _end(self, started: float, future: Future[None]) -> None:
        self._ended = time.monotonic()
        if future.exception():
            self._failed = self._ended
        else:
            self.confirmed = max(self.confirmed, started)


def run_into(
    done: Future[None],
    pool: WorkerPool,
    work: Callable[[], None],
    key: Hashable = None,
    ends: bool = True,
) -> None:
    """Run `work`, and pass on its outcome. Without `ends`, only its failure is passed on.

    Work that it submits in turn belongs to the same tenant.
    """

    def pass_on(future: Future[None]) -> None:
        if error := future.exception():
            done.set_exception(error)
        elif ends:
            done.set_result(None)

    pool.submit(partial(copy_context().run, work), key).add_done_callback(pass_on)
