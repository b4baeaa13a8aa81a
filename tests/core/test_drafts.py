"""How a step verifies drafts: what it computes, what it holds, and what it keeps."""

from dataclasses import replace
from functools import cache

import pytest

from multigraft.backends.interface import Sampling
from tests.core.world import World, alone, request
from tests.simulation.model import NAN, NUM_SAMPLED, RAISES, VOCAB

CACHES = {
    "plain": {},
    "runs ahead": {"runs_ahead": True},
    "windows": {"windows": (0, 5)},
    "hybrid": {"num_slots": 40},
    "hybrid with few slots": {"num_slots": 4},
    "no spare slot": {"windows": (), "num_slots": 2},
}


class Oracle:
    """Drafts the true answer, whatever the limits, but for a wrong token at some positions."""

    def __init__(self, length=6, is_wrong=lambda position: False, wrong=None):
        self.length, self.is_wrong, self.wrong = length, is_wrong, wrong
        self.results, self.freed = [], []

    def propose(self, candidates, num_rows, spare_rows):
        return {sequence: self.draft(sequence) for sequence, _ in candidates}

    def draft(self, sequence):
        start, asked = sequence.num_outputs, sequence.group.request
        answer = self.answers(asked.prompt, asked.rules.num_samples)[sequence.sample]
        return [
            (self.wrong or (token + 1) % NUM_SAMPLED) if self.is_wrong(position) else token
            for position, token in enumerate(answer[start : start + self.length], start)
        ]

    def verified(self, sequence, num_drafted, num_accepted):
        self.results.append((num_drafted, num_accepted))

    def free(self, sequence, finished):
        self.freed.append(finished)


def world_of(oracle, **config):
    world = World(speculator=oracle, **config)
    if oracle:
        oracle.answers = cache(
            lambda prompt, n: alone(request(prompt, 60, num_samples=n), world.config)
        )
    return world


def answer(world, asked):
    group = world.add(asked)
    world.drain()
    assert group.listener.ends == [None]
    return group.listener


def rows(world):
    return [[len(seq_input.tokens) for seq_input in batch] for batch in world.backend.batches]


@pytest.mark.parametrize("period", [1, 3, 7, 100])
@pytest.mark.parametrize("kind", CACHES)
def test_drafts_change_no_answer_and_no_later_hit(kind, period):
    def chat(world):
        prompt, turns = [1] * 11, []
        for max_tokens in (22, 23, 24, 25):
            record = answer(world, request(prompt, max_tokens))
            turns.append((record.samples, record.num_cached))
            prompt += [*record.samples[0], 2]
        return turns

    oracle = Oracle(is_wrong=lambda position: position % period == period - 1)
    world, plain = world_of(oracle, **CACHES[kind]), World(**CACHES[kind])
    assert chat(world) == chat(plain)
    assert world.scheduler.drafts.error is None
    num_accepted = world.scheduler.drafts.num_accepted_tokens
    assert len(rows(world)) == len(rows(plain)) - num_accepted
    assert num_accepted > 30 or period == 1


def test_a_draft_stops_short_of_max_tokens_and_is_counted():
    oracle = Oracle(4, lambda position: position == 7)
    world = world_of(oracle)
    answer(world, request([1] * 3, 11))
    assert rows(world) == [[3 + 4], [1 + 4], [1 + 2]]
    assert oracle.results == [(4, 4), (4, 2), (2, 2)] and oracle.freed == [True]
    drafts = world.scheduler.drafts
    assert (drafts.num_drafts, drafts.num_draft_tokens, drafts.num_accepted_tokens) == (3, 10, 8)
    assert drafts.num_accepted_tokens_per_pos == (3, 3, 1, 1)


@pytest.mark.parametrize("rule", ["stop_token_ids", "banned", "allowed"])
def test_a_draft_is_cut_at_a_token_that_is_forbidden_or_ends_the_sample(rule):
    tokens = alone(request([1], 9))[0]
    assert tokens[3] not in tokens[:3]
    mask = ((1 << VOCAB) - 1 - (1 << tokens[3])).to_bytes(7, "little")
    world = world_of(Oracle())
    world.add(request([1], 9, **{rule: mask if rule == "allowed" else (tokens[3],)}))
    world.step()
    assert rows(world) == [[1 + 3]]


@pytest.mark.parametrize("token", [-1, VOCAB, 2**40])
def test_a_draft_is_cut_at_a_token_outside_the_vocabulary(token):
    world = world_of(Oracle(4, lambda position: position == 2, token))
    answer(world, request([1], 9))
    assert rows(world)[0] == [1 + 2]


