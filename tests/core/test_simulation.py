"""Seeded traffic with faults in a cramped engine, which must then drain with the right answers."""

import random
from collections import Counter

from multigraft.core.waiting import refs_of
from multigraft.errors import GenerationError
from tests.core.world import NAN, RAISES, VOCAB, World, adapter, alone, request

ADAPTERS = [adapter(name, size) for name, size in zip("abcde", (1, 1, 2, 2, 3), strict=True)]
ADAPTER_ROOM = 5


def random_world(rng):
    block_size = rng.choice([1, 2, 4, 8])
    return World(
        ADAPTER_ROOM,
        max_cpu_loras=rng.choice([None, 2]),
        block_size=block_size,
        num_blocks=rng.choice([40, 56, 200]) // block_size,
        max_rows=rng.choice([1, 3, 16, 64]),
        max_num_seqs=rng.choice([1, 2, 5, 64]),
        max_loras=rng.choice([None, 2]),
        shares_cache=rng.random() < 0.8,
        window=rng.choice([0, 0, 3, 9]),
    )


def random_request(rng):
    prompt = [rng.randrange(2)] * rng.randrange(18) + rng.choices(range(VOCAB), k=rng.randint(1, 6))
    if rng.random() < 0.1:
        prompt[rng.randrange(len(prompt))] = rng.choice([NAN, RAISES])
    return request(
        prompt,
        rng.randint(1, 40 - len(prompt)),
        rng.sample(ADAPTERS, rng.choice([0, 1, 1, 2])),
        seed=rng.randrange(3),
        num_samples=rng.choice([1, 1, 4]),
        num_prompt_logprobs=rng.choice([-1, -1, 0]),
        stop_token_ids=frozenset({7}),
    )


def check_limits(world, plan):
    scheduler, limits = world.scheduler, world.limits
    assert sum(count for _, count in plan) <= limits.max_rows
    assert len(scheduler.running) <= limits.max_num_seqs
    held = {
        block
        for sequence in scheduler.running
        for block in sequence.blocks[sequence.num_released :]
    }
    assert len(held) == scheduler.blocks.num_used
    assert all(0 <= block < limits.num_blocks for block in held)
    in_use = refs_of(scheduler.started_jobs())
    assert len(in_use) <= (limits.max_loras or len(ADAPTERS))
    assert sum(ref.num_values for ref in in_use) <= world.store.bytes_used <= ADAPTER_ROOM
    for queue in (scheduler.running, scheduler.ready):
        assert [each.seniority for each in queue] == sorted(each.seniority for each in queue)


def simulate(seed):
    rng = random.Random(seed)
    world, jobs, aborted = random_world(rng), [], set()
    for _ in range(120):
        if rng.random() < 0.15:
            jobs += [world.add(random_request(rng)) for _ in range(rng.choice([1, 1, 3]))]
        if jobs and rng.random() < 0.05:
            aborted.add(job := rng.choice(jobs))
            world.scheduler.end(job)
        if world.loading and rng.random() < 0.3:
            world.load(rng.randrange(len(world.loading)))
        if rng.random() < 0.05:
            world.store.retire(rng.choice(ADAPTERS))
        world.store.drop_retired(refs_of(job for job in jobs if not job.ended))
        check_limits(world, world.step())
    world.drain()

    seen = Counter(preempted=world.scheduler.num_preemptions, aborted=len(aborted))
    for job in jobs:
        [error] = job.listener.ends
        assert not job.adapters
        if job in aborted:
            continue
        if {NAN, RAISES} & set(job.request.prompt):
            assert isinstance(error, GenerationError)
            seen["failed"] += 1
        else:
            assert error is None
            assert job.listener.answer == alone(job.request, world.limits.window)
            seen["cached"] += bool(job.listener.num_cached)
    return seen


def test_every_request_ends_once_with_the_answer_that_it_gets_alone():
    seen = Counter()
    for seed in range(100):
        try:
            seen += simulate(seed)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert min(seen[each] for each in ("preempted", "aborted", "failed", "cached")) >= 30, seen
