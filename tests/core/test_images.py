"""How encoding shares steps and memory. The simulation checks the answers."""

import pytest

from multigraft.core.images import queue
from multigraft.core.images.config import ImageConfig, StageCost
from multigraft.core.request import Tenant
from tests.core.world import Blank, World, request

# As in SmolVLM, a crop has 1,024 patches, and a stage is the work of 82 tokens.
STAGES, CROP = (StageCost(0.08),) * 12, (8, 8)
HUGE = [(32, 32)] * 2


def make_world(max_rows=256, is_bidirectional=False, stages=STAGES, cache_bytes=0, **config):
    images = ImageConfig(
        is_bidirectional=is_bidirectional,
        patches_per_token=16,
        stages=stages,
        cache_bytes=cache_bytes,
    )
    roomy = {"num_blocks": 10**5, "block_size": 16, "break_even_context": 10**9}
    return World(Blank, max_rows=max_rows, images=images, **roomy | config)


def ask(world, pictures, grids=(CROP,), caller=None, prompt=(1, 2), max_tokens=1, **options):
    asked = request(prompt, max_tokens, **options)
    return world.add(world.with_images(asked, pictures, grids), caller)


def steps_until_end(world, group):
    """Each step's plan, and its pieces."""
    steps = []
    while not group.ended:
        assert len(steps) < 5000, "it starves"
        world.read_images()
        steps.append((world.step(), [*world.tower.pieces]))
    assert group.listener.ends == [None]
    return steps


def test_alone_an_image_has_large_pieces_and_then_whole_chunks():
    world = make_world()
    steps = steps_until_end(world, ask(world, [1], [CROP] * 17))
    pieces = [rows for _, pieces in steps for *_, rows in pieces]
    assert sum(map(len, pieces)) == 17 * 12 * 1024
    assert len(pieces) < 1.4 * 17 * 12
    assert all(rows.stop % 96 == 0 or rows.stop == 1024 for rows in pieces)
    assert [count for plan, _ in steps for _, count in plan] == [1, *[256] * 4, 82]


def test_a_large_budget_encodes_several_images_in_a_step():
    world = make_world(max_rows=8192)
    groups = [ask(world, [picture], caller="batch") for picture in range(8)]
    world.step()
    world.read_images()
    world.step()
    assert [len(rows) for *_, rows in world.tower.pieces] == [1024] * 12 * 8
    assert len(world.step()) == len(groups)


@pytest.mark.parametrize("cost", [0.08, 4])
@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_stream_gets_a_token_in_each_step_of_an_encoding(cost, tenant):
    world = make_world(stages=(StageCost(cost),) * 3)
    stream = world.add(request([1], 10**4, tenant=Tenant(tenant)))
    world.step()
    for plan, pieces in steps_until_end(world, ask(world, [1], [CROP] * 2)):
        assert stream in [sequence.group for sequence, _ in plan]
        assert sum(len(rows) for *_, rows in pieces) * cost <= 256 + max(256 / 8, 16 * cost)


def test_the_next_image_is_read_while_one_is_encoded_and_no_more():
    world = make_world()
    for picture in range(100):
        ask(world, [picture], HUGE, caller="batch")
    for _ in range(5):
        world.turn()
    assert sorted(each.picture for each in world.tower.patches) == [0, 0, 1, 1]
    assert len(world.tower.encodings) == 1
    assert len(world.scheduler.running) <= 2 + queue.MAX_OPEN  # The rest hold no blocks.


@pytest.mark.parametrize(("tenant", "num_calls"), [("other", 9), ("", 1)])
def test_a_small_image_passes_huge_ones(tenant, num_calls):
    world = make_world()
    for picture in range(9):
        ask(world, [picture], HUGE, caller=picture % num_calls)
    world.turn()
    steps_until_end(world, ask(world, [99], tenant=Tenant(tenant)))
    assert world.scheduler.encoder.num_encoded == 1


def test_calls_take_turns_in_the_queue(monkeypatch):
    monkeypatch.setattr(queue, "MAX_OPEN_PATCHES", 0)
    world = make_world()
    for picture in range(60):
        ask(world, [picture], caller=picture % 6)
    world.turn()
    steps_until_end(world, ask(world, [99]))
    assert world.scheduler.encoder.num_encoded <= 12


def test_an_urgent_image_gets_room_from_those_that_get_no_share(monkeypatch):
    monkeypatch.setattr(queue, "MAX_OPEN_PATCHES", 0)
    world = make_world()
    for picture in range(queue.OPEN_FOR_CALLS):
        ask(world, [picture], priority=1)
    world.turn()
    flood = world.add(request([3] * 10**5, 1))
    steps_until_end(world, ask(world, [99]))
    assert not flood.ended


def test_text_does_not_wait_for_an_image_after_the_prefix_that_it_shares():
    world = make_world()
    world.add(world.with_images(request([1, 2]), [1], HUGE, start=1000))
    world.turn()
    steps_until_end(world, text := world.add(request([1] * 1000 + [2], 1)))
    assert text.listener.num_cached == 992
    assert not world.scheduler.encoder.num_encoded


@pytest.mark.parametrize("config", [{}, {"max_chunk": 5}, {"windows": (0, 8)}])
def test_a_span_as_long_as_the_budget_passes_streams_that_fill_it(config):
    world = make_world(64, True, (StageCost(0.01),), max_num_seqs=256, **config)
    streams = [world.add(request([1], 10**4)) for _ in range(64)]
    world.turn()
    image = ask(world, [1, 2])
    steps = steps_until_end(world, image)
    chunks = [count for plan, _ in steps for each, count in plan if each.group is image]
    assert chunks.count(64) == 2
    assert min(len(each.listener.samples[0]) for each in streams) > len(steps) / 3


def test_requests_that_come_together_encode_once_without_a_cache():
    world = make_world()
    for question in range(20):
        ask(world, [1, 2, 1], [CROP] * 2, "batch", [question], 4, num_samples=2)
    world.drain()
    encoder = world.scheduler.encoder
    assert (encoder.num_encoded, encoder.cache.num_bytes) == (4, 0)


def test_the_cache_keeps_the_most_recently_used_within_its_bytes():
    world, counts = make_world(cache_bytes=2 * 64 * 4), []
    for question, picture in enumerate([1, 2, 1, 3, 1, 2]):
        steps_until_end(world, ask(world, [picture], prompt=[question]))
        counts.append(world.scheduler.encoder.num_encoded)
    assert counts == [1, 2, 2, 3, 3, 4]
    assert (world.scheduler.encoder.num_queries, world.scheduler.encoder.num_hits) == (6, 2)
