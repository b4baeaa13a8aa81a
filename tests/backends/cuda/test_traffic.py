"""Graphs and running ahead against eager steps, under a real scheduler."""

import random
from collections import Counter

import numpy as np

from multigraft.backends.cuda.steps.staging import Staging
from multigraft.backends.interface import Sampling
from multigraft.core.adapter import AdapterRef, LoadedAdapter
from multigraft.core.config import SchedulerConfig
from multigraft.core.request import Request, SamplingRules
from multigraft.core.scheduler import Scheduler
from multigraft.core.step import run_step
from multigraft.lora.store import AdapterStore
from tests.backends.cuda.test_steps import EXACT, ONE_LAYER
from tests.backends.programs import VOCAB_SIZE, random_adapter
from tests.backends.rig import Rig

RUNNER = "multigraft.backends.cuda.steps.runner"
SAMPLINGS = [
    Sampling(temperature=1),
    Sampling(repetition_penalty=3, frequency_penalty=1),
    Sampling(logit_bias=((5, 2.0), (9, 1.5)), presence_penalty=2, temperature=0.7),
]


class Record:
    def __init__(self):
        self.samples, self.ends = {}, []

    def on_start(self, adapter_digest, num_cached_tokens):
        pass

    def on_token(self, sample, token, scores, finish_reason):
        self.samples.setdefault(sample, []).append((token, scores.value))
        return finish_reason is not None

    def on_end(self, error):
        self.ends.append(error)


class Traffic:
    """A real scheduler with few blocks, under one seed's arrivals."""

    def __init__(self, seed, **options):
        self.backend = Rig(EXACT, ONE_LAYER, max_num_batched_tokens=48, **options).backend
        config = SchedulerConfig(
            block_size=16,
            cache_size=self.backend.cache_size._replace(num_blocks=(4,)),
            windows=(0,),
            max_rows=48,
            max_num_seqs=4,
            break_even_context=1000,
            runs_ahead=self.backend.runs_ahead,
        )
        self._loading, self.seen, self.records = [], Counter(), []
        self._store = AdapterStore(2, 1, None, self._loading.append)
        self.scheduler, self._rng = Scheduler(config, self._store), random.Random(seed)
        self._refs = [AdapterRef(name, 0, 1, read=None) for name in "ab"]

    def add(self):
        rng, number = self._rng, len(self.records)
        rules = SamplingRules(
            sampling=SAMPLINGS[number % 3],
            vocab_size=VOCAB_SIZE,
            num_samples=1 + (number == 2),
            banned=(7,) * (number % 2),
            num_logprobs=0,
        )
        request = Request(
            prompt=rng.choices(range(VOCAB_SIZE), k=rng.randint(13, 15)),
            rules=rules,
            max_tokens=rng.randint(4, 6),
            seed=number,
            adapters=((self._refs[number % 2], 1.0),) * (number % 3 > 0),
        )
        self.records.append(Record())
        return self.scheduler.add(request, self.records[-1])

    def run(self, batch):
        outputs = self.backend.run(batch)
        self.seen["deferred"] += any(output.deferred for output in outputs)
        return outputs

    def step(self):
        for ref in self._loading:
            modules = random_adapter(ONE_LAYER, {"v": 3}, ord(ref.source))
            self._store.loaded(
                ref, LoadedAdapter(ref.source, self.backend.prepare_adapter(modules))
            )
        self._loading.clear()
        run_step(self.scheduler, self, self.scheduler.schedule())


def test_graphs_and_running_ahead_answer_as_eager_steps_do(monkeypatch):
    monkeypatch.setattr(f"{RUNNER}._STEADY_STEPS", 1)
    monkeypatch.setattr(f"{RUNNER}._STEPS_AFTER_WASTE", 1)
    eager, fast = Traffic(3, enforce_eager=True), Traffic(3)
    for _ in range(5):
        eager.add()
    while not all(record.ends for record in eager.records):
        eager.step()

    def fail_once(staging, sections):
        """The host has noted a new block table by now, and the device will never get it."""
        if "places" not in sections or fast.seen["failed"]:
            return upload(staging, sections)
        fast.seen["failed"] += 1
        raise RuntimeError

    groups, upload = [], Staging.upload
    for step in range(100):
        if step in (0, 1, 2, 3, 8):
            groups.append(fast.add())
        if step == 8:
            monkeypatch.setattr(Staging, "upload", fail_once)
        if step == 5:
            fast.scheduler.end(groups[1])
        fast.step()
    assert fast.seen["deferred"] > 1 and fast.seen["failed"] and fast.scheduler.num_preemptions
    for number, (found, wanted) in enumerate(zip(fast.records, eager.records, strict=True)):
        assert found.ends == [None] and found.samples.keys() == wanted.samples.keys()
        for sample, own in found.samples.items():
            whole = wanted.samples[sample]
            assert (len(own) < len(whole)) == (number == 1)
            np.testing.assert_allclose(own, whole[: len(own)], atol=1e-3)
