"""Runs the engine thread's real loop on the calling thread, in a world that one seed decides.

The world moves whenever the loop looks at its inbox. It has a phase of traffic and faults, and then
one without, in which all must drain. Some seeds go to the floods of `shares.py` instead.
"""

import random
import sys
import threading
from collections import Counter, deque
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from multigraft.core import admission, policy, scheduler, snapshots, waiting
from multigraft.core.step import run_step
from multigraft.engine import loop, speculation
from multigraft.engine.loop_client import LoopClient
from multigraft.engine.output_processor import OutputProcessor
from multigraft.engine.output_queue import OutputQueue
from multigraft.errors import AdapterError, EngineClosedError, GenerationError
from tests.simulation import accounts
from tests.simulation.broken import Broken, escapes
from tests.simulation.callers import Caller
from tests.simulation.draft_model import COST, CheckedDraftModel
from tests.simulation.images import Images, with_images
from tests.simulation.machine import Device, Folders, SlowLoader
from tests.simulation.model import STOP_TEXT
from tests.simulation.shares import simulate_floods
from tests.simulation.speculators import make_speculation
from tests.simulation.traffic import draw_evaluated, draw_kind, draw_processed, draw_setup
from tests.simulation.waits import Waits

_FLOOD_EVERY = 8  # seeds
_KINDS_EVERY = 3  # seeds, which have requests for hidden states, and activated LoRA
_EVALUATED_EVERY = 7  # seeds, which have transient requests, and requests with targets
_IMAGES_EVERY = 5  # seeds
_MAX_TICKS = 5000  # far more than any seed's tokens, at one a step


class _StrictOutputProcessor(OutputProcessor):
    """The real output processor would merge two ends between deliveries into one output."""

    def __init__(self, callers, processed, *arguments):
        super().__init__(processed, *arguments)
        self._caller = callers.get(id(processed.request))

    def on_hidden(self, hidden, head):
        """The caller gets the rows themselves, which a mean would hide."""
        rows, request = self._caller.hidden, self._caller.request
        rows += hidden[:, 0].tolist()
        if len(rows) == len(request.prompt) - request.first_hidden:
            self._finish(0, "stop")

    def on_token(self, sample, token, scores, finish_reason):
        finish_reason = "stop" if token == STOP_TEXT else finish_reason
        return super().on_token(sample, token, scores, finish_reason)

    @escapes
    def on_end(self, error):
        assert not self.ended, "a request ended twice"
        super().on_end(error)


