"""Intervals for the differences from the best, by a paired bootstrap over the examples.

The best was picked by these same examples, so among twenty equal checkpoints a plain 95% interval
would call several worse. Bonferroni's correction shares the 5% among the comparisons instead.
"""

import math
from collections.abc import Sequence

import numpy as np

from multigraft.evaluation.results import Metric

_ALPHA = 0.05
_NUM_RESAMPLES = 2000
_MAX_DRAWS = 2**20  # held at once


def fewest_differing(num_comparisons: int) -> int:
    """With fewer examples that differ, one side could win them all by chance (the sign test)."""
    return math.ceil(math.log2(2 * num_comparisons / _ALPHA))


def margins(best: Metric, others: Sequence[Metric], num_comparisons: int) -> list[float]:
    """Half of each interval: the bootstrap's standard error, times Student's t.

    The resamples' own percentiles would be too narrow for few examples, and noisy so far out.
    """
    if not others:
        return []
    size, random = len(best.values), np.random.default_rng(0)
    differences = np.empty((len(others), _NUM_RESAMPLES))
    chunk = max(_MAX_DRAWS // size, 1)
    for start in range(0, _NUM_RESAMPLES, chunk):
        draws = random.integers(size, size=(min(chunk, _NUM_RESAMPLES - start), size))
        draws += size * np.arange(len(draws))[:, None]
        counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)
        figures = best.resampled(counts)
        for row, other in zip(differences, others, strict=True):
            row[start : start + chunk] = other.resampled(counts) - figures
    errors = differences.std(axis=1) * math.sqrt(size / (size - 1))
    return [*map(float, errors * t_quantile(_ALPHA / num_comparisons, size - 1))]


def t_quantile(alpha: float, degrees: int) -> float:
    """The value that Student's |t| exceeds with the probability `alpha`."""
    # The angle atan(t / sqrt(degrees)) has a density in proportion to cos ** (degrees - 1).
    edges = np.linspace(min(math.pi / 2, 12 / math.sqrt(degrees)), 0, 4097)
    tail = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(alpha * tail[-1], tail, edges[1:]))
