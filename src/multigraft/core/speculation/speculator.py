"""Chooses a step's drafts, so that the step gives the most tokens a second."""

import sys
from collections import abc
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from multigraft.core.sequence import Sequence, SequenceGroup
from multigraft.core.speculation.cost import StepCost
from multigraft.core.speculation.interface import Candidate, DraftModel
from multigraft.core.speculation.lookup import MAX_MATCH, Lookup, as_text
from multigraft.core.speculation.model_planner import ModelPlanner
from multigraft.core.speculation.scopes import Scopes

_MAX_TOKENS = 63
_MIN_CHANCE, _MAX_CHANCE = 0.05, 0.98
_MIN_GAIN = 1.02  # Below this, a draft's gain is within the error of its estimate.
# Sequences that had no draft take turns to search, within this share of a step's time.
_SEARCH_SHARE = 0.01
_SEARCH_SECONDS, _SEARCH_SECONDS_PER_TOKEN = 2e-5, 4e-10

# Tokens, and for each the chance that it and all before it are accepted.
Draft = tuple[list[int], list[float]]


@dataclass(frozen=True)
class DraftLimits:
    max_tokens: int | None = None
    min_match: int | None = None
    max_match: int | None = None
    keeps_answers: bool = True


class AdaptiveSpeculator:
    def __init__(
        self, limits: DraftLimits, shares_answers: bool, draft_model: DraftModel | None = None
    ) -> None:
        self.cost = StepCost()
        self.scopes = Scopes()
        self.planner = ModelPlanner(draft_model) if draft_model else None
        self._max_tokens = min(limits.max_tokens or _MAX_TOKENS, _MAX_TOKENS)
        self._min_match = min(limits.min_match or 0, MAX_MATCH)
        self._max_match = limits.max_match or MAX_MATCH
        self._shares_answers = shares_answers and limits.keeps_answers
        self._lookups: dict[Sequence, Lookup] = {}
        self._prompts: WeakKeyDictionary[SequenceGroup, str] = WeakKeyDictionary()
        self._drafted: abc.Container[Sequence] = ()
        self._search_seconds, self._turn = 0.0, 0

    def propose(
        self, candidates: abc.Sequence[Candidate], num_rows: int, spare_rows: int
    ) -> dict[Sequence, list[int]]:
        if not (count := len(candidates)) or spare_rows <= 0:
            return {}
        curve = self.cost.curve(count, len(candidates[0][0].tokens))
        # A row pays only if it gives its token sooner than the step gives one on average.
        least_chance = max(count * curve.least_row_cost, _MIN_CHANCE)
        if least_chance > _MAX_CHANCE:
            return {}
        drafts = self._look_up(candidates, least_chance)
        if not drafts and not self.planner:
            self._drafted = ()
            return {}
        costs = curve.costs
        if num_rows > count:  # Prompt tokens have already taken the cheapest rows.
            start = min(num_rows - count, len(costs) - _MAX_TOKENS - 1)
            costs = [1 + each - costs[start] for each in costs[start:]]
        costs = costs[: spare_rows + 1]
        if self.planner:
            self._ask_model(self.planner, candidates, drafts, costs)
        chosen, _ = _choose(drafts, count, costs)
        self._drafted = chosen
        return chosen

    def verified(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        if self.planner:
            self.planner.verified(sequence, num_drafted, num_accepted)

    def free(self, sequence: Sequence, finished: bool) -> None:
        lookup, self._drafted = self._lookups.pop(sequence, None), ()
        if self.planner:
            self.planner.free(sequence)
        if finished and self._shares_answers and _fits(sequence):
            answer = as_text(sequence.tokens[-sequence.num_outputs - MAX_MATCH :])
            record = lookup.record if lookup else self._record(sequence)
            self.scopes.add(sequence.root_hash, answer, record)

    def _look_up(
        self, candidates: abc.Sequence[Candidate], least_chance: float
    ) -> dict[Sequence, Draft]:
        allowance = _SEARCH_SHARE * self.cost.plain_seconds
        seconds = min(self._search_seconds, 0) + allowance
        drafts, turn = {}, self._turn % len(candidates)
        for sequence, limit in (*candidates[turn:], *candidates[:turn]):
            if seconds > 0:
                self._turn += 1
            elif sequence not in self._drafted:
                continue
            if not (lookup := self._lookups.get(sequence) or self._start(sequence)):
                continue
            lookup.read(sequence.tokens)
            scope = self.scopes.get(sequence.root_hash)
            num_searched = lookup.search(scope.answers if scope else "")
            if seconds > 0:
                seconds -= _SEARCH_SECONDS + _SEARCH_SECONDS_PER_TOKEN * num_searched
            draft = lookup.draft(min(limit, self._max_tokens), least_chance)
            if draft[0]:
                drafts[sequence] = draft
        self._search_seconds = seconds
        return drafts

    def _start(self, sequence: Sequence) -> Lookup | None:
        if not _fits(sequence):
            return None
        group = sequence.group
        if not (prompt := self._prompts.get(group)):
            prompt = self._prompts[group] = as_text(sequence.tokens[: len(group.request.prompt)])
        lookup = Lookup(prompt, self._record(sequence), self._min_match, self._max_match)
        self._lookups[sequence] = lookup
        return lookup

    def _record(self, sequence: Sequence) -> dict[int, float]:
        scope = self.scopes.get(sequence.root_hash)
        return scope.record if scope else {}

    def _ask_model(
        self,
        planner: ModelPlanner,
        candidates: abc.Sequence[Candidate],
        drafts: dict[Sequence, Draft],
        costs: list[float],
    ) -> None:
        """Replace the drafts that lookup is unsure of."""
        confident, unsure = {}, []
        for sequence, limit in candidates:
            planner.skip(sequence)
            if (draft := drafts.get(sequence)) and sum(draft[1]) >= planner.worth(sequence):
                confident[sequence] = draft
            elif limit:
                unsure.append((sequence, min(limit, self._max_tokens)))
        chosen, num_tokens = _choose(confident, len(candidates), costs)
        costs = costs[sum(map(len, chosen.values())) :]
        for sequence, tokens in planner.propose(unsure, num_tokens, costs).items():
            chance = planner.chance(sequence)
            drafts[sequence] = tokens, [chance**count for count in range(1, len(tokens) + 1)]


def _fits(sequence: Sequence) -> bool:
    return sequence.group.request.rules.vocab_size <= sys.maxunicode


def _choose(
    drafts: dict[Sequence, Draft], num_sequences: int, costs: list[float]
) -> tuple[dict[Sequence, list[int]], float]:
    """Cut the drafts to the likeliest rows that pay, and give the step's expected tokens too."""
    rows = [(chance, sequence) for sequence, draft in drafts.items() for chance in draft[1]]
    rows.sort(key=lambda row: -row[0])
    expected = best_expected = float(num_sequences)
    best_rate, num_rows = num_sequences * _MIN_GAIN ** (1 / num_sequences), 0
    for count, (chance, _) in enumerate(rows[: len(costs) - 1], 1):
        expected += chance
        if expected > best_rate * costs[count]:
            best_rate, best_expected, num_rows = expected / costs[count], expected, count
    chosen: dict[Sequence, list[int]] = {}
    for _, sequence in rows[:num_rows]:
        tokens = chosen.setdefault(sequence, [])
        tokens.append(drafts[sequence][0][len(tokens)])
    return chosen, best_expected
