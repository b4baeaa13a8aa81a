"""The real scheduler, step and adapter store, around a back end whose answers are checksums."""

import zlib
from array import array

from multigraft.adapter import AdapterRef, Resident
from multigraft.batch import NO_TOKEN, Outcome, Sampling, Scores
from multigraft.core.scheduler import Limits, Scheduler
from multigraft.core.step import run_step
from multigraft.lora.store import AdapterStore
from multigraft.request import Request, Rules

VOCAB = 50
RAISES, NAN = 100, 101  # tokens that make a step raise, and a row turn to NaN


def adapter(name, size=1):
    return AdapterRef(name, 0, size, read=None)


def request(prompt, max_tokens=4, adapters=(), seed=0, salt=None, **rules):
    return Request(
        prompt=tuple(prompt),
        rules=Rules(sampling=Sampling(temperature=1.0), vocab_size=VOCAB, **rules),
        max_tokens=max_tokens,
        seed=seed,
        adapters=tuple((ref, 1.0) for ref in adapters),
        cache_salt=salt,
    )


class Checksums:
    """Each slot sums its token, its adapters and every slot before it, as attention would."""

    def __init__(self, block_size, window):
        self.block_size, self.window, self.cache, self.batches = block_size, window, {}, []

    def run(self, batch):
        self.batches.append(batch)
        outcomes = [self._compute(work) for work in batch]
        if any(RAISES in work.tokens for work in batch):
            raise RuntimeError("a kernel failed")
        return outcomes

    def _compute(self, work):
        size, end = self.block_size, work.start + len(work.tokens)
        slots = [work.blocks[position // size] * size + position % size for position in range(end)]
        values = array("I", [self.cache[slot] for slot in slots[: work.start]])
        for slot, token in zip(slots[work.start :], work.tokens, strict=True):
            seen = values[max(len(values) + 1 - self.window, 0) :] if self.window else values
            self.cache[slot] = zlib.crc32(repr((token, work.adapters)).encode() + seen.tobytes())
            values.append(self.cache[slot])
        rows = values[end - len(work.targets) - bool(work.draw) :]
        scores = [
            Scores(row, target, (), ()) for row, target in zip(rows, work.targets, strict=False)
        ]
        token = (values[-1] + int(work.draw.uniform * VOCAB)) % VOCAB if work.draw else NO_TOKEN
        return Outcome(NAN not in work.tokens, token, scores)


class Record:
    def __init__(self):
        self.samples, self.prompt_scores, self.ends, self.num_cached = {}, None, [], None

    @property
    def answer(self):
        return self.samples, self.prompt_scores

    def on_start(self, adapter_digest, num_cached_tokens):
        assert self.num_cached is None
        self.num_cached = num_cached_tokens

    def on_prompt_scores(self, scores):
        assert self.prompt_scores is None and not self.samples
        self.prompt_scores = list(scores)

    def on_token(self, sample, token, scores, ending):
        assert not self.ends
        self.samples.setdefault(sample, []).append(token)
        return ending is not None

    def on_end(self, error):
        self.ends.append(error)


class World:
    def __init__(self, adapter_room=100, max_cpu_loras=None, **limits):
        roomy = {"block_size": 4, "num_blocks": 1000, "max_rows": 256, "max_num_seqs": 64}
        self.limits = Limits(break_even_context=50, **roomy | limits)
        self.loading = []
        self.store = AdapterStore(adapter_room, 1, max_cpu_loras, self.loading.append)
        self.scheduler = Scheduler(self.limits, self.store)
        self.backend = Checksums(self.limits.block_size, self.limits.window)

    def add(self, request):
        return self.scheduler.add(request, Record())

    def load(self, index=0):
        ref = self.loading.pop(index)
        self.store.loaded(ref, Resident(ref.source, ref.source))

    def step(self):
        plan = self.scheduler.schedule()
        run_step(self.scheduler, self.backend, plan)
        return plan

    def turn(self):
        """Finish the loads, and step. False when the engine thread would go to sleep."""
        while self.loading:
            self.load()
        return bool(self.step() or self.loading)

    def drain(self):
        assert not all(self.turn() for _ in range(20_000)), "it never comes to rest"
        scheduler = self.scheduler
        assert not (scheduler.running or scheduler.ready or scheduler.waiting.jobs)
        assert scheduler.blocks.num_used == 0


def alone(request, window=0):
    world = World(window=window, block_size=1000)
    job = world.add(request)
    world.drain()
    return job.listener.answer
