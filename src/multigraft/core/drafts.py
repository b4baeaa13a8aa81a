"""Fit a speculator's drafts into what a step has to spare, and count how they fare."""

from collections import abc

from multigraft.core.budget import TokenBudget
from multigraft.core.cache import Cache
from multigraft.core.lookahead import Lookahead
from multigraft.core.sequence import Sequence
from multigraft.core.speculation.interface import Speculator


class Drafts:
    """A draft holds blocks and slots only during its own step, so it takes none from a neighbour.

    A speculator that raises loses its drafts, and nothing else.
    """

    def __init__(self, speculator: Speculator | None, cache: Cache) -> None:
        self.speculator, self._cache = speculator, cache
        self.num_drafts = self.num_draft_tokens = self.num_accepted_tokens = 0
        self.num_accepted_tokens_per_pos: tuple[int, ...] = ()  # as long as the longest draft
        # The speculator's latest, as text: a traceback would keep a batch and its adapters alive.
        self.error: str | None = None

    def assign(self, plan: abc.Sequence[tuple[Sequence, int]], budget: TokenBudget) -> None:
        """Give drafts to the sequences of a plan, which has taken all else that it needs."""
        if not self.speculator or (spare_rows := budget.spare_rows) <= 0:
            return
        slots = self._cache.slots
        if slots and budget.num_rows > len(plan) and not slots.num_spare(1):
            # A draft after a chunk needs a slot for the chunk's end.
            plan = [(sequence, count) for sequence, count in plan if count == 1]
        candidates = [
            (sequence, most)
            for sequence, count in plan
            if (most := sequence.max_draft_length(count)) > 0
        ]
        if not candidates:
            return
        try:
            proposed = self.speculator.propose(candidates, budget.num_rows, spare_rows)
            for sequence, most in candidates if proposed else ():
                if (tokens := proposed.get(sequence)) and budget.spare_rows > 0:
                    self._fit(sequence, tokens[: min(most, budget.spare_rows)], budget)
        except Exception as error:
            self.error = repr(error)

    def verified(self, sequence: Sequence, num_accepted: int) -> None:
        """Count a draft whose step is over, and take it off its sequence."""
        num_drafted, counts = len(sequence.draft), self.num_accepted_tokens_per_pos
        sequence.draft = sequence.draft_specs = ()
        self.num_drafts += 1
        self.num_draft_tokens += num_drafted
        self.num_accepted_tokens += num_accepted
        counts += (0,) * (num_drafted - len(counts))
        accepted = [count + 1 for count in counts[:num_accepted]]
        self.num_accepted_tokens_per_pos = (*accepted, *counts[num_accepted:])
        try:
            if self.speculator:
                self.speculator.verified(sequence, num_drafted, num_accepted)
        except Exception as error:
            self.error = repr(error)

    def withdraw(self, sequence: Sequence) -> None:
        """Leave a sequence's step as it was planned before its draft, which counts as rejected."""
        self._cache.withdraw_draft(sequence)
        self.verified(sequence, 0)

    def free(self, sequence: Sequence, finished: bool) -> None:
        sequence.draft = sequence.draft_specs = ()
        try:
            if self.speculator and sequence.group.request.max_tokens:  # Others have no answer.
                self.speculator.free(sequence, finished)
        except Exception as error:
            self.error = repr(error)

    def _fit(self, sequence: Sequence, tokens: abc.Sequence[int], budget: TokenBudget) -> None:
        try:
            ahead = Lookahead(sequence)
        except Exception:  # The step meets this error too, and ends the request.
            return
        for token in tokens[: budget.affordable(len(sequence.tokens), len(tokens))]:
            if not ahead.take(token):
                break
        if ahead.tokens and (count := self._cache.hold_draft(sequence, len(ahead.tokens))):
            budget.take_chunk(len(sequence.tokens), count)
            sequence.draft, sequence.draft_specs = ahead.tokens[:count], ahead.specs[: count + 1]
