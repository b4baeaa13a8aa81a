"""The one thread that touches the scheduler, the adapter store and the back end."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from queue import SimpleQueue

from multigraft.adapter import AdapterRef, Resident
from multigraft.batch import Backend, DeviceLostError
from multigraft.core.scheduler import Limits, Scheduler
from multigraft.core.sequence import Job
from multigraft.core.step import run_step
from multigraft.core.waiting import refs_of
from multigraft.engine.door import Ticket
from multigraft.engine.loader import Loaded, Loader
from multigraft.engine.mailbox import Mailbox, wake
from multigraft.engine.reporter import Reporter
from multigraft.errors import AdapterError, EngineClosedError
from multigraft.lora.store import AdapterStore
from multigraft.outputs import Stats

logger = logging.getLogger("multigraft")

_SETTLE_SECONDS = 10.0
_JOIN_SECONDS = 60.0
# Each piece of a stream costs its reader time on the cores that compute. So the more streams there
# are, the more of their tokens go out together. A first or a last token never waits.
_HOLD_SECONDS_EACH, _MAX_HOLD_SECONDS = 0.002, 0.1


@dataclass(frozen=True)
class Entry:
    """A request in the engine, and where its outputs go."""

    job: Job
    mailbox: Mailbox
    index: int


class Inbox:
    """All that other threads may do to the engine. It keeps none of the engine's memory alive."""

    def __init__(self) -> None:
        # Its put is safe even inside a finalizer, which may run on any thread at any point.
        self.commands: SimpleQueue[Callable[[Owner], None]] = SimpleQueue()
        self.closed: str | None = None  # the reason
        self.step_started: float | None = None  # on the monotonic clock
        self.min_hold_seconds = 0.0  # between two pieces of a stream
        self.stats: Stats
        self.adapter_sources: frozenset[str] = frozenset()  # of those in memory
        # Prompts with adapters, and those that found them all loaded.
        self.num_adapter_queries = self.num_adapter_hits = 0
        self._settled: threading.Event | None = None
        self._thread: threading.Thread

    def start(self, backend: Backend, limits: Limits, max_cpu_loras: int | None) -> None:
        owner = Owner(self, backend, limits, max_cpu_loras)
        self._thread = threading.Thread(target=owner.run, name="multigraft-engine", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        if self.closed:
            raise EngineClosedError(self.closed)

    def submit(self, tickets: dict[int, Ticket], mailbox: Mailbox, streaming: bool) -> None:
        self.check_open()
        self.commands.put(lambda owner: owner.add(tickets, mailbox, streaming))
        self.check_open()  # The owner sets `closed` before it reads the commands a last time.

    def abort(self, mailbox: Mailbox) -> None:
        self._change(lambda owner: owner.to_abort.add(mailbox))

    def retire(self, ref: AdapterRef) -> None:
        self._change(lambda owner: owner.store.retire(ref))

    def settled_stats(self) -> Stats:
        """The figures, once they show every abort and unload that came before this call."""
        if self._settled and not self.closed:
            self._settled.wait(_SETTLE_SECONDS)
        return self.stats

    def close(self) -> None:
        self.closed = self.closed or "the engine is closed; make a new one"
        self.commands.put(lambda _: None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)

    def _change(self, command: Callable[["Owner"], None]) -> None:
        if not self.closed:
            self.commands.put(command)
            # In this order, an event that another thread puts in its place is also behind it.
            settled = self._settled = threading.Event()
            self.commands.put(lambda owner: owner.to_settle.append(settled))


class Owner:
    def __init__(
        self, inbox: Inbox, backend: Backend, limits: Limits, max_cpu_loras: int | None
    ) -> None:
        def on_loaded(ref: AdapterRef, result: Loaded) -> None:
            if isinstance(result, DeviceLostError):
                inbox.closed = inbox.closed or f"the engine has stopped: {result}"
                inbox.commands.put(lambda _: None)
            elif not inbox.closed:
                inbox.commands.put(lambda owner: owner.loaded(ref, result))

        self._inbox, self._backend = inbox, backend
        self._loader = Loader(backend, on_loaded)
        self.store = AdapterStore(
            backend.adapter_budget_bytes, backend.bytes_per_value, max_cpu_loras, self._loader.start
        )
        self.to_abort: set[Mailbox] = set()
        self.to_settle: list[threading.Event] = []
        self._scheduler = Scheduler(limits, self.store)
        self._entries: dict[Reporter, Entry] = {}
        self._with_news: dict[Reporter, None] = {}
        self._num_steps = 0
        self._delivered_at = 0.0
        self._publish()

    def run(self) -> None:
        try:
            busy = False
            while not self._inbox.closed:
                self._obey(wait=not busy)
                busy = self._step()
        except Exception as error:
            logger.exception("The engine has stopped.")
            self._inbox.closed = f"the engine has stopped: {type(error).__name__}: {error}"
        finally:
            self._shut_down()

    def add(self, tickets: dict[int, Ticket], mailbox: Mailbox, streaming: bool) -> None:
        for index, ticket in tickets.items():
            if adapters := ticket.request.adapters:
                self._inbox.num_adapter_queries += 1
                self._inbox.num_adapter_hits += all(self.store.has(ref) for ref, _ in adapters)
            reporter = Reporter(ticket, streaming, self._with_news.setdefault)
            self._entries[reporter] = Entry(
                self._scheduler.add(ticket.request, reporter), mailbox, index
            )

    def loaded(self, ref: AdapterRef, result: Resident | AdapterError) -> None:
        if isinstance(result, Resident):
            self.store.loaded(ref, result)
            return
        self.store.drop(ref)
        for job in self._jobs():
            if ref in refs_of([job]):
                self._scheduler.end(job, type(result)(*result.args))

    def _jobs(self) -> Iterable[Job]:
        return (entry.job for entry in self._entries.values() if not entry.job.ended)

    def _obey(self, wait: bool) -> None:
        commands = self._inbox.commands
        if wait:
            commands.get()(self)
        for _ in range(commands.qsize()):  # and no later ones, or a flood would stop the steps
            commands.get()(self)

    def _abort(self) -> None:
        """One pass for all, since thousands of callers may leave at once."""
        for entry in self._entries.values():
            if entry.mailbox in self.to_abort:
                self._scheduler.end(entry.job)
        self.to_abort.clear()

    def _step(self) -> bool:
        if self.to_abort:
            self._abort()
        plan = self._scheduler.schedule()
        self._publish()
        if plan:
            self._inbox.step_started = time.monotonic()
            run_step(self._scheduler, self._backend, plan)
            self._inbox.step_started = None
            self._num_steps += 1
            self._publish()
        return bool(plan)

    def _publish(self) -> None:
        """The figures go first, so that a caller who has its answer sees them up to date."""
        scheduler = self._scheduler
        if self.store.retired:
            self.store.drop_retired(refs_of(self._jobs()))
        self._inbox.adapter_sources = self.store.sources
        self._inbox.stats = Stats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.ready) + len(scheduler.waiting),
            num_preemptions=scheduler.num_preemptions,
            num_steps=self._num_steps,
            kv_blocks_used=scheduler.blocks.num_used,
            kv_blocks_total=scheduler.blocks.num_blocks,
            adapter_bytes_used=self.store.bytes_used,
        )
        self._deliver()

    def _deliver(self) -> None:
        mailboxes, now = set(), time.monotonic()
        hold = min(_HOLD_SECONDS_EACH * (len(self._with_news) - 1), _MAX_HOLD_SECONDS)
        hold = max(hold, self._inbox.min_hold_seconds)
        if is_due := bool(self._with_news) and now - self._delivered_at >= hold:
            self._delivered_at = now
        for reporter in [each for each in self._with_news if is_due or each.is_urgent]:
            del self._with_news[reporter]
            entry = self._entries.pop(reporter) if reporter.ended else self._entries[reporter]
            entry.mailbox.letters.put((entry.index, reporter.take_news()))
            mailboxes.add(entry.mailbox)
        wake(mailboxes)
        while self.to_settle:
            self.to_settle.pop().set()

    def _shut_down(self) -> None:
        self._inbox.closed = self._inbox.closed or "the engine has stopped"
        self._obey(wait=False)
        # Past the scheduler, whose state may be what went wrong.
        for reporter in self._entries:
            if not reporter.ended:
                reporter.on_end(EngineClosedError(self._inbox.closed))
        self._deliver()
        self._inbox.stats = replace(
            self._inbox.stats, num_running=0, num_waiting=0, kv_blocks_used=0, adapter_bytes_used=0
        )
        self._loader.close()
