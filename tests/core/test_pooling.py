"""What requests for hidden states cost their neighbours, and what they share."""

from dataclasses import replace

import pytest

from tests.core.test_cache import ask, text, world_of
from tests.core.world import World, adapter, request
from tests.simulation import model


def pooling(prompt, first_hidden=None, **options):
    """By default, it wants the last token's hidden state."""
    first = len(prompt) - 1 if first_hidden is None else first_hidden
    return replace(request(prompt, 0, **options), first_hidden=first)


def serve(world, requests, num_clients):
    """Each client sends its next request when its last has ended. Returns each step's rows."""
    waiting, active, steps = [*reversed(requests)], [], []
    while waiting or active:
        while waiting and len(active) < num_clients:
            active.append(world.add(waiting.pop()))
        while world.loading:
            world.load()
        if plan := world.step():
            steps.append(sum(count for _, count in plan))
        active = [group for group in active if not group.ended]
    return steps


@pytest.mark.parametrize("first_hidden", [None, 0])
@pytest.mark.parametrize("max_rows", [256, 2048])
def test_classifiers_fill_steps_as_plain_prefills_do(max_rows, first_hidden):
    texts = [(text(seed, 128), [adapter(str(seed % 32))]) for seed in range(128)]
    plain = [request(prompt, 1, refs) for prompt, refs in texts]
    pooled = [pooling(prompt, first_hidden, adapters=refs) for prompt, refs in texts]
    steps = [serve(world_of(max_rows=max_rows, num_slots=0), each, 32) for each in (plain, pooled)]
    assert steps[0] == steps[1]
    assert len(steps[1]) <= 128 * 128 / max_rows + 1


@pytest.mark.parametrize("num_clients", [1, 8])
@pytest.mark.parametrize("length", [128, 520])
def test_a_flood_of_texts_leaves_chats_their_snapshots(length, num_clients):
    world, chats = world_of(num_slots=40, num_blocks=40_000), [text(-n, 200) for n in range(1, 11)]
    for prompt in chats:
        ask(world, prompt)
    serve(world, [pooling(text(seed, length)) for seed in range(100, 300)], num_clients)
    assert [ask(world, chat + text(2, 30)) for chat in chats] == [192] * 10


def test_embedding_a_chat_does_not_supersede_its_snapshot():
    world, chat = world_of(), text(0, 2008)
    ask(world, chat)
    serve(world, [pooling(chat + text(1, 600))], 1)
    serve(world, [request(text(seed, 60), 1) for seed in range(100, 140)], 1)
    assert ask(world, chat + text(2, 30)) == 2000


@pytest.mark.parametrize("num_slots", [0, 20])
@pytest.mark.parametrize("num_clients", [1, 20])
def test_passages_share_their_query(num_slots, num_clients):
    world = world_of(num_slots=num_slots)
    serve(world, [pooling(text(0, 160) + text(seed, 50)) for seed in range(1, 21)], num_clients)
    assert world.backend.num_computed <= 20 * 50 + 160 * (2 if num_slots else 1)


@pytest.mark.parametrize("options", [{}, {"windows": (0, 6)}, {"num_slots": 9}])
def test_a_preempted_mean_gives_each_row_once(options):
    world, mean = World(max_rows=8, **options), pooling(text(0, 40), 3)
    group = world.add(mean)
    for _ in range(2):
        world.step()
        world.step()
        world.scheduler._preempt(*world.scheduler.running)
    assert 0 < len(group.listener.hidden) < 37
    world.drain()
    [solo] = model.alone(mean, (), world.config)
    assert group.listener.hidden == [*map(model.score, solo.values[3:])]
