"""Known answers, played through the real speculator on a machine with a known cost of a row."""

import random
from dataclasses import dataclass, field

from multigraft.backends.interface import Sampling
from multigraft.core.adapter import LoadedAdapter
from multigraft.core.group import SequenceGroup
from multigraft.core.request import Request, SamplingRules
from multigraft.core.sequence import Sequence
from multigraft.core.speculation.speculator import AdaptiveSpeculator, DraftLimits

VOCAB = 70_000


def free_up_to(num_rows):
    """A step is bound by memory up to about this many rows, and by arithmetic from there."""
    return lambda rows: (1 + (rows / num_rows) ** 3) ** (1 / 3)


def words(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def sequence(prompt, answer, salt=None, adapters=(), shares_cache=True):
    """A sequence that has its first token."""
    rules = SamplingRules(sampling=Sampling(), vocab_size=VOCAB)
    request = Request(prompt=prompt, rules=rules, max_tokens=len(answer), cache_salt=salt)
    loaded = tuple((LoadedAdapter(digest, None), strength) for digest, strength in adapters)
    made = Sequence(SequenceGroup(request, None, 0, 0, loaded), 0, 16, shares_cache)
    made.tokens.append(answer[0])
    made.whole = [*prompt, *answer]
    return made


@dataclass
class Model:
    """A draft model that is right at this rate, and whose time is counted in plain steps."""

    accuracy: float
    step_cost: float
    prefill_cost: float = 0.0
    cost: float = 0.1
    spent: float = 0.0
    known: dict = field(default_factory=dict)

    def propose(self, wanted):
        self.spent += self.step_cost * max(count for _, count in wanted)
        drafts = []
        for each, count in wanted:
            start = len(each.tokens)
            self.spent += self.prefill_cost * (start - self.known.get(each, 0))
            self.known[each] = start
            places = range(start, start + count)
            is_wrong = [random.Random(place).random() > self.accuracy for place in places]
            drafts.append([each.whole[place] ^ is_wrong[place - start] for place in places])
        return drafts

    def free(self, each):
        self.known.pop(each, None)


class Machine:
    """Its speed swings twofold, and now and then a step stalls."""

    def __init__(self, cost=None, limits=None, shares_answers=True, model=None):
        self.speculator = AdaptiveSpeculator(limits or DraftLimits(), shares_answers, model)
        self.cost, self.model = cost or free_up_to(8), model
        self.drafts = []  # the lengths of each step's
        self._random, self._seconds = random.Random(0), 0.05

    def speedup(self, *sequences, finishes=True):
        """Run a batch to its end, and compare its time with that of plain steps."""
        left = [len(each.whole) - len(each.tokens) for each in sequences]
        plain = sum(self.cost(sum(step < count for count in left)) for step in range(max(left)))
        running, spent, self.drafts = [*sequences], 0.0, []
        while running:
            spent += self._step(running)
            for each in [each for each in running if len(each.tokens) == len(each.whole)]:
                running.remove(each)
                self.speculator.free(each, finishes)
        return plain / spent

    def _step(self, running):
        speculator, model, rng = self.speculator, self.model, self._random
        limits = {each: len(each.whole) - len(each.tokens) - 1 for each in running}
        drafts = speculator.propose([each for each in limits.items() if each[1]], len(running), 512)
        self.drafts.append([*map(len, drafts.values())])
        cost = self.cost(len(running) + (num_rows := sum(self.drafts[-1])))
        if rng.random() < 0.02:
            self._seconds = rng.uniform(0.05, 0.1)
        noise = rng.lognormvariate(0, 0.05) * (4 if rng.random() < 0.02 else 1)
        speculator.cost.record(len(running), num_rows, 100, cost * self._seconds * noise)
        if model and model.spent:
            speculator.planner.record(model.spent * noise)
            cost, model.spent = cost + model.spent * self.cost(len(running)), 0.0
        for each in running:
            draft, start, count = drafts.get(each, ()), len(each.tokens), 0
            assert len(draft) <= limits[each]
            while count < len(draft) and draft[count] == each.whole[start + count]:
                count += 1
            each.tokens.extend(each.whole[start : start + count + 1])
            if draft:
                speculator.verified(each, len(draft), count)
        return cost
