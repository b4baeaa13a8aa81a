"""Pool one request's hidden states as its chunks are computed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.core.request import Request
from multigraft.engine.pooling.rules import PoolingRules
from multigraft.errors import GenerationError
from multigraft.model.pooling.pooler import ACTIVATIONS, Floats, Head


class Accumulator:
    """Rows are added one at a time in position order, so chunking changes no bit."""

    def __init__(self, rules: PoolingRules, request: Request) -> None:
        self._rules, self._tokens = rules, request.prompt
        self._first = self._position = request.first_hidden or 0
        self._total: list[NDArray[Any]] = []  # one row, once there is any
        self._rows: Floats | None = None  # of the output, filled in place to spare a long copy
        self._num_rows = 0

    def add(self, hidden: Floats, adapter_head: Head) -> Floats | None:
        """Returns the output after the last row."""
        rules, head = self._rules, adapter_head or self._rules.head
        start, self._position = self._position, self._position + len(hidden)
        is_over = self._position == len(self._tokens)
        if rules.method == "ALL":
            if (tag := rules.step_tag_id) is not None:
                hidden = hidden[np.equal(self._tokens[start : self._position], tag)]
            new = self._finish(hidden, head)
            if self._rows is None:
                count = len(self._tokens) if tag is None else self._tokens.count(tag)
                self._rows = np.empty((count, new.shape[1]), np.float32)
            self._rows[self._num_rows : self._num_rows + len(new)] = new
            self._num_rows += len(new)
            return self._rows if is_over else None
        rows = hidden.astype(np.float64)
        if rules.method == "WEIGHTED_MEAN":
            rows *= np.arange(start + 1, self._position + 1)[:, None]
        combine = np.maximum if rules.method == "MAX" else np.add
        self._total = [combine.reduce(np.concatenate([*self._total, rows]), keepdims=True)]
        if not is_over:
            return None
        pooled: Floats = self._finish((self._total[0] / self._divisor()).astype("f"), head)[0]
        return pooled

    def _divisor(self) -> float:
        count = self._position - self._first
        weights = count * (self._first + 1 + self._position) / 2
        divisors = {"MEAN": count, "MEAN_SQRT_LEN": count**0.5, "WEIGHTED_MEAN": weights}
        return float(divisors.get(self._rules.method, 1))

    def _finish(self, rows: Floats, head: Head) -> Floats:
        with np.errstate(all="ignore"):
            for layer in head:
                rows = layer(rows)
        if not np.isfinite(rows).all():
            raise GenerationError("the head gave NaN or infinite values; check its weights")
        rules = self._rules
        # Both give rows in C order, whose sums do not depend on the number of rows.
        kept = rows.take(rules.columns, 1) if rules.columns else rows[:, : rules.width].copy()
        return np.ascontiguousarray(ACTIVATIONS[rules.activation](kept)[:, : rules.truncate_dim])
