"""A step's seats on a model with a tower. Encoding takes a seat and a share, as prefill does."""

import math

from multigraft.core.budget import Seats, TokenBudget
from multigraft.core.images.encoder import EncoderScheduler
from multigraft.core.images.sequence import ImageSequence
from multigraft.core.images.task import Crop
from multigraft.core.sequence import Sequence

_MAX_PIECE_SHARE = 1 / 8  # of the budget


class ImageSeats(Seats):
    """A sequence that only encodes has a seat with no tokens."""

    def __init__(
        self,
        budget: TokenBudget,
        count: int,
        max_chunk: int,
        max_loras: int | None,
        encoder: EncoderScheduler,
    ) -> None:
        super().__init__(budget, count, max_chunk, max_loras)
        self._encoder = encoder
        self._encoding: set[Sequence] = set()

    def give(self, sequence: Sequence, most_work: float = math.inf) -> float:
        """Crops come before tokens, so that the prompt is then computed in whole chunks."""
        if not (isinstance(sequence, ImageSequence) and sequence.crops):
            return super().give(sequence, most_work)
        start, num_ready = sequence.num_computed + self.tokens.get(sequence, 0), sequence.num_ready
        end = sequence.num_computed + num_ready
        is_awaited = any(start < position <= end for position in sequence.branches)
        if is_awaited and (work := self._give_tokens(sequence, most_work)):
            return work
        if crop := self._encoder.next_crop(sequence):
            return self._give_patches(sequence, crop, min(most_work, self.most_work))
        return self._give_tokens(sequence, most_work) if num_ready else 0

    def _give_patches(self, sequence: Sequence, crop: Crop, most_work: float) -> float:
        if sequence not in self.tokens and not self._take_seat(sequence):
            return 0
        self.tokens.setdefault(sequence, 0)
        self._encoding.add(sequence)
        self._encoder.planned[crop] = None
        budget = self.budget
        most_work = min(most_work, budget.work_left)
        work = crop.plan(self._encoder.config, most_work, _MAX_PIECE_SHARE * budget.max_rows)
        budget.take_work(work)
        return work

    def _give_tokens(self, sequence: ImageSequence, most_work: float) -> float:
        """A bidirectional span takes its rows even past the budget, or streams would starve it."""
        if sequence in self._encoding or not (work := super().give(sequence, most_work)):
            return 0
        given = self.tokens[sequence]
        self.tokens[sequence] = total = sequence.num_unsplit(given)
        return work + self.budget.take_rows(sequence.num_computed + given, total - given)
