"""The real scheduler and adapter store, stepped by hand around the simulator's back end."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from multigraft.backends.cache_size import CacheSize
from multigraft.backends.interface import Sampling, SequenceOutput
from multigraft.core.adapter import AdapterRef, LoadedAdapter
from multigraft.core.config import SchedulerConfig
from multigraft.core.request import NO_TENANT, Request, SamplingRules
from multigraft.core.scheduler import Scheduler
from multigraft.core.step import run_step
from multigraft.lora.store import AdapterStore
from tests.simulation import model
from tests.simulation.tower import Tower, with_placeholders


def adapter(name, size=1):
    return AdapterRef(name, 0, size, read=None)


def request(
    prompt, max_tokens=4, adapters=(), seed=0, salt=None, tenant=NO_TENANT, priority=0, **rules
):
    return Request(
        prompt=tuple(prompt),
        rules=SamplingRules(sampling=Sampling(temperature=1.0), vocab_size=model.VOCAB, **rules),
        max_tokens=max_tokens,
        seed=seed,
        adapters=tuple((ref, 1.0) for ref in adapters),
        cache_salt=salt,
        tenant=tenant,
        priority=priority,
    )


class Logged(model.Hashes):
    def __init__(self, config):
        super().__init__(config)
        self.batches = []

    def run(self, batch):
        self.batches.append(batch)
        return super().run(batch)


class Blank:
    """Has no cache, so that long prompts are quick. The simulator checks the answers."""

    def __init__(self, config):
        self.num_computed = self.num_snapshots = 0

    def run(self, batch):
        self.num_computed += sum(len(each.tokens) for each in batch)
        self.num_snapshots += sum(len(each.state_writes[:-1]) for each in batch)
        return [
            SequenceOutput(
                *(True, [1] * len(each.sample_specs), ()),
                hidden=np.zeros((each.num_hidden, 1)) if each.num_hidden else None,
            )
            for each in batch
        ]


class Record:
    def __init__(self):
        self.samples, self.hidden, self.ends, self.num_cached = {}, [], [], None

    def on_start(self, adapter_digest, num_cached_tokens):
        self.num_cached = num_cached_tokens

    def on_hidden(self, hidden, head):
        self.hidden += hidden[:, 0].tolist()

    def on_token(self, sample, token, scores, finish_reason):
        self.samples.setdefault(sample, []).append(token)
        return finish_reason is not None

    def on_end(self, error):
        self.ends.append(error)


class World:
    def __init__(
        self, backend=Logged, adapter_room=100, max_cpu_loras=None, speculator=None, **config
    ):
        roomy = {"block_size": 4, "windows": (0,), "max_rows": 256, "max_num_seqs": 64}
        num_tables = len((roomy | config)["windows"])
        size = (config.pop("num_blocks", 1000),) * num_tables, config.pop("num_slots", 0)
        roomy["cache_size"] = CacheSize(*size)
        self.config = SchedulerConfig(**{"break_even_context": 50} | roomy | config)
        self.loading = []
        self.store = AdapterStore(adapter_room, 1, max_cpu_loras, self.loading.append)
        self.scheduler = Scheduler(self.config, self.store, speculator)
        self.backend = backend(self.config)
        self.tower, self.reading = Tower(self.config.images), []

    def add(self, request, caller=None):
        return self.scheduler.add(request, Record(), caller)

    def with_images(self, request, pictures, grids, start=1):
        """The pictures follow each other in the prompt, and each has crops of these grids."""
        spans = []
        for picture in pictures:
            spans += self.tower.spans(picture, grids, spans[-1].stop + 1 if spans else start, gap=1)
        prompt = (*request.prompt[:1] * spans[-1].stop, *request.prompt)
        return replace(request, prompt=with_placeholders(prompt, spans), images=tuple(spans))

    def read_images(self):
        for task in self.reading:
            factories = self.tower.lazy.prepare(task.image, task.blend)
            self.scheduler.encoder.take_patches(task, factories, self.scheduler.end)
        self.reading.clear()

    def load(self, index=0):
        ref = self.loading.pop(index)
        self.store.loaded(ref, LoadedAdapter(ref.source, SimpleNamespace(content=hash(ref))))

    def step(self):
        plan = self.scheduler.schedule()
        self._run(plan)
        return plan

    def step_with_starts(self):
        """Like `step`, with the position at which each chunk starts."""
        plan = self.scheduler.schedule()
        chunks = [(sequence, sequence.num_computed, count) for sequence, count in plan]
        self._run(plan)
        return chunks

    def _run(self, plan):
        self.reading += self.scheduler.encoder.open_tasks()
        run_step(self.scheduler, self.backend, plan)
        self.tower.pieces.clear()
        self.scheduler.encoder.encode(self.scheduler.end)

    def turn(self):
        """Finish the loads, and step. False when the engine thread would go to sleep."""
        while self.loading:
            self.load()
        self.read_images()
        return bool(self.step() or self.loading or self.reading or self.tower.pieces)

    def drain(self):
        assert not all(self.turn() for _ in range(20_000)), "it never comes to rest"
        scheduler = self.scheduler
        assert not (scheduler.running or scheduler.num_waiting or scheduler.policy.calls)
        assert scheduler.cache.fullest().num_used == 0


def alone(request, config=None):
    samples = model.alone(request, (), config or World().config, stop_text=None)
    return {sample: solo.tokens[len(request.prompt) :] for sample, solo in enumerate(samples)}
