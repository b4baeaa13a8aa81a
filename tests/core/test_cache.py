"""What the prefix cache saves on models with windows or recurrent state."""

import random

import pytest

from multigraft.backends.cache_size import CacheSize
from multigraft.core.snapshots import INTERVAL
from tests.core.world import Blank, World, request

BLOCK = 16


def world_of(**options):
    roomy = {"block_size": BLOCK, "num_blocks": 9000, "num_slots": 20, "break_even_context": 1e9}
    return World(Blank, **roomy | options)


def text(seed, length):
    return random.Random(seed).choices(range(2, 50), k=length)


def ask(world, prompt, max_tokens=1, **options):
    """Returns how many tokens came from the cache. The answer is all ones."""
    group = world.add(request(prompt, max_tokens, **options))
    world.drain()
    assert group.listener.ends == [None]
    return group.listener.num_cached


def fill(world):
    for seed in range(30):
        ask(world, text(f"filler {seed}", 100), 20)


@pytest.mark.parametrize("windows", [(0,), (0, 100), ()])
@pytest.mark.parametrize(
    ("common", "most_lost"),
    [(3996, 24), (4000, 24), (3900, 512), (4095, 512), (4607, 512), (5000, 512), (5199, BLOCK)],
)
def test_a_next_turn_starts_near_where_it_parts_from_the_last(windows, common, most_lost):
    world, prompt = world_of(windows=windows), text(0, 4000)
    fill(world)
    ask(world, prompt, 1200)
    history = (prompt + [1] * 1200)[:common]
    assert common - most_lost <= ask(world, history + text(1, 50)) <= common


@pytest.mark.parametrize("shares_cache", [True, False])
def test_samples_compute_their_prompt_once(shares_cache):
    world = world_of(shares_cache=shares_cache)
    ask(world, text(0, 1000), num_samples=30)
    assert world.backend.num_computed == 992 + 30 * 8


def test_without_prefix_caching_no_state_is_copied_or_reused():
    world = world_of(shares_cache=False, max_rows=1000)
    assert [ask(world, text(0, 2000)) for _ in range(2)] == [0, 0]
    assert world.backend.num_snapshots == 0


@pytest.mark.parametrize(("options", "num_cached"), [({}, 80), ({"salt": "other"}, 0)])
def test_a_snapshot_stays_under_its_salt(options, num_cached):
    world = world_of(windows=())
    ask(world, text(0, 100))
    assert ask(world, text(0, 100), **options) == num_cached


@pytest.mark.parametrize(("max_rows", "most_lost"), [(256, INTERVAL), (4096, 0)])
def test_requests_that_arrive_together_compute_their_prefix_about_once(max_rows, most_lost):
    world = world_of(max_rows=max_rows)
    for seed in range(1, 21):
        world.add(request(text(0, 800) + text(seed, 300), 1))
    world.drain()
    assert world.backend.num_computed <= 800 + 20 * 300 + most_lost


@pytest.mark.parametrize("windows", [(0,), (0, 100), (100,), ()])
def test_later_requests_start_where_two_have_parted(windows):
    world = world_of(windows=windows)
    fill(world)
    hits = [ask(world, text(0, 400) + text(seed, 700), 20) for seed in range(1, 40)]
    assert hits[2:] == [400] * 37


FLOODS = {
    "one long prompt": [text(1, 40_000)],
    "short prompts": [text(seed, 60) for seed in range(200)],
    "short questions on one document": [text(1, 3000) + text(seed, 60) for seed in range(200)],
    "another chat": [text(1, 6000)[:end] for end in range(3000, 6000, 100)],
}


@pytest.mark.parametrize("max_rows", [256, 8192])
@pytest.mark.parametrize("flood", FLOODS)
def test_other_traffic_leaves_chats_their_snapshots(flood, max_rows):
    world, chats = (
        world_of(max_rows=max_rows, num_slots=50),
        [text(n, 2008) for n in range(300, 320)],
    )
    for prompt in chats + FLOODS[flood]:
        ask(world, prompt, 20)
    assert [ask(world, chat + text(2, 30)) for chat in chats] == [2000] * 20


def test_snapshots_that_nobody_uses_give_way_in_the_end():
    world = world_of(num_slots=8)
    for seed in range(8):
        ask(world, text(seed, 1000))
    for seed in range(100, 200):
        ask(world, text(seed, 100))
    assert [ask(world, text(seed, 100)) for seed in (197, 198, 199)] == [80] * 3


def test_a_recomputed_block_is_not_evicted_before_the_blocks_that_follow_it():
    world, prompt = world_of(num_blocks=40), text(0, 160)
    ask(world, prompt)
    ask(world, text(1, 320))
    assert ask(world, prompt[:100] + text(2, 60)) == 0  # It has the blocks, but no snapshot.
    ask(world, text(3, 320))
    assert ask(world, prompt[:100] + text(2, 70)) == 160


@pytest.mark.parametrize("windows", [(0, 100), (100,)])
def test_a_long_prompt_holds_one_window_and_one_chunk_and_is_found_again(windows):
    size = CacheSize((300, 24)[-len(windows) :])
    world = world_of(windows=windows, cache_size=size)
    assert [ask(world, text(0, length)) for length in (4000, 4100)] == [0, 4000]
    assert world.scheduler.num_preemptions == 0


def test_the_slots_limit_the_batch_and_count_as_the_fullest_pool():
    world = world_of(num_slots=10)
    for seed in range(9):
        world.add(request(text(seed, 5)))
    assert len(world.step()) == 4
    pool = world.scheduler.cache.fullest()
    assert (pool.num_used, pool.num_blocks) == (4, 10)
    world.drain()
