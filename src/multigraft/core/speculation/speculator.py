"""Chooses a step's drafts, so that the step gives the most tokens a second."""

import sys
from collections import abc
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from weakref import WeakKeyDictionary

from multigraft.core.group import SequenceGroup
from multigraft.core.sequence import Sequence
from multigraft.core.speculation.constrained import constrained_draft
from multigraft.core.speculation.cost import StepCost
from multigraft.core.speculation.interface import Candidate, DraftModel
from multigraft.core.speculation.lookup import MAX_MATCH, Draft, Lookup
from multigraft.core.speculation.model_planner import ModelPlanner
from multigraft.core.speculation.scopes import Scopes
from multigraft.core.speculation.spelling import Speller
from multigraft.core.speculation.tokens import as_text

_MAX_TOKENS = 63
_MIN_CHANCE, _MAX_CHANCE = 0.05, 0.98
_BATCH_MARGIN = 0.5
# Drafts may delay a sequence by this share of a step for each of its tokens. Each step of delay
# beyond that adds this margin to the cost of every draft row, until the sequence has caught up.
_DELAY_A_TOKEN, _DELAY_MARGIN = 0.01, 3.0
_MIN_GAIN = 1.02  # Below this, a draft's gain is within the error of its estimate.
# Sequences that had no draft take turns to search, within this share of a step's time.
_SEARCH_SHARE = 0.01
_SEARCH_SECONDS, _SEARCH_SECONDS_PER_TOKEN = 2e-5, 8e-10
_RESPELL_SECONDS = 1e-4  # that must be left for a search in the prompt's text


@dataclass(frozen=True)
class DraftLimits:
    max_tokens: int | None = None
    min_match: int | None = None
    max_match: int | None = None
    keeps_answers: bool = True


