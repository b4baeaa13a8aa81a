"""Logprobs: score rows of logits on the device, and unpack the results."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multigraft.backends.cuda.steps.tables import Table
from multigraft.backends.interface import Scores

_SCORED_VALUES = 2**24  # at a time, since scoring takes several copies of its logits


class ScoreSpec(NamedTuple):
    """Rows that are scored alike."""

    sampled: bool
    vocab_size: int
    num_top: int


class ScoredRows:
    def __init__(self, logprobs_mode: str) -> None:
        self._mode = logprobs_mode
        self._rows: dict[ScoreSpec, list[tuple[int, int, int]]] = {}

    def add(self, scoring: ScoreSpec, seq_index: int, row: int, own: int) -> None:
        """`own` is the row's target, or the index of its sample."""
        self._rows.setdefault(scoring, []).append((seq_index, row, own))

    def table(self) -> Table:
        return np.array([row for rows in self._rows.values() for row in rows], np.int32).ravel()

    def launch(
        self, table: Tensor, logits: Tensor, processed: Tensor, tokens: Tensor
    ) -> Iterator[Tensor]:
        tables = table.view(-1, 3).split([len(rows) for rows in self._rows.values()])
        for scoring, whole in zip(self._rows, tables, strict=True):
            for part in whole.split(max(_SCORED_VALUES // scoring.vocab_size, 1)):
                _, rows, own = part.T
                use_processed = scoring.sampled and self._mode.startswith("processed")
                x = processed[own] if use_processed else logits[rows]
                chosen = tokens[own].clamp(min=0) if scoring.sampled else own
                yield self._score(x[:, : scoring.vocab_size], chosen, scoring.num_top)

    def unpack(self, results: NDArray[np.int32]) -> Iterator[tuple[int, int, bool, Scores]]:
        """Each scored row of logits, with its sequence, whether it is finite, and its scores."""
        for (sampled, _, count), rows in self._rows.items():
            table, results = np.split(results, [len(rows) * (3 + 2 * count)])
            table = table.reshape(len(rows), -1)
            numbers, values = table[:, : 2 + count], table[:, 2 + count :].view(np.float32)
            for (index, row, _), (finite, rank, *top), (value, *top_values) in zip(
                rows, numbers.tolist(), values.tolist(), strict=True
            ):
                # Masks put -inf among processed logits, so the sampling kernel judges its rows.
                yield row, index, sampled or bool(finite), Scores(value, rank, top, top_values)

    def _score(self, x: Tensor, tokens: Tensor, num_top: int) -> Tensor:
        """For each row: whether it is finite, the rank, the top tokens, then their values."""
        wanted = tokens[:, None].long()
        rank = 1 + (x > x.gather(1, wanted)).sum(1, keepdim=True)
        if num_top:
            # Keys that order as the logits do, and among equals put the lower id first.
            bits = (x + 0.0).view(torch.int32)
            keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << 32
            keys -= torch.arange(x.shape[1], device=x.device)
            wanted = torch.cat([wanted, keys.topk(num_top).indices], 1)
        values = (x.log_softmax(1) if self._mode.endswith("logprobs") else x).gather(1, wanted)
        finite = x.isfinite().all(1, keepdim=True)
        columns = [finite.int(), rank.int(), wanted[:, 1:].int(), values.view(torch.int32)]
        return torch.cat(columns, 1).ravel()
