"""Floods that last long enough to show each one's share of the work, with no faults."""

import random
from collections import Counter
from functools import partial
from itertools import count

from multigraft.core.images.config import ImageConfig, StageCost
from multigraft.core.request import Tenant
from tests.core.world import Blank, World, request

_NUM_STEPS = 30
_ENDLESS = 2000  # tokens; more than those steps compute


class Floods:
    """Each flood is one call, which could use every step alone."""

    def __init__(self, rng, max_num_seqs, **config):
        self.max_rows, self._context = rng.choice([8, 16, 32]), rng.choice([500, 10**9])
        self.world = World(
            Blank,
            block_size=16,
            max_rows=self.max_rows,
            max_num_seqs=max_num_seqs,
            break_even_context=self._context,
            **config,
        )
        self.work, self._salts = Counter(), map(str, count())

    def add(self, kind, name, **options):
        def add(prompt, max_tokens, **rules):
            own = request(prompt, max_tokens, salt=next(self._salts), **options, **rules)
            return self.world.add(own, caller=name)

        if kind == "long prompt":
            add([1] * _ENDLESS, 1)
        elif kind == "many prompts":
            for _ in range(self.max_rows * _NUM_STEPS // 20):
                add([1] * 21, 1)
        else:
            add([1], _ENDLESS, num_samples=self.max_rows)

    def step(self):
        for sequence, start, num_tokens in self.world.step_with_starts():
            name = sequence.group.call.key[0]
            self.work[name] += num_tokens * (1 + (start + num_tokens / 2) / self._context)


_KINDS = "long prompt", "many prompts", "samples"


def _tenants_share_by_weight(rng):
    """Neither a tenant's priorities nor its number of calls earn it anything."""
    has_few_seats = rng.random() < 0.3
    floods = Floods(rng, 6 if has_few_seats else 64)
    tenants = [Tenant(name, rng.choice([1, 1, 3])) for name in "abc"[: rng.randint(2, 3)]]
    for tenant in tenants:
        kind = "samples" if has_few_seats else rng.choice(_KINDS)
        for number in range(rng.choice([1, 3])):
            floods.add(kind, (tenant, number), tenant=tenant, priority=rng.randint(-1, 1))
    for _ in range(_NUM_STEPS):
        floods.step()
        shares = [
            sum(work for (own, _), work in floods.work.items() if own == tenant) / tenant.weight
            for tenant in tenants
        ]
        assert max(shares) - min(shares) <= floods.max_rows / 4 + 4, "a tenant has an unfair share"


def _images_are_charged_like_prompts(rng):
    """One stage of this tower is far more work than a step, and has attention."""
    costs, side = (StageCost(0.1, 0.0001),) * 50, 40
    floods = Floods(rng, 64, images=ImageConfig(stages=costs))
    world, tenants = floods.world, [Tenant("a", rng.choice([1, 3])), Tenant("b")]
    tenants = rng.choice([tenants, tenants[:1] * 2])
    floods.add(rng.choice(_KINDS[:2]), "text", tenant=tenants[0])
    world.add(world.with_images(request([1], tenant=tenants[1]), [1], [(side, side)], start=0))
    floods.step()
    world.read_images()
    floods.work.clear()
    for _ in range(_NUM_STEPS):
        floods.step()
        work = sum(len(rows) for *_, rows in world.tower.pieces) * (0.1 + 0.0001 * side**2)
        assert work <= floods.max_rows + 1, "an image takes more than a step"
        floods.work["image"] += work
    text, image = floods.work["text"] / tenants[0].weight, floods.work["image"] / tenants[1].weight
    assert abs(text - image) <= 2 * floods.max_rows + 4, "an image has an unfair share"


def _calls_share_equally(rng, max_num_seqs):
    """A call that comes late gets as much from then on as the others, and no more."""
    floods, names = Floods(rng, max_num_seqs), range(rng.randint(2, 6))
    for name in names:
        floods.add("long prompt" if max_num_seqs < 64 else rng.choice(_KINDS), name)
        for _ in range(_NUM_STEPS // 3 if name == names[-2] else 0):
            floods.step()
    floods.work.clear()
    for number in range(1, _NUM_STEPS * 2 // 3):
        floods.step()
        shares = [floods.work[name] for name in names]
        # A call's first stream gets its token in each step, beside the call's share.
        most = floods.max_rows + 4 if max_num_seqs < 64 else floods.max_rows / 2 + 4 + number
        assert max(shares) - min(shares) <= most, "a call has an unfair share"


def _a_long_prompt_finishes_among_newcomers(rng):
    floods = Floods(rng, rng.choice([1, 2, 64]))
    world, length = floods.world, rng.choice([1, 2])
    prompt = world.add(request([2] * 2 * floods.max_rows, 1))
    clients = [None] * (floods.max_rows if length == 1 else 3)
    for _ in range(2 * _NUM_STEPS):
        clients = [
            each if each and not each.ended else world.add(request([1] * length, 1))
            for each in clients
        ]
        world.step()
        if prompt.ended:
            return
    raise AssertionError("newcomers starve a long prompt")


def _an_urgent_newcomer_waits_for_no_less_urgent_prompt(rng):
    """That prompt gets only what the urgent ones leave, so its prefix may never come."""
    floods = Floods(rng, rng.choice([2, 64]))
    world = floods.world
    world.add(request([2] * _ENDLESS, 1, priority=1))
    world.step()
    floods.add(rng.choice(_KINDS), "urgent")
    world.step()
    newcomer = world.add(request([2] * 100, 1))
    seated = [sequence.group for _ in range(2) for sequence, _ in world.step()]
    assert newcomer in seated, "a newcomer waits for a less urgent prompt"


_CHECKS = {
    "urgent newcomer": _an_urgent_newcomer_waits_for_no_less_urgent_prompt,
    "tenants' shares": _tenants_share_by_weight,
    "calls' shares": partial(_calls_share_equally, max_num_seqs=64),
    "calls' shares of two seats": partial(_calls_share_equally, max_num_seqs=2),
    "images' shares": _images_are_charged_like_prompts,
    "long prompt among newcomers": _a_long_prompt_finishes_among_newcomers,
}


def simulate_floods(number):
    name = list(_CHECKS)[number % len(_CHECKS)]
    _CHECKS[name](random.Random(number))
    return Counter([name])
