"""Passes launched ahead, and the lists that stay on the device. Neither may change an answer."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.steps.device_lists import DeviceLists, checked
from multigraft.backends.cuda.steps.forward import Forward
from multigraft.model.program import build_program
from tests.backends import programs
from tests.backends.cuda.targets import PLACE
from tests.backends.cuda.test_steps import EXACT, ONE_LAYER, SCORED, TOLERANCE, decode, started
from tests.backends.programs import random_adapter
from tests.backends.rig import Rig, assert_close
from tests.backends.test_conformance_drafts import drafted, verify

RUNNER = "multigraft.backends.cuda.steps.runner"
WINDOWED = replace(programs._ATTENTION, window=5)
TWO_TABLES = build_program(programs._with_layers((programs._ATTENTION,), (WINDOWED,)))


@pytest.fixture
def passes(monkeypatch):
    """For each pass, its inputs' numbers of tokens. The first decode runs ahead."""
    passes, launch = [], Forward.launch

    def watched(forward, inputs, *rest):
        passes.append(inputs.counts.tolist())
        return launch(forward, inputs, *rest)

    monkeypatch.setattr(Forward, "launch", watched)
    monkeypatch.setattr(f"{RUNNER}._STEADY_STEPS", 1)
    return passes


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


def test_hidden_states_join_the_pass_of_the_streams_beside_them(passes):
    rig = Rig(EXACT, ONE_LAYER)
    stream = started(rig, 5)
    texts = [rig.sequence(length) for length in (2, 3, 4, 6)]

    def step(*wanted):
        """Returns whether each text was deferred. They come before the stream in the batch."""
        nonlocal stream
        batch = [
            rig.seq_input(texts[index], num_hidden=count, key=index, may_defer=is_new)
            for index, count, is_new in wanted
        ]
        *outputs, last = rig.backend.run(
            [*batch, rig.seq_input(stream, sample_specs=[SCORED], key=9)]
        )
        assert_close(rig.logits_of(last), rig.expected(stream), TOLERANCE)
        stream = replace(stream, tokens=[*stream.tokens, *last.tokens], start=len(stream.tokens))
        for (index, count, _), output in zip(wanted, outputs, strict=True):
            if not output.deferred:
                rig.check_hidden(output, texts[index], count, TOLERANCE)
        return [output.deferred for output in outputs]

    passes.clear()
    assert step((0, 1, True)) == [False]
    assert step((1, 3, True), (2, 2, True)) == [True, True]
    assert step((2, 2, False), (3, 1, True), (1, 3, False)) == [False, True, False]
    assert step((3, 5, False)) == [False]  # It now wants more rows than that pass gave.
    assert passes == [[2, 1], [1], [1, 3, 4], [1, 6], [6]]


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


@pytest.mark.parametrize("given", [lambda items: items, tuple], ids=["in place", "tuples"])
def test_lists_follow_every_change_and_only_changes_are_sent(given):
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
        offsets, _ = lists.update(keys, own := [given(held[key]) for key in keys], encode)
        for key, offset in zip(keys, offsets, strict=True):
            assert lists.buffer[offset:][: len(held[key])].tolist() == held[key]
    sent.clear()
    held[keys[0]].append(5)
    lists.update(keys, [given(held[keys[0]]), *own[1:]], encode)
    assert sent == [5]
