"""A speculator that does its worst, and the checks on what any speculator is told and drafts."""

from collections import defaultdict

from multigraft.core.speculation.speculator import DraftLimits
from multigraft.engine.speculation import Speculation
from tests.simulation.broken import escapes
from tests.simulation.model import NAN, NUM_SAMPLED, RAISES, STOP_TEXT, VOCAB
from tests.simulation.traffic import MAX_LENGTH, STOPS

_ODD_TOKENS = min(STOPS), STOP_TEXT, NAN, NAN, RAISES, RAISES, VOCAB, -1


class PlannedError(Exception):
    pass


class Adversary:
    """Knows each answer, spoils it at a random place, and ignores every limit."""

    def __init__(self, rng, caller_of):
        self._rng, self._caller_of = rng, caller_of

    def propose(self, candidates, num_rows, spare_rows):
        return {sequence: self._draft(sequence) for sequence, _ in candidates}

    def verified(self, sequence, num_drafted, num_accepted):
        pass

    def free(self, sequence, finished):
        pass

    def _draft(self, sequence):
        rng, solo = self._rng, self._caller_of(sequence).solo
        right = solo[sequence.sample].tokens[len(sequence.tokens) :] if solo else []
        draft = (right + [7] * MAX_LENGTH)[: rng.choice([0, 1, 2, 3, 5, MAX_LENGTH])]
        if draft and rng.random() < 0.65:
            wrong = rng.choice(_ODD_TOKENS) if rng.random() < 0.4 else rng.randrange(NUM_SAMPLED)
            draft[rng.randrange(min(len(draft), 4))] = wrong
        return draft


class Watched:
    """Stands between the scheduler and a speculator, and raises in the latter's place at times."""

    def __init__(self, speculator, world):
        self._speculator, self._world, self._seen = speculator, world, world.seen
        self._known = set()  # sequences that were candidates, until they are freed
        self._drafts = {}  # of the planned step: where each starts, and its tokens
        self._answered = defaultdict(set)  # the tokens of whole answers, by scope
        self._counts = [0, 0, 0]

    def __getattr__(self, name):
        return getattr(self._speculator, name)

    def propose(self, candidates, num_rows, spare_rows):
        self._maybe_raise()
        return self._propose(candidates, num_rows, spare_rows)

    def verified(self, sequence, num_drafted, num_accepted):
        self._verified(sequence, num_drafted, num_accepted)
        self._maybe_raise()

    def free(self, sequence, finished):
        self._free(sequence, finished)
        self._maybe_raise()

    def before_step(self, plan):
        self._drafts = {each: (len(each.tokens), [*each.draft]) for each, _ in plan if each.draft}

    def after_step(self, scheduler):
        assert not self._drafts, "a draft's step was not reported"
        assert self._known <= {*scheduler.running}, "a sequence left, and was not freed"
        drafts = scheduler.drafts
        counts = [drafts.num_drafts, drafts.num_draft_tokens, drafts.num_accepted_tokens]
        assert counts == self._counts, "the metrics differ from the drafts"
        assert sum(drafts.num_accepted_tokens_per_pos) == counts[2], "positions do not add up"
        assert not drafts.error or "PlannedError" in drafts.error, drafts.error

    def _maybe_raise(self):
        if self._world.happens("speculator raised", 0.3):
            raise PlannedError

    def _scope(self, sequence):
        return self._world.caller_of(sequence).scope

    @escapes
    def _propose(self, candidates, num_rows, spare_rows):
        self._known.update(sequence for sequence, _ in candidates)
        drafts = self._speculator.propose(candidates, num_rows, spare_rows)
        if not isinstance(self._speculator, Adversary):
            limits = dict(candidates)
            assert sum(map(len, drafts.values())) <= spare_rows, "drafts exceed the spare rows"
            for sequence, draft in drafts.items():
                assert len(draft) <= limits[sequence], "a draft exceeds its limit"
                self._check_source(sequence, draft)
        return drafts

    def _check_source(self, sequence, draft):
        """Looked-up tokens come from the sequence, or from whole answers of its own scope."""
        if self._world.setup.speculator == "lookup" and not sequence.may_force_tokens:
            foreign = {*draft} - {*sequence.tokens}
            assert foreign <= self._answered[self._scope(sequence)], "a draft crossed a scope"
            self._seen["drafted from an earlier answer"] += bool(foreign)

    @escapes
    def _verified(self, sequence, num_drafted, num_accepted):
        start, draft = self._drafts.pop(sequence)
        new = [*sequence.tokens[start:]]
        assert num_drafted == len(draft), "a draft's length is reported wrong"
        assert draft[:num_accepted] == new[:-1], "acceptance is reported wrong"
        for index, count in enumerate([1, num_drafted, num_accepted]):
            self._counts[index] += count
        if new and not self._is_whole(sequence):
            assert new[-1:] != draft[num_accepted : num_accepted + 1], "a right token was dropped"
        config, seen = self._world.setup.config, self._seen
        seen["draft withdrawn"] += not new
        seen["draft accepted"] += num_accepted == num_drafted
        seen["draft partly accepted"] += 0 < num_accepted < num_drafted
        seen["draft rejected"] += bool(new) and not num_accepted
        seen["answer ended inside a draft"] += self._is_whole(sequence) and len(new) <= num_drafted
        seen["a draft's state was lost"] += bool(new) and sequence.num_pending > 1
        if num_accepted:
            seen["accepted with state"] += config.cache_size.num_slots > 0
            seen["accepted past a window"] += any(0 < each < start for each in config.windows)
            seen["accepted while running ahead"] += config.runs_ahead
            seen[f"accepted from {self._world.setup.speculator}"] += 1
        self._speculator.verified(sequence, num_drafted, num_accepted)

    def _is_whole(self, sequence):
        solo = self._world.caller_of(sequence).solo
        return bool(solo) and len(sequence.tokens) == len(solo[sequence.sample].tokens)

    @escapes
    def _free(self, sequence, finished):
        assert sequence.group.request.max_tokens, "a text without an answer reached the speculator"
        assert finished == self._is_whole(sequence), "`finished` is wrong"
        self._known.discard(sequence)
        self._drafts.pop(sequence, None)
        if finished and self._world.setup.config.shares_cache:
            self._answered[self._scope(sequence)].update(sequence.tokens)
        self._speculator.free(sequence, finished)


def make_speculation(world, draft_model):
    """The loop's real `Speculation`, with its speculator watched or replaced."""
    limits = DraftLimits(world.rng.choice([None, None, 2]))
    speculation = Speculation(limits, world.setup.config.shares_cache, draft_model)
    speculator = speculation.speculator
    if world.setup.speculator == "adversary":
        speculator = Adversary(world.rng, world.caller_of)
        speculation.before_step = speculation.after_step = lambda _: None
    speculation.speculator = Watched(speculator, world)
    return speculation
