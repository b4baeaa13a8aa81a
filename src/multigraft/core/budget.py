"""What one step has to give: tokens, for chunked prefill, and seats."""

import math

from multigraft.core.adapter import AdapterRef
from multigraft.core.sequence import Sequence

# A step reads all the weights that it needs however few its rows, so a prompt's short rest is slow.
_FINISHING_SLACK = 0.125  # of the budget


class TokenBudget:
    """Counts work in tokens at position zero. A later token costs more, for its attention."""

    def __init__(self, max_rows: int, break_even_context: float) -> None:
        self._rows_left = self.max_rows = max_rows
        self._work_left = float(max_rows)
        self.context = break_even_context

    @property
    def has_room(self) -> bool:
        return self._rows_left > 0 and self._work_left > 0

    @property
    def num_rows(self) -> int:
        return self.max_rows - self._rows_left

    @property
    def spare_rows(self) -> int:
        return min(self._rows_left, int(self._work_left))

    @property
    def work_left(self) -> float:
        return self._work_left

    def cost(self, position: int, num_tokens: int) -> float:
        return num_tokens * (1 + (position + num_tokens / 2) / self.context)

    def take_decodes(self, sequences: list[Sequence]) -> bool:
        """Count one token of each sequence, if all of them fit."""
        work = len(sequences) + sum([each.num_computed for each in sequences]) / self.context
        for sequence in sequences:
            if not sequence.rules.is_plain:
                if work > self._work_left:
                    return False
                work += sequence.step_share() * self.max_rows
        if fits := work <= self._work_left:
            self._rows_left -= len(sequences)
            self._work_left -= work
        return fits

    def take_token(self, position: int) -> float:
        """Count one token, and return its work."""
        work = self.cost(position, 1)
        self._rows_left -= 1
        self._work_left -= work
        return work

    def take_rows(self, position: int, num_tokens: int) -> float:
        """Count these tokens whether or not they fit, and return their work."""
        self._rows_left -= num_tokens
        self.take_work(work := self.cost(position, num_tokens))
        return work

    def take_work(self, work: float) -> None:
        self._work_left -= work

    def take_sampling(self, sequence: Sequence) -> float:
        """Count the work of a slow mask or a long list, and return it."""
        work = sequence.step_share() * self.max_rows
        self._work_left -= work
        return work

    def affordable(self, position: int, num_tokens: int, most_work: float = math.inf) -> int:
        """How many of these tokens fit, which is at least one while `has_room`."""
        if num_tokens == 1 or not most_work:
            return 1
        work, reach = min(most_work, self._work_left), self.context + position
        slack = _FINISHING_SLACK * self.max_rows
        if num_tokens <= self._rows_left and self.cost(position, num_tokens) <= work + slack:
            return num_tokens
        affordable = math.sqrt(reach**2 + 2 * self.context * work) - reach
        return min(num_tokens, self._rows_left, math.ceil(affordable) or 1)

    def take_chunk(self, position: int, num_tokens: int, most_work: float = math.inf) -> int:
        """Count the tokens that are `affordable`, and return their number."""
        count = self.affordable(position, num_tokens, most_work)
        self._rows_left -= count
        self._work_left -= self.cost(position, count)
        return count


class Seats:
    """The sequences of one step and their tokens, within `max_num_seqs` and `max_loras`."""

    def __init__(
        self, budget: TokenBudget, count: int, max_chunk: int, max_loras: int | None
    ) -> None:
        self.budget, self.num_free = budget, count
        self.tokens: dict[Sequence, int] = {}
        self.most_work = math.inf  # that `give` adds at once; 0 for a single token
        self.refused: list[Sequence] = []  # for `max_loras`
        self.short_tenants: set[str] = set()  # that wanted a seat when none was free
        self._max_chunk, self._max_loras = max_chunk, max_loras
        self._refs: set[AdapterRef] = set()

    def _take_seat(self, sequence: Sequence) -> bool:
        if not self.num_free:
            self.short_tenants.add(sequence.group.call.tenant)
            return False
        if self._max_loras:
            refs = self._refs | sequence.group.refs
            if len(refs) > self._max_loras:
                self.refused.append(sequence)
                return False
            self._refs = refs
        self.num_free -= 1
        return True

    def give(self, sequence: Sequence, most_work: float = math.inf) -> float:
        """Add tokens to a sequence's part of the step, and return their work, or 0 if none."""
        given, num_pending = self.tokens.get(sequence, 0), sequence.num_pending
        most = min(sequence.num_ready, self._max_chunk) if num_pending > 1 else num_pending
        if not sequence.capacity or given >= most or not (given or self._take_seat(sequence)):
            return 0
        position = sequence.num_computed + given
        if num_pending == 1 and sequence.rules.is_plain:
            self.tokens[sequence] = 1
            return self.budget.take_token(position)
        if sequence.group.is_scoring:  # Its rows pass the LM head too, so each counts one more.
            num_scored = len(sequence.group.request.targets) or math.inf
            position += round(self.budget.context * min(num_scored / (num_pending - given), 1))
        if share := sequence.group.request.hidden_share:
            position += round(share * self.budget.max_rows * self.budget.context)
        count = self.budget.take_chunk(position, most - given, min(most_work, self.most_work))
        self.tokens[sequence] = given + count
        is_sampled = given + count == num_pending
        return self.budget.cost(position, count) + (
            is_sampled and self.budget.take_sampling(sequence)
        )