class AdaptiveSpeculator:
    def __init__(
        self,
        limits: DraftLimits,
        shares_answers: bool,
        draft_model: DraftModel | None = None,
        speller_of: abc.Callable[[Sequence], Speller | None] = lambda _: None,
    ) -> None:
        self.cost = StepCost()
        self.scopes = Scopes()
        self.planner = ModelPlanner(draft_model) if draft_model else None
        self._max_tokens = min(limits.max_tokens or _MAX_TOKENS, _MAX_TOKENS)
        self._min_match = min(limits.min_match or 0, MAX_MATCH)
        self._max_match = limits.max_match or MAX_MATCH
        self._shares_answers = shares_answers and limits.keeps_answers
        self._speller_of = speller_of
        self._lookups: dict[Sequence, Lookup] = {}
        self._prompts: WeakKeyDictionary[SequenceGroup, str] = WeakKeyDictionary()
        self._drafted: dict[Sequence, list[int]] = {}  # in the last step
        # In plain steps: what all draft rows have cost a sequence, less what it has gained.
        self._delays: dict[Sequence, float] = {}
        self._search_seconds, self._turn = 0.0, 0

    def propose(
        self, candidates: abc.Sequence[Candidate], num_rows: int, spare_rows: int
    ) -> dict[Sequence, list[int]]:
        if not (count := len(candidates)) or spare_rows <= 0:
            return {}
        curve = self.cost.curve(count, len(candidates[0][0].tokens))
        # A row pays only if it gives its token sooner than the step gives one on average.
        least_chance = max(count * _markup(count) * curve.least_row_cost, _MIN_CHANCE)
        if least_chance > _MAX_CHANCE or (num_rows == count > 1 and curve.needs_plain_step):
            return {}
        drafts = self._look_up(candidates, least_chance, curve.costs)
        if not drafts and not self.planner:
            self._drafted = {}
            return {}
        costs = curve.costs
        if num_rows > count:  # Prompt tokens have already taken the cheapest rows.
            start = min(num_rows - count, len(costs) - _MAX_TOKENS - 1)
            costs = [1 + each - costs[start] for each in costs[start:]]
        costs = costs[: spare_rows + 1]
        markup = _markup(count) + _DELAY_MARGIN * self._excess_delay(candidates)
        if self.planner:
            self._ask_model(self.planner, candidates, drafts, costs, markup)
        chosen, _ = _choose(drafts, count, costs, markup)
        self._drafted = chosen.copy()
        if chosen:
            delay = _markup(count) * (costs[sum(map(len, chosen.values()))] - 1)
            for sequence, _ in candidates:
                self._delays[sequence] = self._delays.get(sequence, 0.0) + delay
        return chosen

    def verified(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        self._delays[sequence] = self._delays.get(sequence, 0.0) - num_accepted
        if self.planner:
            self.planner.verified(sequence, num_drafted, num_accepted)

    def free(self, sequence: Sequence, finished: bool) -> None:
        lookup = self._lookups.pop(sequence, None)
        self._drafted.pop(sequence, None)
        self._delays.pop(sequence, None)
        if self.planner:
            self.planner.free(sequence)
        if finished and self._shares_answers and _fits(sequence):
            answer = as_text(sequence.tokens[-sequence.num_outputs - MAX_MATCH :])
            record = lookup.record if lookup else self._record(sequence)
            self.scopes.add(sequence.root_hash, answer, record)

    def _excess_delay(self, candidates: abc.Sequence[Candidate]) -> float:
        """How far past its allowance the drafts of a batch have delayed its slowest sequence."""
        delays = self._delays
        excess = (delays.get(each, 0) - _DELAY_A_TOKEN * each.num_outputs for each, _ in candidates)
        return max(0.0, *excess)

    def _look_up(
        self, candidates: abc.Sequence[Candidate], least_chance: float, costs: list[float]
    ) -> dict[Sequence, Draft]:
        seconds = min(self._search_seconds, 0) + _SEARCH_SHARE * self.cost.plain_seconds
        drafts, turn = {}, self._turn % len(candidates)
        for sequence, most in (*candidates[turn:], *candidates[:turn]):
            if has_turn := seconds > 0:
                self._turn += 1
            elif sequence not in self._drafted:
                continue
            if not (lookup := self._lookups.get(sequence) or self._start(sequence)):
                continue
            scope, limit = self.scopes.get(sequence.root_hash), min(most, self._max_tokens)
            earlier, respells = scope.answers if scope else "", seconds > _RESPELL_SECONDS
            lookup.read(sequence.tokens)
            num_searched = lookup.search(earlier, respells)
            if has_turn:
                seconds -= _SEARCH_SECONDS + _SEARCH_SECONDS_PER_TOKEN * num_searched
            if sequence.may_force_tokens:
                search = partial(Lookup.search, earlier=earlier, respells=respells)
                draft = constrained_draft(
                    sequence, lookup, search, least_chance, costs[: limit + 1]
                )
            else:
                draft = lookup.draft(limit, least_chance)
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
        lookup = Lookup(
            prompt,
            self._speller_of(sequence),
            self._record(sequence),
            self._min_match,
            self._max_match,
        )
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
        markup: float,
    ) -> None:
        """Replace the drafts that lookup is unsure of."""
        confident, unsure = {}, []
        for sequence, limit in candidates:
            planner.skip(sequence)
            has_images = bool(sequence.group.request.images)  # which a draft model cannot read
            draft = drafts.get(sequence)
            if draft and (has_images or sum(draft[1]) >= planner.worth(sequence)):
                confident[sequence] = draft
            elif limit and not has_images:
                unsure.append((sequence, min(limit, self._max_tokens)))
        chosen, num_tokens = _choose(confident, len(candidates), costs, markup)
        costs = costs[sum(map(len, chosen.values())) :]
        for sequence, tokens in planner.propose(unsure, num_tokens, costs).items():
            chance = planner.chance(sequence)
            drafts[sequence] = tokens, [chance**count for count in range(1, len(tokens) + 1)]


def _fits(sequence: Sequence) -> bool:
    return sequence.group.request.rules.vocab_size <= sys.maxunicode


def _markup(num_sequences: int) -> float:
    """A batch's rows must pay with a margin, since they may cost less once some sequences end."""
    return 1 + _BATCH_MARGIN * (1 - 1 / num_sequences)


def _choose(
    drafts: dict[Sequence, Draft], num_sequences: int, costs: list[float], markup: float
) -> tuple[dict[Sequence, list[int]], float]:
    """Cut the drafts to the rows that pay, and give the step's expected tokens too.

    This maximizes the geometric mean of the sequences' speeds. The plain sum would slow a whole
    batch for the one sequence that copies, and a batch ends with its slowest.
    """
    rows = []
    for sequence, (_, chances) in drafts.items():
        expected = 1.0
        for chance in chances:
            rows.append((1 + chance / expected, chance, sequence))
            expected += chance
    rows.sort(key=itemgetter(0), reverse=True)
    power = 1 / num_sequences
    gain, best, num_rows = 1.0, _MIN_GAIN**power, 0
    for count, (factor, _, _) in enumerate(rows[: len(costs) - 1], 1):
        gain *= factor**power
        if (speed := gain / (1 + markup * (costs[count] - 1))) > best:
            best, num_rows = speed, count
    chosen: dict[Sequence, list[int]] = {}
    for _, _, sequence in rows[:num_rows]:
        tokens = chosen.setdefault(sequence, [])
        tokens.append(drafts[sequence][0][len(tokens)])
    return chosen, num_sequences + sum(chance for _, chance, _ in rows[:num_rows])
