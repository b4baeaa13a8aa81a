"""Lay out the page's plots. Places are percentages, so a plot fits any width and its text stays."""

import math
from collections import defaultdict
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np

from multigraft.evaluation.ranking import Ranking, Row

_MAX_RUNS = 8  # as many as the page has colours
_MAX_POINTS = 100  # of a run


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_log: bool = False
    margin: float = 5

    def place(self, value: float) -> float:
        low, high, value = (math.log(x) if self.is_log else x for x in (self.low, self.high, value))
        share = (value - low) / (high - low) if high > low else 0.5
        return round(self.margin + (100 - 2 * self.margin) * min(max(share, 0), 1), 2)

    def ticks(self, least_gap: float = 1e-6) -> list[float]:
        """A few round values."""
        if self.is_log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            values = [digit * 10.0**power for power in powers for digit in (1, 2, 5)]
            values = [value for value in values if self.low <= value <= self.high]
            return values[:: math.ceil(len(values) / 8)]
        if not least_gap <= self.high - self.low < math.inf:
            return [self.low]
        rough = max((self.high - self.low) / 6, least_gap)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= rough)
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


@dataclass(frozen=True)
class Point:
    row: Row
    x: float
    y: float  # from the top


@dataclass(frozen=True)
class Chart:
    metric: str
    lines: dict[str, list[Point]]  # by run, the best's first
    num_left_out: int  # runs
    base: Point | None
    steps: Axis
    values: Axis


def by_step(ranking: Ranking, metric: str) -> Chart | None:
    rows = [row for row in ranking.rows if metric in row.figures]
    runs = defaultdict[str, list[tuple[int, Row]]](list)
    for row in rows:
        if row.result.step is not None:
            runs[row.result.run or ""].append((row.result.step, row))
    if not runs:
        return None
    shown = {run: _thinned(runs[run]) for run in [*runs][:_MAX_RUNS]}
    steps, drawn = zip(*(pair for line in shown.values() for pair in line), strict=True)
    base = [row for row in rows if row.result.adapter is None]
    values = [row.figures[metric] for row in (*drawn, *base)]
    # The base's loss is often many times the checkpoints', which a linear axis would flatten.
    is_log = metric == "loss" and max(values) > 5 * min(values) > 0
    across, up = Axis(min(steps), max(steps), margin=3), Axis(min(values), max(values), is_log, 8)

    def point(step: int, row: Row) -> Point:
        return Point(row, across.place(step), round(100 - up.place(row.figures[metric]), 2))

    # A run is a whole path, and the folders that all of them share tell the reader nothing.
    start = commonprefix([*shown]).rfind("/") + 1  # noqa: RUF071
    lines = {run[start:]: [point(*pair) for pair in line] for run, line in shown.items()}
    level = point(0, base[0]) if base else None
    return Chart(metric, lines, len(runs) - len(shown), level, across, up)


def differences(rows: list[Row]) -> Axis:
    """The axis of the intervals. The base is usually far off, and does not stretch it."""
    compared = [row for row in rows if row.interval]
    adapters = [row for row in compared if row.result.adapter is not None]
    ends = [0, *(end for row in adapters or compared for end in row.interval or ())]
    return Axis(min(ends), max(ends))


def _thinned(line: list[tuple[int, Row]]) -> list[tuple[int, Row]]:
    """Order a run by step, and keep its best checkpoint, which comes first, among the points."""
    ordered = sorted(line, key=lambda pair: pair[0])
    kept = {*np.linspace(0, len(line) - 1, _MAX_POINTS).round()}
    return [pair for index, pair in enumerate(ordered) if index in kept or pair is line[0]]
