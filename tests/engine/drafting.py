"""Ask a draft model at nearly every step, and keep what it proposes."""

import random
from types import SimpleNamespace

import pytest

from multigraft.core.speculation.speculator import AdaptiveSpeculator
from multigraft.text.grammar import matcher


def make_masks_free(monkeypatch):
    """A mask's time decides which steps a sample joins, and whether its grammar takes drafts."""
    monkeypatch.setattr(matcher, "time", SimpleNamespace(thread_time=float, perf_counter=float))


@pytest.fixture(name="drafts")
def drafts_fixture(monkeypatch):
    """(sequence, position, draft) of each proposal. Some are skipped, and some spoilt afterwards.

    A speculator that times so small a model would soon stop asking it.
    """
    seen, caches, chance = [], set(), random.Random(0)

    def propose(self, candidates, *_):
        wanted = [(each, min(most, 6)) for each, most in candidates if chance.random() < 0.9]
        proposed, model = {}, self.planner._model.model
        caches.add(model.cache)
        for (sequence, _), draft in zip(wanted, model.propose(wanted), strict=True):
            if draft:
                seen.append((sequence, len(sequence.tokens), draft.copy()))
                draft[chance.randrange(len(draft))] ^= chance.random() < 0.5
                proposed[sequence] = draft
        return proposed

    make_masks_free(monkeypatch)
    monkeypatch.setattr(AdaptiveSpeculator, "propose", propose)
    yield seen
    assert not any(cache.fullest().num_used for cache in caches)


def agreement(drafts):
    return sum(list(each.tokens[at : at + len(d)]) == d for each, at, d in drafts) / len(drafts)
