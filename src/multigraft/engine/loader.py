"""Threads that read adapters and hand them to the back end, so that no step waits for a file."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from multigraft.adapter import AdapterRef, Resident
from multigraft.batch import Backend
from multigraft.errors import AdapterError

_NUM_THREADS = 2  # so that one slow file does not hold up the rest
_JOIN_SECONDS = 2.0


class Loader:
    """Not a ThreadPoolExecutor, which refuses work once a program's main thread has returned."""

    def __init__(
        self, backend: Backend, on_done: Callable[[AdapterRef, Resident | AdapterError], None]
    ) -> None:
        self._backend, self._on_done = backend, on_done
        self._queue: SimpleQueue[AdapterRef | None] = SimpleQueue()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, name="multigraft-loader", daemon=True)
            for _ in range(_NUM_THREADS)
        ]
        for thread in self._threads:
            thread.start()

    def start(self, ref: AdapterRef) -> None:
        self._queue.put(ref)

    def close(self) -> None:
        self._closed = True
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)

    def _serve(self) -> None:
        while (ref := self._queue.get()) and not self._closed:
            self._on_done(ref, self._load(ref))
            del ref  # It may hold an adapter's tensors.

    def _load(self, ref: AdapterRef) -> Resident | AdapterError:
        try:
            adapter = ref.read()
            return Resident(adapter.digest, self._backend.prepare_adapter(adapter.modules))
        except AdapterError as error:
            return type(error)(*error.args)  # without the frames, which hold the file's bytes
        except Exception as error:
            return AdapterError(f"{ref.source} could not be loaded: {error!r}")
