"""What the scheduler asks of speculation. A draft is only a guess, so none changes an answer."""

from collections import abc
from typing import Protocol

from multigraft.core.sequence import Sequence

# A sequence whose last token the step computes, and the most tokens that may be drafted after it.
Candidate = tuple[Sequence, int]


class Speculator(Protocol):
    """Chooses the drafts of a step, and their lengths."""

    def propose(
        self, candidates: abc.Sequence[Candidate], num_rows: int, spare_rows: int
    ) -> abc.Mapping[Sequence, abc.Sequence[int]]:
        """Drafts of at most `spare_rows` tokens in all, for a step that has `num_rows` so far."""

    def verified(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        """Called after a draft's step. The scheduler may have cut the draft to `num_drafted`."""

    def free(self, sequence: Sequence, finished: bool) -> None:
        """The sequence has left the batch: with a whole answer, or preempted, aborted or failed."""


class DraftModel(Protocol):
    """A second back end, with a cache of its own."""

    cost: float  # a guess at the time of its step over that of the served model's

    def propose(self, wanted: abc.Sequence[Candidate]) -> list[list[int]]:
        """A draft for each sequence, which may be shorter than wanted, or empty."""

    def free(self, sequence: Sequence) -> None: ...
