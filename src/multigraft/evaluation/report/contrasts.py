"""Choose the examples on which the adapters differ most, and whose answers to show for each."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from multigraft.evaluation.ranking import Ranking, Row
from multigraft.evaluation.results import Evaluation, Floats

if TYPE_CHECKING:
    from multigraft.evaluation.examples import Example

_MAX_EXAMPLES = 12
_MAX_COLUMNS = 4


@dataclass(frozen=True)
class Column:
    row: Row
    figures: dict[str, float]  # on this example
    answer: str | None
    standing: str  # on this example: best, worst or neither


@dataclass(frozen=True)
class Contrast:
    example: "Example"
    columns: list[Column]


def contrasts(evaluation: Evaluation, ranking: Ranking) -> list[Contrast]:
    if len(rows := ranking.ranked) < 2:
        return []
    # The base differs from every adapter, so it would hide how they differ from each other.
    adapters = [row for row in rows if row.result.adapter is not None]
    compared = adapters if len(adapters) > 1 else rows
    scores = _scores(compared, ranking.by)
    has_loss = all("loss" in row.figures for row in compared)
    spreads = [_spread(_scores(compared, "loss") if has_loss else scores), _spread(scores)]
    order = np.lexsort(-np.array(spreads))[:_MAX_EXAMPLES]
    return [
        Contrast(evaluation.examples[index], _columns(rows, compared, scores[:, index], index))
        for index in map(int, order)
        if any(spread[index] for spread in spreads)
    ]


def _scores(rows: list[Row], name: str) -> Floats:
    """Each row's value for each example, signed so that higher is better."""
    metrics = (row.result.metrics[name] for row in rows)
    return np.array([-each.values if each.lower_is_better else each.values for each in metrics])


def _spread(scores: Floats) -> Floats:
    spread: Floats = (scores - scores[0]).std(axis=0)  # Equal scores give exactly zero.
    return spread


def _columns(rows: list[Row], compared: list[Row], scores: Floats, index: int) -> list[Column]:
    top, bottom = compared[scores.argmax()], compared[len(scores) - 1 - scores[::-1].argmin()]
    base = [row for row in rows if row.result.adapter is None]
    chosen = [*dict.fromkeys([rows[0], top, bottom, *base, *rows[:_MAX_COLUMNS]])][:_MAX_COLUMNS]
    standings = {scores.max(): "best", scores.min(): "worst"} if np.ptp(scores) else {}
    by_row = {row: standings.get(score, "") for row, score in zip(compared, scores, strict=True)}
    return [
        Column(
            row,
            {name: float(row.result.metrics[name].values[index]) for name in row.figures},
            row.result.answers[index] if row.result.answers else None,
            by_row.get(row, ""),
        )
        for row in sorted(chosen, key=rows.index)
    ]
