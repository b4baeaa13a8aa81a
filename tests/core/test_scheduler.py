import pytest

from multigraft.backends.interface import DEFERRED
from multigraft.core.blocks import BlockPool
from multigraft.core.waiting import MAX_OVERTAKES, refs_of
from tests.core.world import Logged, World, adapter, alone, request
from tests.simulation.model import NAN, RAISES

A, B, C = map(adapter, "abc")


def num_computed(world):
    return sum(len(seq_input.tokens) for batch in world.backend.batches for seq_input in batch)


def test_the_pool_evicts_the_tail_of_the_prefix_that_was_used_longest_ago():
    pool = BlockPool(4)
    for hashes in ([b"a1", b"a2"], [b"b1", b"b2"]):
        blocks = pool.acquire((), 2)
        for block, digest in zip(blocks, hashes, strict=True):
            pool.publish(block, digest)
        pool.release(blocks)
    assert not pool.has_room(pool.cached_prefix([b"a1", b"a2"]), 3)
    pool.acquire((), 1)
    assert len(pool.cached_prefix([b"a1", b"a2"])) == 1
    assert len(pool.cached_prefix([b"b1", b"b2"])) == 2


def test_a_release_frees_no_block_that_another_holds_or_that_the_claimant_would_take():
    pool = BlockPool(5)
    prefix, shared, own = pool.acquire((), 3)
    pool.acquire([prefix, shared], 0)
    releases = [prefix, shared, own], [prefix, shared]
    assert [*pool.free_after([], releases)] == [3, 5]
    assert [*pool.free_after([prefix], releases)] == [3, 4]


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    world = World()
    for last in range(10):
        world.add(request([1] * 40 + [last], max_tokens=1))
    world.drain()
    assert num_computed(world) == 40 + 10


def test_samples_share_their_prompt_even_without_prefix_caching():
    world = World(shares_cache=False)
    for _ in range(2):
        world.add(request([1] * 41, max_tokens=1, num_samples=5))
    world.drain()
    assert num_computed(world) == 2 * (40 + 5)


@pytest.mark.parametrize(
    ("change", "num_cached"),
    [({}, 8), ({"adapters": [B]}, 0), ({"adapters": []}, 0), ({"salt": "other"}, 0)],
)
def test_a_prefix_is_reused_only_under_the_same_adapter_and_salt(change, num_cached):
    world = World()
    for options in ({}, change):
        group = world.add(request([1] * 9, **{"adapters": [A]} | options))
        world.drain()
    assert group.listener.num_cached == num_cached


def test_a_stream_advances_in_every_step_of_a_long_prompt_whose_chunks_shrink():
    world = World(max_rows=32)
    stream = world.add(request([1], max_tokens=500))
    prompt = world.add(request([2] * 300, max_tokens=1))
    while not prompt.ended:
        world.step()
    batches = world.backend.batches
    assert len(stream.listener.samples[0]) == len(batches)
    assert len(batches[1][1].tokens) > 2 * len(batches[-2][1].tokens)


def test_the_oldest_is_never_preempted():
    world = World(num_blocks=8)
    oldest, *_ = [world.add(request([first], max_tokens=30)) for first in range(6)]
    for _ in range(30):
        world.step()
    assert oldest.ended and world.scheduler.num_preemptions >= 5


@pytest.mark.parametrize("limit", [{"max_cpu_loras": 1}, {"adapter_room": 1}])
def test_a_request_that_waits_for_adapter_room_is_overtaken_a_bounded_number_of_times(limit):
    world = World(**limit)
    world.add(request([1], adapters=[A]))
    world.turn()
    waiter, later = world.add(request([1], adapters=[B])), []
    while not waiter.adapters and len(later) < 10 * MAX_OVERTAKES:
        later.append(world.add(request([1], adapters=[A])))
        world.turn()
    assert sum(group.listener.num_cached is not None for group in later) == MAX_OVERTAKES
    world.drain()


