"""Passes launched ahead, and the lists that stay on the device. Neither may change an answer."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.steps.device_lists import DeviceLists, checked
from multigraft.backends.cuda.steps.forward import Forward
from multigraft.backends.cuda.steps.staging import Staging
from multigraft.backends.interface import Sampling
from multigraft.core.adapter import AdapterRef, LoadedAdapter
from multigraft.core.request import Request, SamplingRules
from multigraft.core.scheduler import Scheduler, SchedulerConfig
from multigraft.core.step import run_step
from multigraft.lora.store import AdapterStore
from multigraft.model.program import build_program
from tests.backends import programs
from tests.backends.cuda.targets import PLACE
from tests.backends.cuda.test_steps import EXACT, ONE_LAYER, decode, started
from tests.backends.programs import VOCAB_SIZE, random_adapter
from tests.backends.rig import Rig
from tests.backends.test_conformance_drafts import drafted, verify

RUNNER = "multigraft.backends.cuda.steps.runner"
WINDOWED = replace(programs._ATTENTION, window=5)
TWO_TABLES = build_program(programs._with_layers((programs._ATTENTION,), (WINDOWED,)))
SAMPLINGS = [
    Sampling(temperature=1),
    Sampling(repetition_penalty=3, frequency_penalty=1),
    Sampling(logit_bias=((5, 2.0), (9, 1.5)), presence_penalty=2, temperature=0.7),
]


@pytest.fixture
def passes(monkeypatch):
    """For each pass, its inputs' numbers of tokens. The first decode runs ahead."""
    passes, launch = [], Forward.launch

    def watched(forward, batch, *rest):
        passes.append([len(each.tokens) for each in batch])
        return launch(forward, batch, *rest)

    monkeypatch.setattr(Forward, "launch", watched)
    monkeypatch.setattr(f"{RUNNER}._STEADY_STEPS", 1)
    return passes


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


def test_graphs_and_running_ahead_answer_as_eager_steps_do(monkeypatch, passes):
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


def test_arrivals_and_departures_take_one_pass_a_step(passes):
    rig = Rig(EXACT, ONE_LAYER)
    a, b = decode(rig, [started(rig, 13, random_adapter(ONE_LAYER, {"v": 3})), started(rig, 5)])
    prompt = rig.sequence(32)[:20]
    passes.clear()
    b, same, a = decode(rig, [b, prompt, a], may_defer=True)
    assert same == prompt
    a, c = decode(rig, [a, prompt])
    decode(rig, [c, a])
    assert passes == [[1, 1, 20], [1, 1], [1, 1]]


def test_pass_launched_ahead_serves_only_the_inputs_that_it_guessed(passes):
    rig = Rig(EXACT, ONE_LAYER)
    first, second = (random_adapter(ONE_LAYER, {"v": 3}, seed) for seed in (1, 2))
    changes = [
        lambda each: replace(each, tokens=[*each.tokens[:-1], each.tokens[-1] ^ 1]),
        lambda each: replace(each, adapters=((first, 0.0),)),
        lambda each: replace(each, adapters=((second, 0.0),), start=each.start - 1),
    ]
    steady = started(rig, 5)
    for change in changes:
        # Only this token has the adapter, so the cache holds what the reference computes.
        steady, changed = decode(rig, [steady, rig.sequence(16, (second, 0.0))[:2]])
        passes.clear()
        steady, _ = decode(rig, [steady, changed := change(changed)])
        assert passes == [[len(changed.tokens) - changed.start]]


def test_pass_launched_ahead_is_not_used_if_a_block_table_has_changed_in_place(passes):
    rig = Rig(EXACT, TWO_TABLES)
    [sequence], [[_], [spare]] = decode(rig, [started(rig, 17)]), rig.sequence(1).blocks
    *_, cache = rig.backend._forward._cache.values()
    cache[spare] = cache[sequence.blocks[1][1]]
    cache[spare, :, sequence.start % 16] = np.nan  # what the pass that was launched ahead wrote
    sequence.blocks[1][1] = spare
    decode(rig, decode(rig, [sequence]))


def test_draft_puts_off_running_ahead(monkeypatch, passes):
    monkeypatch.setattr(f"{RUNNER}._STEPS_AFTER_WASTE", 2)
    rig = Rig(EXACT, ONE_LAYER)
    [sequence] = decode(rig, [started(rig, 10)])
    # It starts with the token that was launched ahead, and is longer than a short tile.
    longer = replace(sequence, tokens=[*sequence.tokens, *range(1, 7)])
    passes.clear()
    verify(rig, longer)
    decode(rig, decode(rig, [drafted(longer, 12, [9])]))
    assert passes == [[7], [1], [1], [1]]


def test_lists_follow_every_change_and_only_changes_are_sent():
    rng, sent = random.Random(0), []
    lists, held = DeviceLists(Device(PLACE, torch.float32), 64), {key: [] for key in range(6)}

    def encode(items):
        sent.extend(items)
        return checked("items", 1000, items)

    for _ in range(300):
        for items in held.values():
            del items[rng.choice([rng.randrange(40), *[99] * 5]) :]
            items += rng.choices(range(1000), k=rng.randrange(4))
        keys = rng.sample([*held], 3)
        update = partial(lists.update, keys, [held[key] for key in keys], encode)
        for key, kept in zip(keys, update(), strict=True):
            assert lists.buffer[kept.offset :][: len(held[key])].tolist() == held[key]
    sent.clear()
    held[keys[0]].append(5)
    update()
    assert sent == [5]
