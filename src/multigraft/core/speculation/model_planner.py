"""Decides when a draft model pays for its own time, and how many tokens to ask of it.

Time is counted in steps of the served model that have no draft.
"""

from collections import abc
from dataclasses import dataclass
from itertools import accumulate

from multigraft.core.sequence import Sequence
from multigraft.core.speculation.interface import Candidate, DraftModel

_MAX_TOKENS = 8
_EXTRA_TOKENS = 2  # beyond the best fixed length, since the model stops where it is unsure
_CHEAP_ROWS = 0.08  # what a row for each of those may cost
_MIN_GAIN = 1.03
_FADING = 0.999  # a step. Records fade to their priors, so a model that did not pay is retried.
_NEAR = 2 * _MAX_TOKENS  # A model that is further behind a sequence has a prefill to do.
_TYPICAL_ANSWER = 256
# A prefill waits until this share of its cost has been missed, since lookup may yet take over.
_PATIENCE = 0.2
_SEQUENCE_WEIGHT = 16  # tokens of a sequence's own record that count as much as the engine's


@dataclass(slots=True)
class _Mean:
    prior: float
    prior_weight: float
    total: float = 0.0
    weight: float = 0.0

    @property
    def value(self) -> float:
        return (self.prior * self.prior_weight + self.total) / (self.prior_weight + self.weight)

    def add(self, total: float, weight: float, kept: float = 1.0) -> None:
        self.total, self.weight = kept * self.total + total, kept * self.weight + weight


@dataclass(slots=True)
class _Progress:
    acceptance: _Mean
    num_known: int = 0  # tokens that the model has seen
    missed: float = 0.0  # time that the model would have saved
    is_drafted: bool = False


class ModelPlanner:
    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._acceptance = _Mean(0.75, 8)  # of a token, if those before it were accepted
        self._token_cost = _Mean(model.cost, 2)
        self._prefill_cost = _Mean(model.cost / 12, 64)  # of a token
        self._progress: dict[Sequence, _Progress] = {}
        self._last_call = 0, 0, False

    def chance(self, sequence: Sequence) -> float:
        if not (progress := self._progress.get(sequence)):
            progress = self._progress[sequence] = _Progress(_Mean(0.0, _SEQUENCE_WEIGHT))
        progress.acceptance.prior = self._acceptance.value
        return progress.acceptance.value

    def worth(self, sequence: Sequence) -> float:
        """How many tokens a lookup must promise to be as good as the model, which takes time."""
        chance, cost = self.chance(sequence), self._token_cost.value
        totals = accumulate(chance**length for length in range(_MAX_TOKENS + 1))
        return max(total / (1 + length * cost) for length, total in enumerate(totals)) - 1

    def propose(
        self, candidates: abc.Sequence[Candidate], num_tokens: float, costs: abc.Sequence[float]
    ) -> dict[Sequence, list[int]]:
        """So far the step gives `num_tokens`. With n rows more, it costs `costs[n]`."""
        for mean in self._acceptance, self._token_cost, self._prefill_cost:
            mean.add(0, 0, _FADING)
        length, gain = self._best_length(candidates, num_tokens, costs)
        if gain < _MIN_GAIN:
            return {}
        saving = (1 - 1 / gain) / len(candidates)
        ready = [each for each in candidates if self._repays_prefill(each[0], saving)]
        if len(ready) < len(candidates):
            length, gain = self._best_length(ready, num_tokens, costs)
            if gain < _MIN_GAIN:
                return {}
        for _ in range(_EXTRA_TOKENS):
            start, end = length * len(ready), (length + 1) * len(ready)
            length += end < len(costs) and costs[end] - costs[start] < _CHEAP_ROWS
        wanted = [(sequence, min(limit, length)) for sequence, limit in ready]
        drafts, num_prefilled, has_prefill = {}, 0, False
        for (sequence, _), draft in zip(wanted, self._model.propose(wanted), strict=True):
            progress = self._progress[sequence]
            num_behind = len(sequence.tokens) - progress.num_known
            has_prefill |= num_behind > _NEAR
            if draft:
                num_prefilled += num_behind if num_behind > _NEAR else 0
                drafts[sequence] = draft
                progress.num_known, progress.missed = len(sequence.tokens), 0.0
                progress.is_drafted = True
        self._last_call = max(map(len, drafts.values()), default=0), num_prefilled, has_prefill
        return drafts

    def record(self, cost: float) -> None:
        """Take the time of the model's last call."""
        length, num_prefilled, has_prefill = self._last_call
        expected = max(length, 1) * self._token_cost.value
        if has_prefill:
            self._prefill_cost.add(max(cost - expected, 0), num_prefilled, 0.9)
        else:
            self._token_cost.add(min(cost, 3 * expected), length, 0.95)

    def verified(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        if (progress := self._progress.get(sequence)) and progress.is_drafted:
            num_judged = min(num_accepted + 1, num_drafted)
            progress.acceptance.add(num_accepted, num_judged, 0.97)
            self._acceptance.add(num_accepted, num_judged, 0.99)

    def skip(self, sequence: Sequence) -> None:
        """The sequence's next draft is not the model's."""
        if progress := self._progress.get(sequence):
            progress.is_drafted = False

    def free(self, sequence: Sequence) -> None:
        self._progress.pop(sequence, None)
        self._model.free(sequence)

    def _best_length(
        self, candidates: abc.Sequence[Candidate], num_tokens: float, costs: abc.Sequence[float]
    ) -> tuple[int, float]:
        """The length that gives the most tokens a second, and its gain over no draft."""
        chances = [(self.chance(sequence), limit) for sequence, limit in candidates]
        rate, num_rows, best = num_tokens / costs[0], 0, (0, 1.0)
        for length in range(1, _MAX_TOKENS + 1):
            added = [chance**length for chance, limit in chances if limit >= length]
            num_tokens, num_rows = num_tokens + sum(added), num_rows + len(added)
            if not added or num_rows >= len(costs):
                break
            gain = num_tokens / (costs[num_rows] + length * self._token_cost.value) / rate
            if gain > best[1]:
                best = length, gain
        return best

    def _repays_prefill(self, sequence: Sequence, saving: float) -> bool:
        progress = self._progress[sequence]
        if (num_behind := len(sequence.tokens) - progress.num_known) <= _NEAR:
            return True
        progress.missed += saving
        cost, num_outputs = num_behind * self._prefill_cost.value, sequence.num_outputs
        num_left = sequence.group.request.max_tokens - num_outputs
        expected = saving * min(num_left, max(_TYPICAL_ANSWER, num_outputs))
        return progress.missed >= _PATIENCE * cost and expected > cost
