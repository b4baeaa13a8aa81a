"""Rank an evaluation's results, and say which of them are really worse than the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from multigraft.errors import InvalidRequestError
from multigraft.evaluation.bootstrap import fewest_differing, margins
from multigraft.evaluation.results import MacroF1, Metric, Result

Verdict = Literal[
    "best", "same", "indistinguishable", "too_few", "worse", "other_tokens", "unranked", "failed"
]


@dataclass(eq=False)
class Row:
    result: Result
    figures: dict[str, float]
    verdict: Verdict = "unranked"
    rank: int | None = None  # Equal figures share one.
    difference: float | None = None  # its figure less the best's
    interval: tuple[float, float] | None = None  # of the difference
    num_differing: int | None = None  # examples on which it and the best score differently


@dataclass(frozen=True)
class Ranking:
    by: str
    metrics: list[str]  # all that any row has, with `by` first
    rows: list[Row]  # the best first, and those that have no rank last

    @property
    def ranked(self) -> list[Row]:
        return [row for row in self.rows if row.rank]

    def as_dicts(self) -> list[dict[str, Any]]:
        return [self._as_dict(row) for row in self.rows]

    def _as_dict(self, row: Row) -> dict[str, Any]:
        result = row.result
        head = {"adapter": result.adapter, "rank": row.rank, "step": result.step, "run": result.run}
        tail = {
            "ranked_by": self.by,
            "difference": row.difference,
            "interval": row.interval and list(row.interval),
            "verdict": row.verdict,
            "num_cut_off": result.num_cut_off,
            "error": result.error,
            "metric_errors": result.metric_errors,
        }
        figures = {
            f"{name}_metric" if name in head | tail else name: row.figures.get(name)
            for name in self.metrics
        }
        return head | figures | tail


def rank(results: Sequence[Result], by: str | None = None) -> Ranking:
    rows = [Row(each, _finite(each), "failed" if each.error else "unranked") for each in results]
    names = [*dict.fromkeys(name for row in rows for name in row.figures)]
    if by is None:
        by = "accuracy" if "accuracy" in names and "loss" not in names else "loss"
    elif by not in names:
        raise InvalidRequestError(
            f"no result has the figure {by!r} to rank by; they have {', '.join(names) or 'none'}"
        )

    def order(row: Row) -> tuple[float, float]:
        sign = 1 if row.result.metrics[by].lower_is_better else -1
        return sign * row.figures[by], row.figures.get("loss", math.inf)

    ranked = sorted((row for row in rows if by in row.figures), key=order)
    if ranked:
        _compare(ranked, by)
    rest = sorted((row for row in rows if not row.rank), key=lambda row: row.verdict == "failed")
    return Ranking(by, sorted(names, key=lambda name: name != by) or [by], ranked + rest)


def _finite(result: Result) -> dict[str, float]:
    return {name: value for name, value in result.figures.items() if math.isfinite(value)}


def _compare(ranked: list[Row], by: str) -> None:
    best, *others = ranked
    best.rank, best.verdict = 1, "best"
    reference, tested = best.result.metrics[by], list[tuple[Row, float]]()
    for place, (above, row) in enumerate(zip(ranked, others, strict=False), 2):
        row.rank = above.rank if row.figures[by] == above.figures[by] else place
        if by == "loss" and row.result.tokenization != best.result.tokenization:
            row.verdict = "other_tokens"
            continue
        row.difference = row.figures[by] - best.figures[by]
        row.num_differing = _num_differing(row.result.metrics[by], reference)
        if row.num_differing < fewest_differing(len(others)):
            row.verdict = "too_few" if row.num_differing else "same"
        else:
            tested.append((row, row.difference))
    found = margins(reference, [row.result.metrics[by] for row, _ in tested], len(others))
    for (row, difference), margin in zip(tested, found, strict=True):
        row.verdict = "worse" if abs(difference) > margin else "indistinguishable"
        if math.isfinite(abs(difference) + margin):
            limit = 1.0 if _is_share(reference) and _is_share(row.result.metrics[by]) else math.inf
            row.interval = max(difference - margin, -limit), min(difference + margin, limit)


def _is_share(metric: Metric) -> bool:
    return isinstance(metric, MacroF1) or bool(np.isin(metric.values, (0, 1)).all())


def _num_differing(one: Metric, other: Metric) -> int:
    if (  # Two wrong labels score alike on their example, but not in the mean over the labels.
        isinstance(one, MacroF1)
        and isinstance(other, MacroF1)
        and one.predicted.shape == other.predicted.shape
    ):
        return int((one.predicted != other.predicted).any(axis=1).sum())
    return int(np.count_nonzero(one.values != other.values))
