"""Threads that read adapters and hand them to the back end, so that no step waits for a file."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from multigraft.backends.interface import Backend, DeviceLostError
from multigraft.core.adapter import AdapterRef, LoadedAdapter, StaleAdapterError
from multigraft.errors import AdapterError, MultigraftError, OverloadedError
from multigraft.lora.events import flush_events, log_event

READ_SECONDS = 30.0  # for which a request waits for a check of its adapter; see `read_seconds`
_NUM_THREADS = 2  # More would compete with the steps, and each holds a file's bytes.
_MAX_THREADS = 16  # with those that stand in while every other is stuck on a slow file
_WATCH_SECONDS, _SWEEP_SECONDS = 0.5, 2.0
_JOIN_SECONDS = 2.0

# An `OverloadedError` says that the read goes on, but has taken too long to wait for.
LoadResult = LoadedAdapter | AdapterError | OverloadedError | DeviceLostError


class Loader:
    """A `ThreadPoolExecutor` would refuse work once a program's main thread has returned."""

    def __init__(
        self,
        backend: Backend,
        on_result: Callable[[AdapterRef, LoadResult], None],
        sweep: Callable[[], None],
        draft_backend: Backend | None = None,
    ) -> None:
        """`sweep` is called every few seconds, and must not block."""
        self._backends = [backend, draft_backend] if draft_backend else [backend]
        self._on_result, self._sweep = on_result, sweep
        self._queue: SimpleQueue[bool] = SimpleQueue()  # True for each read, or False to end
        self._waiting: dict[str, deque[AdapterRef]] = {}  # by tenant, with the next turn's first
        self._lock = threading.Lock()
        self._begun: dict[AdapterRef, float | None] = {}  # None while a read is queued
        self._closed = threading.Event()
        self._last_begun = 0.0
        self._threads = [_started(self._serve) for _ in range(_NUM_THREADS)]
        self._watcher = _started(self._watch)

    def start(self, ref: AdapterRef) -> None:
        if ref not in self._begun:  # An overdue read goes on after the store has dropped its ref.
            self._begun[ref] = None
            with self._lock:
                self._waiting.setdefault(ref.tenant, deque()).append(ref)
            self._queue.put(True)

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        deadline = time.monotonic() + _JOIN_SECONDS
        for _ in self._threads:
            self._queue.put(False)
        for thread in self._threads:
            thread.join(deadline - time.monotonic())

    def _serve(self, waits: bool = True) -> None:
        with suppress(Empty):
            while self._queue.get(waits) and not self._closed.is_set():
                ref = self._take()
                self._begun[ref] = self._last_begun = time.monotonic()
                result = self._load(ref)
                del self._begun[ref]
                self._on_result(ref, result)
                del ref, result  # They hold an adapter's tensors.

    def _take(self) -> AdapterRef:
        """Tenants take turns, so that none waits for the hundreds of adapters of another."""
        with self._lock:
            refs = self._waiting.pop(tenant := next(iter(self._waiting)))
            if len(refs) > 1:
                self._waiting[tenant] = refs
            return refs.popleft()

    def _watch(self) -> None:
        swept = last_empty = time.monotonic()
        while not self._closed.wait(_WATCH_SECONDS):
            now = time.monotonic()
            last_empty = now if self._queue.empty() else last_empty
            last_moved = max(self._last_begun, last_empty)
            if now - last_moved >= _WATCH_SECONDS:
                self._add_thread()
            self._report_overdue(now, last_moved)
            if now - swept >= _SWEEP_SECONDS:
                swept = now
                with suppress(MultigraftError, RuntimeError):  # The engine or Python is closing.
                    self._sweep()
            flush_events()
        flush_events()

    def _add_thread(self) -> None:
        """The added thread ends once the queue is empty."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < _MAX_THREADS:
            self._threads.append(_started(lambda: self._serve(waits=False)))

    def _report_overdue(self, now: float, last_moved: float) -> None:
        for ref, begun in self._begun.copy().items():
            if now - (begun or last_moved) > (seconds := read_seconds(ref)):
                self._on_result(ref, too_slow(ref.source, seconds))

    def _load(self, ref: AdapterRef) -> LoadResult:
        name, start = ref.name or ref.source, time.monotonic()
        try:
            adapter = ref.read()
            copies = [backend.prepare_adapter(adapter.modules) for backend in self._backends]
        except (AdapterError, DeviceLostError) as error:
            failure = type(error)(*error.args)  # without the frames, which hold the file's bytes
        except Exception as error:
            failure = AdapterError(f"{ref.source} could not be loaded: {error!r}")
        else:
            size = ref.num_values * sum(backend.bytes_per_value for backend in self._backends)
            seconds = round(time.monotonic() - start, 3)
            log_event("load", name, digest=adapter.digest, bytes=size, seconds=seconds)
            return LoadedAdapter(
                adapter.digest, *copies, name=name, head=adapter.head, tower=adapter.tower
            )
        if not isinstance(failure, StaleAdapterError):  # Its requests go on with the new files.
            log_event("failure", name, reason=str(failure))
        return failure


def adapter_value_bytes(backend: Backend, draft_backend: Backend | None) -> int:
    """What one of an adapter's values takes in all of its copies."""
    return backend.bytes_per_value + (draft_backend.bytes_per_value if draft_backend else 0)


def read_seconds(ref: AdapterRef) -> float:
    """How long a request waits for an adapter's weights. DoRA also reads the base's weights."""
    return READ_SECONDS + ref.num_values / 1e6 * (20 if "dora" in ref.features else 1)


def too_slow(source: str, seconds: float) -> OverloadedError:
    return OverloadedError(
        f"{source} could not be read in {seconds:.0f} s; check its disk, and try again"
    )


def _started(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="multigraft-loader", daemon=True)
    thread.start()
    return thread
