"""Starts the engine loop, and sends it commands from other threads."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from multigraft.api.outputs import Stats
from multigraft.backends.interface import Backend, DeviceLostError
from multigraft.core.adapter import AdapterRef
from multigraft.core.config import SchedulerConfig
from multigraft.core.speculation.interface import DraftModel
from multigraft.core.speculation.speculator import DraftLimits
from multigraft.engine.images.tower import LazyTower
from multigraft.engine.inputs import ProcessedRequest
from multigraft.engine.loop import EngineLoop
from multigraft.engine.output_queue import OutputQueue
from multigraft.engine.speculation import Speculation
from multigraft.errors import EngineClosedError

_SETTLE_SECONDS = 10.0
_JOIN_SECONDS = 60.0


class LoopClient:
    """All that other threads may do to the engine loop."""

    def __init__(self) -> None:
        # SimpleQueue.put is safe even inside a finalizer, which may run on any thread at any point.
        self.commands: SimpleQueue[Callable[[EngineLoop], None]] = SimpleQueue()
        self.closed: str | None = None  # the reason
        self.step_started: float | None = None  # on the monotonic clock
        self.min_hold_seconds = 0.0  # between two pieces of a stream
        self.stats: Stats
        self.adapter_refs: frozenset[AdapterRef] = frozenset()  # that are loaded or loading
        # These count the prompts with adapters, and those whose adapters were all loaded.
        self.num_adapter_queries = self.num_adapter_hits = 0
        self._settled: threading.Event | None = None
        self._thread: threading.Thread

    def start(
        self,
        backend: Backend,
        config: SchedulerConfig,
        max_cpu_loras: int | None,
        sweep: Callable[[], None],
        limits: DraftLimits | None = None,
        draft_model: DraftModel | None = None,
        draft_backend: Backend | None = None,
        tower: LazyTower | None = None,
    ) -> None:
        """Without `limits`, nothing is drafted. `draft_backend` gets a copy of each adapter."""
        speculation = Speculation(limits, config.shares_cache, draft_model) if limits else None
        loop = EngineLoop(
            self, backend, config, max_cpu_loras, sweep, speculation, draft_backend, tower
        )
        self._thread = threading.Thread(target=loop.run, name="multigraft-engine", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        if self.closed:
            raise EngineClosedError(self.closed)

    def submit(
        self, requests: dict[int, ProcessedRequest], output_queue: OutputQueue, streaming: bool
    ) -> None:
        self.check_open()
        self.commands.put(lambda loop: loop.add(requests, output_queue, streaming))
        self.check_open()  # The loop sets `closed` before it reads the commands a last time.

    def abort(self, output_queue: OutputQueue) -> None:
        self._change(lambda loop: loop.to_abort.add(output_queue))

    def preload(self, ref: AdapterRef) -> None:
        self._change(lambda loop: loop.store.preload(ref))

    def retire(self, ref: AdapterRef) -> None:
        self._change(lambda loop: loop.store.retire(ref))

    def settled_stats(self) -> Stats:
        """The stats, once they show every load, abort and unload that came before this call."""
        if self._settled and not self.closed:
            self._settled.wait(_SETTLE_SECONDS)
        return self.stats

    def close(self) -> None:
        self.closed = self.closed or "the engine is closed; make a new one"
        self.commands.put(lambda _: None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)

    def lose_device(self, error: DeviceLostError) -> None:
        self.closed = self.closed or f"the engine has stopped: {error}"
        self.commands.put(lambda _: None)

    def _change(self, command: Callable[[EngineLoop], None]) -> None:
        if not self.closed:
            self.commands.put(command)
            # The command goes first, so that a newer event from another thread covers it too.
            settled = self._settled = threading.Event()
            self.commands.put(lambda loop: loop.to_settle.append(settled))