@pytest.mark.parametrize("max_loras", [1, 2])
def test_adapters_take_turns_under_max_loras(max_loras):
    world = World(max_loras=max_loras)
    blends = [[A], [B], [C], [adapter("d"), adapter("e")][:max_loras]]
    groups = [world.add(request([1], 1000, blend)) for blend in blends]
    for _ in range(100):
        world.add(request([1], 1, [A]))
        while world.loading:
            world.load()
        assert len(refs_of(sequence.group for sequence, _ in world.step())) <= max_loras
    assert min(len(group.listener.samples[0]) for group in groups) >= 100 // len(blends) - 1
    assert world.scheduler.num_preemptions == 0


def test_loads_that_never_lead_to_a_start_count_as_overtakes():
    world = World(adapter_room=2)
    leaver = world.add(request([1], adapters=[A]))
    world.step()
    waiter = world.add(request([1], 1, [adapter("large", 2)]))
    for number in range(MAX_OVERTAKES + 3):
        world.scheduler.end(leaver)
        leaver = world.add(request([1], adapters=[adapter(str(number))]))
        world.step()
        if world.loading:
            world.load()  # the older of two, so that one is always under way
    assert waiter.ended


@pytest.mark.parametrize(("first", "second"), [([], []), ([A], [B])])
def test_a_huge_n_keeps_a_later_request_waiting_for_one_turn_at_most(first, second):
    world = World(max_num_seqs=4, max_loras=1)
    world.add(request([1], 1, second))
    world.drain()  # Its adapter is now loaded.
    huge = world.add(request([1], 3, first, num_samples=1000))
    while not huge.listener.samples:
        world.turn()
    later = world.add(request([2], 1, second))
    while not later.ended:
        world.turn()
    assert len(huge.listener.samples) < 3 * 4
    world.drain()
    assert len(huge.listener.samples) == 1000


def test_a_long_queue_for_adapter_room_costs_few_searches_and_lets_the_base_model_pass():
    world = World(adapter_room=1)
    for number in range(400):
        world.add(request([1], adapters=[adapter(str(number))]))
    base = world.add(request([1], max_tokens=1))
    searches, reserve = [], world.store.reserve
    world.store.reserve = lambda *arguments: searches.append(1) or reserve(*arguments)
    world.step()
    assert base.ended and len(searches) < 20
    world.drain()


@pytest.mark.parametrize("poison", [RAISES, NAN])
def test_a_failed_chunk_ends_one_request_and_stays_out_of_the_cache(poison):
    world = World()
    groups = [world.add(request([first] * 9)) for first in range(15)]
    culprit = world.add(request([20] * 8 + [poison]))
    world.step()
    assert culprit.listener.ends[0] is not None
    assert len(world.backend.batches) <= 1 + 2 * 4
    groups.append(world.add(request([20] * 9)))
    world.drain()
    assert groups[-1].listener.num_cached == 0
    assert all(group.listener.samples == alone(group.request) for group in groups)


def test_blocks_behind_the_window_are_freed_so_that_long_answers_share_a_small_cache():
    world = World(windows=(8,), num_blocks=30)
    groups = [world.add(request([first] * 5, max_tokens=100)) for first in range(8)]
    while world.turn():
        assert world.scheduler.cache.fullest().num_used <= 3 * len(groups)
    assert world.scheduler.num_preemptions == 0
    assert [group.listener.samples for group in groups] == [
        alone(group.request, world.config) for group in groups
    ]


def test_a_back_end_that_defers_all_it_may_gives_the_same_answers():
    class Deferring(Logged):
        def run(self, batch):
            outputs = zip(batch, super().run(batch), strict=True)
            return [DEFERRED if each.may_defer else output for each, output in outputs]

    world = World(Deferring)
    groups = [world.add(request([token] * 6, seed=token)) for token in (1, 2)]
    world.drain()
    assert [group.listener.samples for group in groups] == [alone(g.request) for g in groups]
    [keys] = {tuple(each.key for each in batch) for batch in world.backend.batches}
    assert (len(set(keys)), len(world.backend.batches)) == (2, 8)
