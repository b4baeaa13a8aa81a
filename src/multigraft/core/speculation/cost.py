"""What draft rows add to a step, learned from the times of steps.

The machine's speed drifts, and so does the context. So only neighbouring steps of the same batch
size are compared, and their ratios are fitted with a curve.
"""

import math
from collections import deque
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

MAX_DRAFT_ROWS = 512
_KNOTS = np.array([0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63, 127, 255, MAX_DRAFT_ROWS])
# For each number of rows, how much it has of each stretch between two knots.
_SHARES = np.clip((np.arange(MAX_DRAFT_ROWS + 1)[:, None] - _KNOTS[:-1]) / np.diff(_KNOTS), 0, 1)
# Until steps are timed, reading the weights counts as a row for each sequence, within these limits.
# That is hopeful enough for a batch to try its surest drafts, without which nothing is learned.
_MIN_WEIGHT_ROWS, _MAX_WEIGHT_ROWS = 12, 128
_MAX_RATIOS, _MAX_FIT_INTERVAL = 128, 64
_MAX_AGE = 4096  # in steps. Old ratios go, so that a length that once cost too much is retried.
_SHORT_CONTEXT = 1024
_MIN_PLAIN_RATIOS, _MAX_DRAFTED_STEPS = 12, 2


class Curve:
    """`costs[n]` is the time of a step with n draft rows, over that of a step with none."""

    def __init__(self, num_sequences: int) -> None:
        weight_rows = min(max(num_sequences, _MIN_WEIGHT_ROWS), _MAX_WEIGHT_ROWS)
        self._prior = np.diff(np.log(weight_rows + num_sequences + _KNOTS))
        self._ratios: deque[tuple[int, int, int, float]] = deque(maxlen=_MAX_RATIOS)
        self._num_steps = self._num_new = 0
        self._num_plain_ratios = self._num_drafted_steps = 0
        self._set(self._prior)

    @property
    def needs_plain_step(self) -> bool:
        """Steps that all have drafts say nothing of what the first rows cost, so errors last."""
        return (
            self._num_plain_ratios < _MIN_PLAIN_RATIOS
            and self._num_drafted_steps >= _MAX_DRAFTED_STEPS
        )

    def record(self, earlier_rows: int, rows: int, ratio: float) -> None:
        self._num_steps += 1
        self._num_drafted_steps = self._num_drafted_steps + 1 if rows else 0
        ratios = self._ratios
        if rows != earlier_rows:
            ratios.append((self._num_steps, earlier_rows, rows, math.log(ratio)))
            self._num_new += 1
            self._num_plain_ratios += not (rows and earlier_rows)
            if self._num_new >= len(ratios) * _MAX_FIT_INTERVAL // _MAX_RATIOS:
                self._fit()
        elif ratios and self._num_steps - ratios[0][0] > _MAX_AGE:
            while ratios and self._num_steps - ratios[0][0] > _MAX_AGE // 2:
                ratios.popleft()
            self._fit()

    @cached_property
    def _precision(self) -> NDArray[np.float64]:
        """Rows that cost less than expected suggest that the next few do too."""
        index, spread = np.arange(len(self._prior)), self._prior
        covariance = np.outer(spread, spread) * 0.7 ** np.abs(index[:, None] - index)
        covariance[0, 0] += 0.1**2  # A first draft row can have a fixed cost, as on a GPU.
        return np.linalg.inv(covariance)

    def _fit(self) -> None:
        """Ridge regression towards the prior, reweighted so that a stalled step counts little."""
        self._num_new, slopes = 0, self._prior
        self._num_plain_ratios = sum(not (each[1] and each[2]) for each in self._ratios)
        if self._ratios:
            _, earlier, later, logs = map(np.array, zip(*self._ratios, strict=True))
            shares = _SHARES[later] - _SHARES[earlier]
            unexplained = errors = logs - shares @ self._prior
            for _ in range(3):
                typical = np.sort(np.abs(errors))[len(errors) // 2]
                noise = (4 * 0.1 + len(errors) * 1.5 * typical) / (4 + len(errors))
                weighted = shares.T / (noise**2 + errors**2 / 3)
                change = np.linalg.solve(
                    weighted @ shares + self._precision, weighted @ unexplained
                )
                slopes, errors = self._prior + change, unexplained - shares @ change
        self._set(slopes)

    def _set(self, slopes: NDArray[np.float64]) -> None:
        # No row is quite free, and a negative slope is noise that the next slope makes up for.
        logs = np.maximum.accumulate(np.maximum(np.cumsum(slopes - self._prior / 16), 0))
        at_knots = np.exp(logs + np.cumsum(self._prior / 16))
        costs = 1 + _SHARES @ np.diff(at_knots, prepend=1)
        self.costs: list[float] = costs.tolist()
        self.least_row_cost = float(((at_knots - 1) / _KNOTS[1:]).min())


class StepCost:
    """A curve for each power of two of the batch size, and of four of the context."""

    def __init__(self) -> None:
        self.plain_seconds = 0.02  # of a recent step, less its draft rows
        self._curves: dict[tuple[int, int], Curve] = {}
        self._last = 0, 0, 0.0

    def curve(self, num_sequences: int, context: int) -> Curve:
        key = num_sequences.bit_length(), ((context // _SHORT_CONTEXT).bit_length() + 1) // 2
        if not (curve := self._curves.get(key)):
            curve = self._curves[key] = Curve(num_sequences)
        return curve

    def record(self, num_sequences: int, num_draft_rows: int, context: int, seconds: float) -> None:
        """Take the time of a step that had no prompt tokens. `context` is a typical length."""
        if seconds <= 0 or num_draft_rows > MAX_DRAFT_ROWS:
            return
        curve, (last_sequences, last_rows, last_seconds) = (
            self.curve(num_sequences, context),
            self._last,
        )
        self._last = num_sequences, num_draft_rows, seconds
        plain = seconds / curve.costs[num_draft_rows]
        if num_sequences == last_sequences:
            curve.record(last_rows, num_draft_rows, seconds / last_seconds)
            plain = (self.plain_seconds + min(plain, 2 * self.plain_seconds)) / 2
        self.plain_seconds = plain
