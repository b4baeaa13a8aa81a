"""A thread pool in which tenants take turns, and callers can share one run of a task."""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from multigraft.errors import EngineClosedError, MultigraftError
from multigraft.utils.fork import after_fork
from multigraft.utils.tenant_threads import current_tenant

_IDLE_SECONDS = 3.0
_JOIN_SECONDS = 2.0

T = TypeVar("T")


class _Task(NamedTuple):
    work: Callable[[], Any]
    waiters: set[Future[Any]]
    tenants: set[str]


class WorkerPool:
    """Threads that start when there is work, and end when they are idle.

    A `ThreadPoolExecutor` would refuse work once the main thread has returned, and a thread that
    is stuck on a file would keep the process from ending.
    """

    def __init__(self, name: str, max_threads: int, max_each: int | None = None) -> None:
        """`max_each` bounds the threads of one tenant, where there are tenants."""
        self._name, self._max_threads = name, max_threads
        self._max_each = max_each or max_threads
        self._is_closed = False
        self._reset()
        after_fork(self._reset)

    def submit(self, work: Callable[[], T], key: Hashable = None) -> Future[T]:
        """Tasks with one `key` run one at a time, and those that wait together share a run.

        A caller never joins a run that has begun, because its result could predate the call.
        """
        future: Future[T] = Future()
        key, tenant = object() if key is None else key, current_tenant.get()
        with self._changed:
            if self._is_closed:
                raise EngineClosedError("the engine is closed; make a new one")
            task = self._waiting.setdefault(key, _Task(work, set(), set()))
            task.waiters.add(future)
            task.tenants.add(tenant)
            self._turns.setdefault(tenant, OrderedDict())[key] = None
            self._changed.notify()
            if key not in self._running and len(self._waiting) > self._num_idle:
                self._add_thread()
        future.add_done_callback(partial(self._withdraw, key))
        return future

    def close(self) -> None:
        with self._changed:
            self._is_closed, threads = True, self._threads - {threading.current_thread()}
            tasks = [*self._waiting.values(), *self._running.values()]  # A run may be stuck.
            self._waiting.clear()
            self._turns.clear()
            self._changed.notify_all()
        for task in tasks:
            _settle(task.waiters, None, EngineClosedError("the engine is closed; make a new one"))
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[Hashable, _Task] = {}
        # The keys that each tenant waits for. The first tenant has the next turn.
        self._turns: OrderedDict[str, OrderedDict[Hashable, None]] = OrderedDict()
        self._running: dict[Hashable, _Task] = {}
        self._threads: set[threading.Thread] = set()
        self._num_idle = 0

    def _add_thread(self) -> None:
        if len(self._threads) < self._max_threads:
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            thread.start()
            self._threads.add(thread)

    def _withdraw(self, key: Hashable, future: Future[Any]) -> None:
        """Drop a task that no caller waits for."""
        if future.cancelled():
            with self._changed:
                if task := self._waiting.get(key):
                    task.waiters.discard(future)
                    if not task.waiters:
                        self._pop(key)

    def _pop(self, key: Hashable) -> _Task:
        task = self._waiting.pop(key)
        for tenant in task.tenants:
            del self._turns[tenant][key]
            if not self._turns[tenant]:
                del self._turns[tenant]
        return task

    def _end_turn(self, task: _Task) -> None:
        for tenant in task.tenants & self._turns.keys():
            self._turns.move_to_end(tenant)

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        def next_key() -> list[Hashable]:
            counts = Counter(name for task in self._running.values() for name in task.tenants)
            names = (name for name in self._turns if not name or counts[name] < self._max_each)
            keys = (key for name in names for key in self._turns[name])
            return next(([key] for key in keys if key not in self._running), [])

        with self._changed:
            self._num_idle += 1
            self._changed.wait_for(lambda: self._is_closed or next_key(), _IDLE_SECONDS)
            self._num_idle -= 1
            if not (keys := next_key()):
                self._threads.discard(threading.current_thread())
                return False
            key = keys[0]
            task = self._running[key] = self._pop(key)
            self._end_turn(task)
        try:
            result, error = task.work(), None
        except BaseException as failure:
            result, error = None, failure
        with self._changed:
            del self._running[key]
            self._changed.notify()  # Two tenants may have waited for this run to end.
            self._end_turn(task)  # again, for a tenant that has come since
        _settle(task.waiters, result, error)
        return True


def _settle(waiters: set[Future[Any]], result: object, error: BaseException | None) -> None:
    for future in waiters:
        with suppress(InvalidStateError):  # The caller has left, or the pool has closed.
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(_own_copy(error))


def _own_copy(error: BaseException) -> BaseException:
    """Callers may reword an error, and its frames may hold a file's bytes or a million tokens."""
    if not isinstance(error, MultigraftError):
        return error
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__ and error.__cause__.with_traceback(None)
    return copy