def test_each_drafted_position_has_the_spec_of_a_plain_step():
    asked = request([1, 2], 12, min_tokens=3, early_banned=(VOCAB - 1,))
    sampling = Sampling(temperature=1.0, presence_penalty=1.0)
    asked = replace(asked, rules=replace(asked.rules, sampling=sampling))

    def specs(world):
        found, run = [], world.backend.run

        def record(batch):
            found.extend(each._replace(history=[*each.history]) for each in batch[0].sample_specs)
            return run(batch)

        world.backend.run = record
        answer(world, asked)
        return found

    world = world_of(oracle := Oracle())
    oracle.answers = lambda *_: alone(asked)
    assert specs(world) == specs(World()) and len(rows(world)) == 2


@pytest.mark.parametrize("kind", CACHES)
def test_a_stop_string_inside_a_draft_publishes_nothing_after_it(kind):
    world = world_of(Oracle(20), **CACHES[kind])
    group = world.add(request([1] * 11, 40))
    record, on_token = group.listener, group.listener.on_token
    record.on_token = lambda *event: on_token(*event) or len(record.samples[0]) == 8
    world.drain()
    tokens = alone(group.request, world.config)[0]
    assert record.samples == {0: tokens[:8]}
    assert answer(world, request([1] * 11 + tokens, 1)).num_cached == 16


def test_a_draft_gets_only_the_rows_that_prompts_leave():
    def steps(world):
        world.add(request([1], 60))
        world.step()
        world.add(request([2] * 40, 1))
        for _ in range(3):
            world.step()
        return rows(world)[1:]

    options = {"max_rows": 16, "break_even_context": 1e9}
    assert steps(World(**options)) == [[1, 15], [1, 15], [1, 10]]
    [first, second, (stream, prompt)] = steps(world_of(Oracle(), **options))
    assert first == second == [1, 15] and prompt == 10 and 1 < stream <= 6


def test_a_rejected_draft_gives_its_blocks_back_and_preempts_nobody():
    world = world_of(Oracle(12, lambda position: True), num_blocks=4)
    first = world.add(request([1], 8))
    world.step()
    assert rows(world) == [[1 + 7]] and world.scheduler.cache.fullest().num_used == 1
    second = world.add(request([2] * 9, 2))
    world.step()
    assert second.listener.samples and rows(world)[1] == [1 + 2, 9 + 1]
    world.drain()
    assert world.scheduler.num_preemptions == 0 and first.listener.samples == alone(first.request)


def test_samples_are_drafted_apart_and_a_scored_prompt_is_scored_once():
    world = world_of(Oracle(is_wrong=lambda position: position % 5 == 4))
    group, scores = world.add(request([1] * 9, 20, num_samples=3, num_prompt_logprobs=0)), []
    group.listener.on_prompt_scores = scores.extend
    world.drain()
    assert group.listener.samples == alone(group.request) and len(scores) == 8
    assert world.scheduler.drafts.num_accepted_tokens > 30


@pytest.mark.parametrize("poison", [RAISES, NAN])
@pytest.mark.parametrize("kind", CACHES)
def test_a_draft_that_spoils_its_step_fails_no_request(kind, poison):
    oracle = Oracle(is_wrong=lambda position: position % 9 == 2, wrong=poison)
    world = world_of(oracle, **CACHES[kind])
    asked = [request([first] * 6, 30) for first in range(3)]
    groups = [world.add(replace(one, rules=replace(one.rules, vocab_size=200))) for one in asked]
    world.drain()
    assert any(poison in each.tokens for batch in world.backend.batches for each in batch)
    assert [group.listener.samples for group in groups] == [
        alone(one, world.config) for one in asked
    ]


@pytest.mark.parametrize("method", ["propose", "verified", "free"])
def test_a_speculator_that_raises_costs_only_its_drafts(method):
    oracle = Oracle()
    world, asked = world_of(oracle), request([1], 20)
    setattr(oracle, method, lambda *_: 1 / 0)
    assert answer(world, asked).samples == alone(asked)
    assert "ZeroDivisionError" in world.scheduler.drafts.error


def test_with_spare_slots_a_hybrid_computes_no_token_twice():
    world = world_of(Oracle(is_wrong=lambda position: position % 4 == 3), num_slots=40)
    answer(world, request([1], 40))
    assert [batch[0].start for batch in world.backend.batches] == [*range(0, 40, 4)]


def test_in_a_pool_full_of_snapshots_drafts_pay_and_evict_none():
    def hits(world):
        for first in range(12):
            answer(world, request([first] * 40, 1))
        answer(world, request([20] * 40, 60))
        return [answer(world, request([n] * 41, 1)).num_cached for n in reversed(range(12))]

    options = {"num_slots": 10, "block_size": 16}
    world, plain = world_of(Oracle(8, lambda at: at % 20 == 19), **options), World(**options)
    assert (found := hits(world)) == hits(plain) and 0 < found.count(32) < 12
    assert world.scheduler.drafts.num_accepted_tokens > 40
