"""What an activated LoRA shares with the base, and what its extra step costs."""

import sys
from dataclasses import replace

import pytest

from tests.core.test_cache import BLOCK, ask, fill, text, world_of
from tests.core.test_pooling import serve
from tests.core.world import adapter, request

CACHES = {
    "attention": {"num_slots": 0},
    "window": {"num_slots": 0, "windows": (0, 100)},
    "hybrid": {},
    "recurrent": {"windows": ()},
}


def check(chat, number, length, at=None, **options):
    """The chat, and then this many tokens to which an adapter of its own applies."""
    plain = request(chat + text(f"check {number}", length), 1, [adapter(str(number))], **options)
    return replace(plain, activations=(len(chat) if at is None else at,))


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("num_clients", [1, 10])
@pytest.mark.parametrize(("chat_length", "length"), [(3000, 3), (3008, 1), (3009, 3), (3007, 700)])
def test_ten_checks_of_one_chat_cost_one_prefill(cache, num_clients, chat_length, length):
    world, chat = world_of(**CACHES[cache]), text(0, chat_length)
    fill(world)
    steps = serve(world, [check(chat, number, length) for number in range(10)], num_clients)
    rest = chat_length % BLOCK
    assert sum(steps) == chat_length - rest + 10 * (rest + length)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("num_clients", [1, 10])
@pytest.mark.parametrize("num_added", [0, 40])
def test_checks_start_at_the_end_of_the_answer_that_the_base_wrote(cache, num_clients, num_added):
    world, prompt = world_of(**CACHES[cache]), text(0, 3000)
    fill(world)
    ask(world, prompt, 100)
    chat = prompt + [1] * 100 + text(1, num_added)
    steps = serve(world, [check(chat, number, 30) for number in range(10)], num_clients)
    assert sum(steps) <= num_added + BLOCK + 10 * (BLOCK + 30)


def test_a_check_leaves_the_chat_its_snapshot():
    world, prompt = world_of(), text(0, 3000)
    ask(world, prompt, 30)
    chat = prompt + [1] * 30
    serve(world, [check(chat, 0, 100)], 1)
    serve(world, [request(text(seed, 100), 1) for seed in range(100, 160)], 1)
    assert ask(world, chat + text(2, 30)) >= 2992


@pytest.mark.parametrize(
    ("at", "options", "num_cached"),
    [
        (0, {}, 0),
        (47, {}, 32),
        (48, {}, 48),
        (99, {}, 96),
        (sys.maxsize, {}, 96),
        (99, {"salt": "other"}, 0),
    ],
)
def test_only_the_blocks_before_an_activation_are_the_bases(at, options, num_cached):
    world, chat = world_of(num_slots=0), text(0, 100)
    ask(world, chat)
    assert sum(serve(world, [check(chat, 0, 0, at, **options)], 1)) == 100 - num_cached


def test_others_take_what_an_activation_leaves_of_a_step():
    checks = [check(text(seed, 120), seed % 32, 8) for seed in range(128)]
    steps = serve(world_of(num_slots=0), checks, 32)
    assert len(steps) <= 128 * 128 / 256 + 2
