"""Gives the speculator what core cannot have: a clock, a tokenizer and a log."""

import logging
import time
from collections import abc
from dataclasses import dataclass
from typing import cast

from multigraft.core.scheduler import Plan
from multigraft.core.sequence import Sequence
from multigraft.core.speculation.interface import Candidate, DraftModel
from multigraft.core.speculation.speculator import AdaptiveSpeculator, DraftLimits
from multigraft.core.speculation.spelling import Speller
from multigraft.engine.output_processor import OutputProcessor

logger = logging.getLogger("multigraft")


@dataclass
class _TimedModel:
    model: DraftModel
    cost: float
    seconds: float = 0.0  # of a call that the speculator has not yet been told of

    def propose(self, wanted: abc.Sequence[Candidate]) -> list[list[int]]:
        started = time.perf_counter()
        drafts = self.model.propose(wanted)
        self.seconds = time.perf_counter() - started
        return drafts

    def free(self, sequence: Sequence) -> None:
        self.model.free(sequence)


class Speculation:
    """Times the steps. Since no draft changes an answer, neither does the clock."""

    def __init__(self, limits: DraftLimits, shares_cache: bool, model: DraftModel | None) -> None:
        self._model = _TimedModel(model, model.cost) if model else None
        self.speculator = AdaptiveSpeculator(limits, shares_cache, self._model, _speller_of)
        self._shape: tuple[int, int, int] | None = None
        self._started = 0.0
        self._is_timed = self._has_failed = False

    def before_schedule(self) -> None:
        """A step's time includes its planning, where a draft's masks are made."""
        self._started = time.perf_counter()

    def before_step(self, plan: Plan) -> None:
        num_rows = num_draft_rows = 0
        for sequence, count in plan:
            num_rows += count
            num_draft_rows += len(sequence.draft)
        shape = len(plan), num_draft_rows, len(plan[0][0].tokens)
        self._shape = shape if num_rows == len(plan) else None

    def after_step(self, error: str | None) -> None:
        """`error` is the latest that the speculator has raised."""
        speculator, model = self.speculator, self._model
        if self._shape:
            seconds = time.perf_counter() - self._started - (model.seconds if model else 0)
            speculator.cost.record(*self._shape, seconds)
            self._is_timed = True
        if model and model.seconds:
            if speculator.planner and self._is_timed:
                speculator.planner.record(model.seconds / speculator.cost.plain_seconds)
            model.seconds = 0.0
        if error and not self._has_failed:
            self._has_failed = True
            logger.error("A draft failed with %s. Answers are the same, but slower.", error)


def _speller_of(sequence: Sequence) -> Speller | None:
    request = cast("OutputProcessor", sequence.group.listener)
    return Speller(request.tokenizer, request.prompt_text) if request.tokenizer else None
