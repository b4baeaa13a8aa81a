"""The engine loop: the only thread that touches the scheduler, the adapters and the back end."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from multigraft.api.outputs import Stats
from multigraft.backends.interface import Backend, DeviceLostError
from multigraft.core.adapter import AdapterRef, LoadedAdapter
from multigraft.core.config import SchedulerConfig
from multigraft.core.group import SequenceGroup
from multigraft.core.images.task import EncodeTask, EncodingFactories
from multigraft.core.scheduler import Scheduler
from multigraft.core.step import run_step
from multigraft.engine.images.reader import PatchReader, ReadResult
from multigraft.engine.images.tower import LazyTower
from multigraft.engine.inputs import ProcessedRequest
from multigraft.engine.output_processor import OutputProcessor
from multigraft.engine.output_queue import OutputQueue, wake
from multigraft.engine.speculation import Speculation
from multigraft.errors import AdapterError, EngineClosedError, MultigraftError, OverloadedError
from multigraft.lora.events import defer_event
from multigraft.lora.loader import Loader, LoadResult, adapter_value_bytes
from multigraft.lora.store import AdapterStore
from multigraft.lora.versions import Held

if TYPE_CHECKING:
    from multigraft.engine.loop_client import LoopClient

logger = logging.getLogger("multigraft")

# Each piece of a stream costs its reader time on the cores that compute. So the more streams there
# are, the more of their tokens go out together. A first or a last token never waits.
_HOLD_SECONDS_EACH, _MAX_HOLD_SECONDS = 0.002, 0.1


@dataclass(frozen=True)
class ActiveRequest:
    """A request in the engine, and where its outputs go."""

    group: SequenceGroup
    output_queue: OutputQueue
    index: int


class EngineLoop:
    def __init__(
        self,
        client: "LoopClient",
        backend: Backend,
        config: SchedulerConfig,
        max_cpu_loras: int | None,
        sweep: Callable[[], None],
        speculation: Speculation | None = None,
        draft_backend: Backend | None = None,
        tower: LazyTower | None = None,
    ) -> None:
        def on_loaded(ref: AdapterRef, result: LoadResult) -> None:
            if isinstance(result, DeviceLostError):
                client.lose_device(result)
            elif not client.closed:
                client.commands.put(lambda loop: loop.loaded(ref, result))

        def on_read(task: EncodeTask, result: ReadResult) -> None:
            if isinstance(result, DeviceLostError):
                client.lose_device(result)
            elif not client.closed:
                client.commands.put(lambda loop: loop.take_patches(task, result))

        self._client, self._backend = client, backend
        self._loader = Loader(backend, on_loaded, sweep, draft_backend)
        self._reader = PatchReader(tower, on_read) if tower else None
        value_bytes = adapter_value_bytes(backend, draft_backend)
        self.store = AdapterStore(
            backend.adapter_budget_bytes, value_bytes, max_cpu_loras, self._loader.start
        )
        self.to_abort: set[OutputQueue] = set()
        self.to_settle: list[threading.Event] = []
        self._speculation = speculation
        self._scheduler = Scheduler(
            config, self.store, speculation.speculator if speculation else None
        )
        self._requests: dict[OutputProcessor, ActiveRequest] = {}
        self._with_output: dict[OutputProcessor, None] = {}
        self._last_users: dict[AdapterRef, SequenceGroup] = {}  # of retired adapters
        self._num_steps = 0
        self._delivered_at = 0.0
        self._publish_stats()

    def run(self) -> None:
        try:
            busy = False
            while not self._client.closed:
                self._run_commands(wait=not busy)
                busy = self._step()
        except Exception as error:
            # Every client gets this error's message, so the log may have it too.
            logger.exception("The engine has stopped.", extra={"is_public": True})
            self._client.closed = f"the engine has stopped: {type(error).__name__}: {error}"
        finally:
            self._shut_down()

    def add(
        self, requests: dict[int, ProcessedRequest], output_queue: OutputQueue, streaming: bool
    ) -> None:
        for index, processed in requests.items():
            if adapters := processed.request.adapters:
                self._client.num_adapter_queries += 1
                self._client.num_adapter_hits += all(self.store.has(ref) for ref, _ in adapters)
            for ref, _ in adapters:
                if isinstance(ref.version, Held):  # No name refers to it, so no unload frees it.
                    self.store.retire(ref)
            processor = OutputProcessor(
                processed, streaming, self._with_output.setdefault, output_queue.token_counts
            )
            group = self._scheduler.add(processed.request, processor, output_queue.caller)
            self._requests[processor] = ActiveRequest(group, output_queue, index)

    def loaded(
        self, ref: AdapterRef, result: LoadedAdapter | AdapterError | OverloadedError
    ) -> None:
        if not self.store.is_loading(ref):  # An overdue read has since ended, or lost its room.
            return
        if isinstance(result, LoadedAdapter):
            self.store.loaded(ref, result)
            return
        if isinstance(result, AdapterError):
            self.store.drop(ref)
        elif ref not in self.store.overdue:
            self.store.overdue.add(ref)
            defer_event("failure", ref.name or ref.source, reason=str(result))
        for group in self._groups():
            if ref in group.refs:
                self._scheduler.end(group, type(result)(*result.args))

    def take_patches(self, task: EncodeTask, result: EncodingFactories | MultigraftError) -> None:
        self._scheduler.encoder.take_patches(task, result, self._scheduler.end)

    def _groups(self) -> Iterable[SequenceGroup]:
        return (active.group for active in self._requests.values() if not active.group.ended)

    def _run_commands(self, wait: bool) -> None:
        commands = self._client.commands
        if wait:
            commands.get()(self)
        for _ in range(commands.qsize()):  # Later ones wait, or a flood would stop the steps.
            commands.get()(self)

    def _abort(self) -> None:
        """Abort in one pass, since thousands of callers may leave at once."""
        for active in self._requests.values():
            if active.output_queue in self.to_abort:
                self._scheduler.end(active.group)
        self.to_abort.clear()

    def _step(self) -> bool:
        if self.to_abort:
            self._abort()
        if self._speculation:
            self._speculation.before_schedule()
        plan, encoder = self._scheduler.schedule(), self._scheduler.encoder
        if encoder.tasks and self._reader:
            for task in encoder.open_tasks():
                self._reader.start(task)
        if self._with_output and not (plan or encoder.planned):
            # The loop now sleeps, as for an image's read, so no stream's tokens may be held.
            self._delivered_at = -math.inf
        self._publish_stats()
        if plan:
            self._client.step_started = time.monotonic()
            if self._speculation:
                self._speculation.before_step(plan)
            run_step(self._scheduler, self._backend, plan)
            if self._speculation:
                self._speculation.after_step(self._scheduler.drafts.error)
            self._client.step_started = None
            self._num_steps += 1
            self._publish_stats()
        if not encoder.planned:
            return bool(plan)
        # The step's tokens have gone out, and its time for speculation has been taken.
        self._client.step_started = time.monotonic()
        encoder.encode(self._scheduler.end)
        self._client.step_started = None
        self._publish_stats()
        return True

    def _publish_stats(self) -> None:
        """Stats go out before outputs, so that a caller with an output sees current stats."""
        scheduler, pool = self._scheduler, self._scheduler.cache.fullest()
        self._release_adapters()
        self._client.adapter_refs = self.store.refs
        num_seated = min(len(scheduler.running), scheduler.num_seats)
        self._client.stats = Stats(
            num_running=num_seated,
            num_waiting=scheduler.num_waiting + len(scheduler.running) - num_seated,
            num_preemptions=scheduler.num_preemptions,
            num_steps=self._num_steps,
            kv_blocks_used=pool.num_used,
            kv_blocks_total=pool.num_blocks,
            adapter_bytes_used=self.store.bytes_used,
            num_adapter_loads=self.store.num_loads,
            num_adapter_evictions=self.store.num_evictions,
            num_drafts=scheduler.drafts.num_drafts,
            num_draft_tokens=scheduler.drafts.num_draft_tokens,
            num_accepted_tokens=scheduler.drafts.num_accepted_tokens,
            num_accepted_tokens_per_pos=scheduler.drafts.num_accepted_tokens_per_pos,
            num_crops_encoded=scheduler.encoder.num_encoded,
            num_image_cache_queries=scheduler.encoder.num_queries,
            num_image_cache_hits=scheduler.encoder.num_hits,
            image_cache_bytes_used=scheduler.encoder.cache.num_bytes,
        )
        self._deliver()

    def _release_adapters(self) -> None:
        """Drop the retired adapters that no request wants.

        The requests are searched for an adapter only once its last known user has ended.
        """
        store, users = self.store, self._last_users
        for ref in [ref for ref, group in users.items() if group.ended]:
            del users[ref]
        if unknown := {ref for ref in store.retired.difference(users) if not store.is_loading(ref)}:
            users.update((ref, group) for group in self._groups() for ref in group.refs & unknown)
            store.drop_retired(set(users))

    def _deliver(self) -> None:
        output_queues, now = set(), time.monotonic()
        hold = min(_HOLD_SECONDS_EACH * (len(self._with_output) - 1), _MAX_HOLD_SECONDS)
        hold = max(hold, self._client.min_hold_seconds)
        if is_due := bool(self._with_output) and now - self._delivered_at >= hold:
            self._delivered_at = now
        for processor in [
            each for each in self._with_output if each.is_urgent or (is_due and self._is_read(each))
        ]:
            del self._with_output[processor]
            active = self._requests.pop(processor) if processor.ended else self._requests[processor]
            active.output_queue.put(active.index, processor.take_output())
            output_queues.add(active.output_queue)
        wake(output_queues)
        while self.to_settle:
            self.to_settle.pop().set()

    def _is_read(self, processor: OutputProcessor) -> bool:
        """Tokens that wait here take a few bytes each, and as unread outputs a kilobyte."""
        return not (processor.is_compact and self._requests[processor].output_queue.is_backed_up)

    def _shut_down(self) -> None:
        self._client.closed = self._client.closed or "the engine has stopped"
        self._run_commands(wait=False)
        # This bypasses the scheduler, whose state may be what went wrong.
        for processor in self._requests:
            if not processor.ended:
                processor.on_end(EngineClosedError(self._client.closed))
        self._deliver()
        self._client.adapter_refs = frozenset()  # A ref holds the weights that came as tensors.
        self._client.stats = replace(
            self._client.stats,
            num_running=0,
            num_waiting=0,
            kv_blocks_used=0,
            adapter_bytes_used=0,
            image_cache_bytes_used=0,
        )
        self._loader.close()
        if self._reader:
            self._reader.close()