def simulate(seed):
    """Raises if a check fails. Returns a count of what happened."""
    try:
        if seed % _FLOOD_EVERY == _FLOOD_EVERY - 1:
            return simulate_floods(seed // _FLOOD_EVERY)
        with ExitStack() as patches:
            return Simulation(seed, patches).run()
    except (Broken, Exception) as error:
        failure = error.__cause__ if isinstance(error, Broken) else error
    failure.add_note(f"Seed {seed}. Replay it: make simulate FIRST={seed} COUNT=1")
    raise failure


class Simulation:
    def __init__(self, seed, patches):
        self.rng, self.seen = random.Random(seed), Counter()
        setup, has_images = draw_setup(self.rng), seed % _IMAGES_EVERY == _IMAGES_EVERY - 1
        self.setup = setup = with_images(self.rng, setup) if has_images else setup
        self.now, self.num_ticks, self.is_swept = 0.0, 0, False
        self.calls, self.woken, self.open = {}, [], {}  # by queue; queues; by request's id
        self.commands, self.owners, self.held_since = deque(), {}, {}
        self.arrived, self._has_kinds = [], seed % _KINDS_EVERY == 0
        self._has_evaluated = seed % _EVALUATED_EVERY == 0
        self.device = Device(setup, self.happens, self.rng, self._blame)
        self.folders = Folders(self.happens, self.rng, has_images)
        self.images = Images(self, patches) if has_images else None
        for module, name, value in [
            (waiting, "MAX_OVERTAKES", setup.max_overtakes),
            (admission, "_LOOKAHEAD", setup.lookahead),
            (scheduler, "EXPECTED_GROWTH", setup.expected_growth),
            (policy, "MAX_UNSEATED", setup.max_unseated),
            (waiting, "_MAX_REFUSALS", setup.max_refusals),
            (snapshots, "INTERVAL", setup.snapshot_interval),
            (snapshots, "PROMPT_TAIL", setup.prompt_tail),
            (loop, "Loader", SlowLoader),
            (loop, "OutputProcessor", partial(_StrictOutputProcessor, self.open)),
            (loop, "time", SimpleNamespace(monotonic=lambda: self.now)),
            (loop, "logger", SimpleNamespace(exception=lambda *_, **__: self._on_crash())),
            (loop, "run_step", self._run_step),
            (speculation, "time", SimpleNamespace(perf_counter=self._device_seconds)),
            (speculation, "logger", SimpleNamespace(error=lambda *_, **__: None)),
        ]:
            patches.enter_context(patch.object(module, name, value))
        self.client = LoopClient()
        self.client._thread = threading.current_thread()
        self.client.commands = SimpleNamespace(
            put=self.commands.append, get=self._get, qsize=self._look
        )
        self.draft_model = model = CheckedDraftModel(self) if setup.speculator == "model" else None
        copier = model.device if model and model.carries_adapters else None
        self.adapter_devices = [self.device, copier] if copier else [self.device]
        self.device.adapter_budget_bytes *= len(self.adapter_devices)
        drafting = setup.speculator and make_speculation(self, model)
        self.speculator = drafting and drafting.speculator
        self.loop = loop.EngineLoop(
            *(self.client, self.device, setup.config, setup.max_cpu_loras, None, drafting, copier),
            self.images and self.images.tower,
        )
        self.scheduler, self.store = self.loop._scheduler, self.loop.store
        self.loader = self.loop._loader
        self.waits = Waits(self.scheduler, self.store, setup, self.seen)
        self._real_schedule, self.scheduler.schedule = self.scheduler.schedule, self._schedule

    def run(self):
        self.loop.run()
        for caller in self.open.values():
            caller.excuses.add(EngineClosedError)
        self._read_items()
        assert not self.open, "the engine stopped, and a caller was not told"
        self.seen.update(
            steps=self.client.stats.num_steps, preempted=self.scheduler.num_preemptions
        )
        return self.seen

    # Where the engine calls the world.

    @escapes
    def _look(self):
        """Between two steps."""
        if not self.client.closed:
            self._check()
            self._tick()
        return len(self.commands)

    @escapes
    def _get(self):
        if not self.commands:
            self._check()
            assert not self.held_since, "the engine sleeps on a stream's tokens"
            assert not self.open or self._has_threads, "the engine sleeps, and a request hangs"
            assert not self.client._settled or self.client._settled.is_set(), "stats() would hang"
        while not self.commands:
            if self._has_faults or self._has_threads:
                self._tick()
            else:
                self._wind_down()
        return self.commands.popleft()

    @escapes
    def _schedule(self):
        self.waits.before([*self.loop._groups()])
        scoring = [each for each in self.scheduler.running if each.group.request.targets]
        plan = self._real_schedule()
        self.seen["preempted with targets"] += sum(
            each not in self.scheduler.running and not each.group.ended for each in scoring
        )
        accounts.check_plan(plan, self.setup.config)
        accounts.check_writes(plan, self.scheduler, self.seen)
        accounts.check_owners(plan, self.owners, self.setup.config)
        self.waits.after(plan)
        if self.images:
            self.images.check_plan(plan)
        for sequence, count in plan:
            group, start = sequence.group, sequence.num_computed
            self.seen["chunk ended at an activation"] += start + count in group.activations
            self.seen["drafted after an activation"] += bool(sequence.draft and group.activations)
        return plan

    def _run_step(self, scheduler, backend, plan):
        drafted = [sequence for sequence, _ in plan if sequence.draft]
        if self.speculator:
            self.speculator.before_step(plan)
        run_step(scheduler, backend, plan)
        self._check_step(drafted)

    @escapes
    def _check_step(self, drafted):
        if self.speculator:
            self.speculator.after_step(self.scheduler)
        for sequence in drafted:
            if solo := self.caller_of(sequence).solo:
                values = solo[sequence.sample].values
                accounts.check_published(sequence, values, self.scheduler.cache, self.device)

    def _device_seconds(self):
        return self.device.seconds + (
            COST * self.draft_model.device.seconds if self.draft_model else 0
        )

    def _blame(self, seq_input):
        """A fault in a step with a draft is no excuse, since the step can be run without it."""
        [sequence] = [each for each in self.scheduler.running if each.blocks is seq_input.blocks]
        if not sequence.draft:
            self.caller_of(sequence).excuses.add(GenerationError)

    def caller_of(self, sequence):
        return self.open[id(sequence.group.request)]

    @escapes
    def _on_crash(self):
        if not self.device.is_lost:
            raise sys.exception()

    # The world.

    @property
    def _has_faults(self):
        return self.num_ticks < self.setup.num_ticks

    @property
    def _has_threads(self):
        return bool(self.loader.pending or (self.images and self.images.reads))

    def happens(self, fault, weight):
        if happens := self._has_faults and self.rng.random() < weight * self.setup.fault_rate:
            self.seen[fault] += 1
        return happens

    def _tick(self):
        rng, self.num_ticks = self.rng, self.num_ticks + 1
        assert self.num_ticks < _MAX_TICKS, "it never drains"
        self.now += rng.choice([0.001, 0.001, 0.03])
        if self._has_faults and rng.random() < self.setup.arrival_rate:
            self._arrive()
        if self.calls and self.happens("abort", 1):
            output_queue = rng.choice(list(self.calls)[-4:])
            for caller in self.calls[output_queue].values():
                caller.aborted = True
            self.client.abort(output_queue)
        if self.happens("rewrite", 1):
            old = self.folders.rewrite()
            if rng.random() < 0.5:  # else no one watches the folder
                self.client.retire(old)
        if self.happens("unload", 0.5):
            self.client.retire(rng.choice(self.folders.refs))
        for ref in list(self.loader.pending):
            if rng.random() < self.setup.load_rate:
                self._finish_load(ref)
        if self.images:
            self.images.tick()
        if self.happens("closed early", 0.03):
            self.client.close()

    def _arrive(self):
        output_queue = OutputQueue(lambda: self.woken.append(number))
        number, is_streaming, requests, callers = len(self.calls), self.rng.random() < 0.4, {}, {}
        tenant = self.rng.choice(self.setup.tenants)
        for index in range(self.rng.choice([1, 1, 1, 3])):
            name = f"{number}.{index}"
            processed = draw_processed(
                self.rng, self.setup, self.folders.refs, name, self.arrived, tenant
            )
            self.arrived.append(processed)
            if self._has_kinds:
                processed = draw_kind(self.rng, processed)
            if self.images:
                processed = self.images.add_to(processed)
            if self._has_evaluated:
                processed = draw_evaluated(self.rng, processed)
            blend, towers = (
                tuple((contents[ref], by) for ref, by in processed.request.adapters)
                for contents in (self.folders.contents, self.folders.towers)
            )
            caller = Caller(processed, blend, self.setup.config, towers)
            caller.is_streaming = is_streaming
            requests[index], callers[index], self.open[id(processed.request)] = (
                processed,
                caller,
                caller,
            )
        self.calls[output_queue] = callers
        self.client.submit(requests, output_queue, is_streaming)

    def _finish_load(self, ref):
        if isinstance(result := self.loader.finish(ref), AdapterError):
            for caller in self.open.values():
                if any(ref == own for own, _ in caller.request.adapters):
                    caller.excuses.add(type(result))

    def _wind_down(self):
        accounts.check_at_rest(self.scheduler, self.client.stats)
        assert not self.loop._requests, "the engine remembers a request that has ended"
        if self.setup.speculator in ("lookup", "model"):
            accounts.check_speculator_at_rest(self.speculator)
        if self.is_swept:
            assert not (self.client.stats.adapter_bytes_used or self.store.retired), "adapters leak"
            self.client.close()
        else:
            self.is_swept = True
            for ref in self.folders.contents:
                self.client.retire(ref)

    def _check(self):
        self._read_items()
        accounts.check_blocks(self.scheduler, self.setup.config)
        if self.images:
            self.images.check()
        if self.draft_model:
            self.draft_model.check(self.scheduler.running)
        assert all(map(self.store.is_loading, self.loader.pending)), "a load has lost its bytes"
        accounts.check_adapters(self.store, self.setup, self.adapter_devices)
        for output_processor in self.loop._with_output:
            since = self.held_since.setdefault(output_processor._processed.raw.request_id, self.now)
            assert self.now - since <= loop._MAX_HOLD_SECONDS, "a stream's tokens are held back"

    def _read_items(self):
        """Like a real caller, a simulated caller reads only when it is woken."""
        output_queues = list(self.calls) if self.woken else ()
        for output_queue in [output_queues[number] for number in self.woken]:
            while not output_queue.items.empty():
                index, letter = output_queue.items.get()
                caller = self.calls[output_queue][index]
                caller.receive(letter)
                self.held_since.pop(caller.name, None)
                if caller.output:
                    del self.open[id(caller.request)]
                    self.seen["answered"] += letter.error is None and not caller.aborted
                    self.seen["blended"] += len(caller.blend) > 1 and caller.num_tokens > 0
                    self.seen["pooled"] += bool(caller.hidden)
                    self.seen["scored"] += bool(caller.request.targets) and not letter.error
                    self.seen["cached"] += letter.num_cached_tokens > 0
                    if letter.num_cached_tokens:
                        config, starts = self.setup.config, caller.request.activations
                        self.seen["cached into an image"] += any(
                            span.start < letter.num_cached_tokens < span.stop
                            for span in caller.request.images
                        )
                        self.seen["cached and pooled"] += bool(caller.hidden)
                        self.seen["cached with targets"] += bool(caller.request.targets)
                        self.seen["cached up to an activation"] += (
                            min(starts, default=0) >= letter.num_cached_tokens
                        )
                        self.seen["cached with state"] += config.cache_size.num_slots > 0
                        self.seen["cached past a window"] += any(
                            0 < window < letter.num_cached_tokens for window in config.windows
                        )
        self.woken.clear()
