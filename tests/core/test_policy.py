"""Who gets a step, at the sizes of SmolLM2-135M on a CPU."""

from collections import Counter
from dataclasses import replace
from itertools import count
from unittest.mock import Mock

import pytest

from multigraft.backends.interface import DEFERRED
from multigraft.core.request import NO_TENANT, Tenant
from multigraft.core.sequence import Sequence
from tests.core.world import Blank, World, request

ROWS, CONTEXT = 256, 3000
A, B = Tenant("a"), Tenant("b")
FLOODS = {  # prompts, their length, max_tokens and n, in one call
    "long prompt": (1, 8000, 64, 1),
    "samples": (1, 20, 500, 256),
    "many prompts": (768, 20, 500, 1),
}
ENGINES = {"roomy": {}, "hybrid": {"num_slots": 100}, "four seats": {"max_num_seqs": 4}}


class Engine(World):
    def __init__(self, **options):
        sizes = {"block_size": 16, "num_blocks": 20_000, "max_rows": ROWS, "max_num_seqs": 256}
        super().__init__(Blank, break_even_context=CONTEXT, **sizes | options)
        self.work, self._salts, self._clients = Counter(), map(str, count()), []

    def send(self, length, max_tokens, n=1, caller=None, **options):
        salt = next(self._salts)
        return self.add(
            request([1] * length, max_tokens, salt=salt, num_samples=n, **options), caller
        )

    def flood(self, kind, **options):
        num_prompts, *shape = FLOODS[kind]
        return [self.send(*shape, caller=kind, **options) for _ in range(num_prompts)]

    def add_clients(self, num_clients, *shape, **options):
        """Each sends its next request when its last has ended."""
        self._clients += [[None, shape, options] for _ in range(num_clients)]

    def run(self, num_steps):
        for _ in range(num_steps):
            for client in self._clients:
                if not client[0] or client[0].ended:
                    client[0] = self.send(*client[1], **client[2])
            for sequence, start, size in self.step_with_starts():
                self.work[sequence.group.call.tenant] += size * (1 + (start + size / 2) / CONTEXT)

    def steps_to_end(self, group, most=1000):
        for number in range(1, most + 1):
            self.run(1)
            if group.ended:
                return number
        raise AssertionError("it does not end")


@pytest.mark.parametrize("tenants", [(NO_TENANT, NO_TENANT), (A, B)], ids=["alone", "tenants"])
@pytest.mark.parametrize("options", ENGINES)
@pytest.mark.parametrize("kind", FLOODS)
def test_a_short_request_beside_a_flood_ends_within_two_steps(kind, options, tenants):
    engine = Engine(**ENGINES[options])
    engine.flood(kind, tenant=tenants[0])
    for _ in range(4):
        engine.run(3)
        assert engine.steps_to_end(engine.send(10, 1, tenant=tenants[1])) <= 2
    assert options == "hybrid" or engine.scheduler.num_preemptions == 0


@pytest.mark.parametrize("tenants", [(NO_TENANT, NO_TENANT), (A, B)], ids=["alone", "tenants"])
@pytest.mark.parametrize("kind", ["samples", "many prompts"])
def test_a_flood_that_fills_the_cache_makes_room_for_a_newcomer(kind, tenants):
    engine = Engine(num_blocks=200)
    engine.flood(kind, tenant=tenants[0])
    while not engine.scheduler.num_preemptions:
        engine.run(1)
    for _ in range(4):
        engine.run(3)
        assert engine.steps_to_end(engine.send(100, 1, tenant=tenants[1])) <= 2


def test_a_tenant_that_fills_the_cache_with_separate_calls_makes_room_for_another():
    engine = Engine(num_blocks=200)
    engine.add_clients(300, 40, 500, tenant=A)
    for _ in range(4):
        engine.run(10)
        assert engine.steps_to_end(engine.send(100, 1, tenant=B)) <= 2


@pytest.mark.parametrize("weight", [1, 3])
@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ((32, 128, 64), (32, 128, 64), {}),
        ((64, 128, 64), (64, 128, 64), {}),
        ((32, 128, 64), (64, 128, 64), {}),
        ((64, 16, 256), (32, 1000, 4), {}),
        ((32, 1000, 4), (64, 16, 256), {}),
        ((32, 128, 64), (32, 128, 64), {"max_num_seqs": 8}),
        ((32, 16, 256), (32, 1000, 4), {"max_num_seqs": 8}),
    ],
    ids=[
        "32 clients",
        "64 clients",
        "32 and 64",
        "decode first",
        "prefill first",
        "eight seats",
        "eight seats, decode first",
    ],
)
def test_busy_tenants_get_work_by_weight(first, second, options, weight):
    engine = Engine(**options)
    engine.add_clients(*first, tenant=Tenant("a", weight))
    engine.add_clients(*second, tenant=B)
    engine.run(20)
    engine.work.clear()
    engine.run(150)
    assert engine.work["a"] / engine.work["b"] == pytest.approx(weight, rel=0.1)


def test_a_light_tenant_beside_every_flood_has_a_token_in_each_step():
    engine = Engine()
    for kind in FLOODS:
        engine.flood(kind, tenant=A)
    engine.add_clients(600, 128, 64, tenant=A, priority=-1)
    for _ in range(3):
        engine.run(5)
        assert engine.steps_to_end(engine.send(100, 10, tenant=B)) <= 10
    assert engine.backend.num_computed > 0.7 * ROWS * 45


def test_a_long_prompt_keeps_its_share_among_newcomers():
    engine = Engine()
    engine.add_clients(3, 200, 1)
    work = 4000 * (1 + 2000 / CONTEXT)
    assert engine.steps_to_end(engine.send(4000, 1)) <= 1.1 * 4 * work / ROWS


