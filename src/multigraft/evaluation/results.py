"""What `evaluate` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from multigraft.evaluation.examples import Example

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Metric:
    """A value for each example. The figure is their mean, with `weights` if there are any."""

    values: Floats
    weights: Floats | None = None  # A loss is weighted by the answers' tokens.
    lower_is_better: bool = False

    @property
    def value(self) -> float:
        return float(self.resampled(np.ones((1, len(self.values))))[0])

    def resampled(self, counts: Floats) -> Floats:
        """The figure for each row of `counts`, which says how often each example was drawn."""
        weights = np.ones_like(self.values) if self.weights is None else self.weights
        return counts @ (self.values * weights) / (counts @ weights)


@dataclass(frozen=True, eq=False, kw_only=True)
class MacroF1(Metric):
    """The mean F1 of the labels that are expected or predicted. `values` has each example's F1."""

    expected: NDArray[np.bool_]  # a row for each example, and a column for each label
    predicted: NDArray[np.bool_]

    def resampled(self, counts: Floats) -> Floats:
        hits = counts @ (self.expected & self.predicted)
        totals = counts @ self.expected + counts @ self.predicted
        scores = np.divide(2 * hits, totals, out=np.zeros_like(totals), where=totals > 0)
        mean: Floats = scores.sum(axis=1) / np.maximum((totals > 0).sum(axis=1), 1)
        return mean


@dataclass(eq=False)
class Result:
    """How the base, or one adapter, did."""

    adapter: str | None  # as it was given, or its path below `adapter_dir`; None for the base
    step: int | None = None  # of training
    run: str | None = None  # Checkpoints of one training run have the same.
    # loss, exact_match, valid_json and the caller's own; or accuracy and f1
    metrics: dict[str, Metric] = field(default_factory=dict, repr=False)
    # Each example's generated answer or predicted labels. Generated ones wait in a temporary file.
    answers: Sequence[str] | None = field(default=None, repr=False)
    num_cut_off: int | None = None  # generated answers that reached `max_tokens` or the context
    error: str | None = None  # why it has no metrics
    metric_errors: dict[str, str] = field(default_factory=dict)  # of the caller's own that failed
    # Results with the same number were scored on the same answer tokens, so their losses compare.
    tokenization: int | None = None

    @property
    def figures(self) -> dict[str, float]:
        return {name: metric.value for name, metric in self.metrics.items()}


@dataclass(eq=False)
class Evaluation:
    model: str
    examples: Sequence["Example"] = field(repr=False)
    results: list[Result]  # the base first, then the given adapters, then `adapter_dir`'s
    notes: list[str] = field(default_factory=list)  # such as why the base is left out

    # The modules below import this one, so these methods import them late.
    def ranking(self, by: str | None = None) -> list[dict[str, Any]]:
        """What `--json` prints, the best first. `by` is loss by default, or else accuracy."""
        from multigraft.evaluation.ranking import rank

        return rank(self.results, by).as_dicts()

    def table(self, by: str | None = None) -> str:
        """What `multigraft eval` prints."""
        from multigraft.evaluation.ranking import rank
        from multigraft.evaluation.report.table import table

        return table(self, rank(self.results, by))

    def write_report(self, path: str | os.PathLike[str], by: str | None = None) -> None:
        """Write the page of `--report`."""
        from multigraft.evaluation.ranking import rank
        from multigraft.evaluation.report.page import write

        write(self, rank(self.results, by), Path(path).expanduser())
