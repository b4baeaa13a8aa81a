"""Threads that read adapters and hand them to the back end, so that no step waits for a file."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from multigraft.adapter import AdapterRef, Resident
from multigraft.batch import Backend, DeviceLostError
from multigraft.errors import AdapterError

_NUM_THREADS = 2  # More would compete with the steps, and each holds a file's bytes.
_MAX_THREADS = 16  # with those that stand in while every other is stuck on a slow file
_PATIENCE_SECONDS = 0.5
_JOIN_SECONDS = 2.0

Loaded = Resident | AdapterError | DeviceLostError


class Loader:
    """Not a ThreadPoolExecutor, which refuses work once a program's main thread has returned."""

    def __init__(self, backend: Backend, on_done: Callable[[AdapterRef, Loaded], None]) -> None:
        self._backend, self._on_done = backend, on_done
        self._queue: SimpleQueue[AdapterRef | None] = SimpleQueue()
        self._closed, self._asked = threading.Event(), threading.Event()
        self._last_begun = 0.0
        self._threads = [_started(self._serve) for _ in range(_NUM_THREADS)]
        self._watcher = _started(self._watch)

    def start(self, ref: AdapterRef) -> None:
        self._queue.put(ref)
        self._asked.set()

    def close(self) -> None:
        self._closed.set()
        self._asked.set()
        self._watcher.join()
        deadline = time.monotonic() + _JOIN_SECONDS
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join(deadline - time.monotonic())

    def _serve(self, waits: bool = True) -> None:
        with suppress(Empty):
            while (ref := self._queue.get(waits)) and not self._closed.is_set():
                self._last_begun = time.monotonic()
                self._on_done(ref, self._load(ref))
                del ref  # It may hold an adapter's tensors.

    def _watch(self) -> None:
        """Add a thread when the queue stands still. It ends once the queue is empty."""
        while self._asked.wait() and not self._closed.is_set():
            since = time.monotonic()
            if self._closed.wait(_PATIENCE_SECONDS):
                return
            self._asked.clear()
            if not self._queue.empty():
                self._asked.set()
                self._threads = [thread for thread in self._threads if thread.is_alive()]
                if self._last_begun < since and len(self._threads) < _MAX_THREADS:
                    self._threads.append(_started(lambda: self._serve(waits=False)))
            elif self._closed.is_set():  # Its call to wake this thread was just cleared.
                return

    def _load(self, ref: AdapterRef) -> Loaded:
        try:
            adapter = ref.read()
            return Resident(adapter.digest, self._backend.prepare_adapter(adapter.modules))
        except (AdapterError, DeviceLostError) as error:
            return type(error)(*error.args)  # without the frames, which hold the file's bytes
        except Exception as error:
            return AdapterError(f"{ref.source} could not be loaded: {error!r}")


def _started(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="multigraft-loader", daemon=True)
    thread.start()
    return thread