def test_streams_beyond_the_seats_take_turns_and_keep_their_blocks():
    engine = Engine(max_num_seqs=4)
    groups = [engine.send(20, 100) for _ in range(12)]
    engine.run(10)
    before = [len(group.listener.samples[0]) for group in groups]
    engine.run(60)
    assert [len(group.listener.samples[0]) - 20 for group in groups] == before
    engine.drain()
    assert engine.backend.num_computed == 12 * (20 + 99)


def test_priority_orders_a_tenants_requests_and_takes_nothing_from_another_tenant():
    engine = Engine()
    late, urgent = (engine.send(1000, 1, tenant=A, priority=each) for each in (0, -1))
    engine.send(8000, 1, tenant=B, priority=9)
    engine.steps_to_end(urgent)
    assert sum(each.num_computed for each in late.call.running) < ROWS / 2
    assert engine.work["a"] == pytest.approx(engine.work["b"], rel=0.1)


def test_an_urgent_request_takes_the_blocks_of_a_less_urgent_one():
    engine = Engine(num_blocks=40)
    _, victim = (engine.send(300, 20) for _ in range(2))
    engine.run(4)
    assert engine.steps_to_end(engine.send(100, 1, priority=-1)) == 1
    assert victim.call.preempted


def test_an_urgent_request_preempts_none_whose_blocks_the_oldest_would_keep():
    engine = Engine(num_blocks=40)
    cache = engine.scheduler.cache
    cache.spare_after = Mock(wraps=cache.spare_after)
    for _ in range(4):
        engine.add(request([1] * 320, 10))
    engine.run(4)
    urgent = engine.send(400, 1, priority=-1)
    engine.run(4)
    assert len(engine.scheduler.running) == 4 and cache.spare_after.call_count == 1
    assert engine.steps_to_end(urgent) < 8 and engine.scheduler.num_preemptions == 0


def test_in_a_crowded_cache_a_newcomer_does_not_wait_for_the_calls_that_wait_behind_it():
    engine = Engine(num_blocks=600)
    engine.send(10, 1200, tenant=A)
    for number in range(12):
        engine.send(200, 200 + 8 * number, tenant=A)
    engine.run(25)
    for number in range(30):
        engine.add_clients(4, 100, 10 + number, tenant=B)
    engine.run(10)
    newcomer = engine.send(2500, 1, tenant=A)
    engine.run(1)
    later = [engine.send(10, 400, tenant=A) for _ in range(8)]
    assert engine.steps_to_end(newcomer) < 300
    assert not any(each.ended for each in later)


def test_max_chunk_leaves_the_rest_of_a_step_to_others():
    engine = Engine(max_chunk=50)
    for _ in range(3):
        engine.send(1000, 1)
    assert [size for _, size in engine.step()] == [50] * 3


def test_a_scored_row_counts_twice():
    engine = Engine()
    engine.send(1000, 1, num_prompt_logprobs=0)
    [(_, size)] = engine.scheduler.schedule()
    assert size == pytest.approx(ROWS / 2, rel=0.05)


def test_samples_pay_for_slow_masks_and_a_stream_beside_them_does_not():
    engine = Engine()
    rules = request([1], list_seconds=0.0055).rules
    assert rules.step_share(0, 0) == pytest.approx(0.1)
    engine.add(replace(request([1], 100), rules=replace(rules, num_samples=256)))
    stream = engine.send(1, 100)
    assert max(len(engine.step()) for _ in range(20)) <= 11
    assert len(stream.listener.samples[0]) == 20


@pytest.mark.parametrize(
    ("shape", "num_blocks", "most"), [((128, 64), 20_000, 0), ((128, 64), 500, 0.15)]
)
def test_overload_computes_few_tokens_twice(shape, num_blocks, most):
    engine = Engine(num_blocks=num_blocks)
    for _ in range(200):
        engine.send(*shape)
    engine.drain()
    assert engine.backend.num_computed <= (1 + most) * 200 * (sum(shape) - 1)


@pytest.mark.parametrize("options", [{"num_blocks": 500}, {"num_slots": 10}])
@pytest.mark.parametrize("has_priorities", [False, True])
def test_a_step_tries_few_of_the_calls_that_do_not_fit(options, has_priorities, monkeypatch):
    engine, tried, lookup = Engine(**options), [], Sequence.__init__
    for number in range(2000):
        engine.send(500, 100, priority=number * has_priorities)
    engine.run(40)
    monkeypatch.setattr(Sequence, "__init__", lambda *each: tried.append(lookup(*each)))
    engine.run(10)
    assert engine.scheduler.num_waiting > 1900 and len(tried) <= 2 * 10


@pytest.mark.parametrize("tenants", [(A, B), (NO_TENANT, NO_TENANT)], ids=["tenants", "calls"])
def test_a_deferred_prompt_is_charged_once(tenants):
    computed = Counter()

    class Deferring(Blank):
        def run(self, batch):
            outputs = super().run(batch)
            for index, each in enumerate(batch):
                if each.may_defer and each.tokens[0] == 0:
                    outputs[index] = DEFERRED
                else:
                    computed[each.tokens[0]] += len(each.tokens)
            return outputs

    world = World(Deferring, break_even_context=CONTEXT, num_blocks=20_000, shares_cache=False)
    for token, tenant in enumerate(tenants):
        for _ in range(400):
            world.add(request([token] * 16, 1, tenant=tenant), caller=token)
    for _ in range(30):
        world.step()
    assert computed[0] == pytest.approx(computed[1], rel=0.15)
