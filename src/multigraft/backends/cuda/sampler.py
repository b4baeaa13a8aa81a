"""Sample and score a batch: build the tables, launch the kernels and unpack the results."""

import itertools
import math
import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multigraft.backends.cuda.kernels import sampling
from multigraft.backends.cuda.metadata import num_logits
from multigraft.backends.cuda.tables import check_range, integers
from multigraft.backends.interface import (
    MAX_ADDED_TOKENS,
    Batch,
    SampleSpec,
    Scores,
    SequenceInput,
    SequenceOutput,
)

_SCORED_VALUES = 2**24  # at a time, since scoring takes several copies of its logits
_TINY, _HUGE = 1e-30, 1e30  # parameters are held within these, to stay normal in float32


class _Scoring(NamedTuple):
    """Rows that are scored alike."""

    sampled: bool
    vocab_size: int
    num_top: int


class Sampler:
    def __init__(
        self, batch: Batch, first_rows: Sequence[int], vocab_size: int, logprobs_mode: str
    ) -> None:
        """`first_rows` says where each sequence's logits start."""
        self._batch, self._vocab_size, self._mode = batch, vocab_size, logprobs_mode
        self._samples, self._masks = bytearray(), bytearray()
        self._edits, self._lists = bytearray(), array("i")
        self._num_samples = 0
        # For each row to score: its sequence, its row of logits, and its target or sample's index.
        self._scored: dict[_Scoring, list[tuple[int, int, int]]] = {}
        for index, (seq_input, row) in enumerate(zip(batch, first_rows, strict=True)):
            if num_logits(seq_input) > len(seq_input.tokens):
                raise ValueError(
                    f"{len(seq_input.tokens)} tokens have no {num_logits(seq_input)} logits"
                )
            if seq_input.targets:
                self._add_targets(index, seq_input, row)
            for own, sample_spec in enumerate(seq_input.sample_specs, row + len(seq_input.targets)):
                self._add_sample(index, seq_input, sample_spec, own)
        scored = [row for rows in self._scored.values() for row in rows]
        self.sections = {
            "sample_specs": np.frombuffer(self._samples, np.int32),
            "scored": np.array(scored, np.int32).ravel(),
            "edits": np.frombuffer(self._edits, np.int32),
            "masks": np.frombuffer(self._masks, np.int32),
            "lists": integers(self._lists),
        }

    def sample(self, logits: Tensor, views: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the sampled tokens and the processed logits."""
        sample_specs = views["sample_specs"]
        x = logits.index_select(0, sample_specs[:: sampling.SPEC_FIELDS.value])
        if not self._num_samples:
            return sample_specs, x
        if self._edits:
            sampling.edit(x, views["edits"], views["lists"])
        return sampling.sample(logits, x, sample_specs, views["masks"]), x

    def results(
        self,
        logits: Tensor,
        processed: Tensor,
        tokens: Tensor,
        finite: Tensor | None,
        scored: Tensor,
    ) -> Tensor:
        """Pack all that the host needs into one row of integers."""
        pieces = [tokens] if finite is None else [tokens, finite.int()]
        tables = scored.view(-1, 3).split([len(rows) for rows in self._scored.values()])
        for scoring, table in zip(self._scored, tables, strict=True):
            for part in table.split(max(_SCORED_VALUES // scoring.vocab_size, 1)):
                _, rows, own = part.T
                use_processed = scoring.sampled and self._mode.startswith("processed")
                x = processed[own] if use_processed else logits[rows]
                chosen = tokens[own].clamp(min=0) if scoring.sampled else own
                pieces.append(self._score(x[:, : scoring.vocab_size], chosen, scoring.num_top))
        return torch.cat(pieces) if pieces[1:] else tokens

    def outputs(self, results: NDArray[np.int32], has_finite: bool) -> list[SequenceOutput]:
        batch, end = self._batch, self._num_samples
        sampled = iter(results[:end].tolist())
        tokens = [list(itertools.islice(sampled, len(each.sample_specs))) for each in batch]
        not_finite = sampling.NOT_FINITE.value
        finite = np.array([not_finite not in own for own in tokens])
        if has_finite:
            edges = np.cumsum([end] + [len(seq_input.tokens) for seq_input in batch])
            end = int(edges[-1])
            finite &= np.minimum.reduceat(results[:end], edges[:-1]) > 0
        scores: list[list[Scores]] = [[] for _ in batch]
        for _, index, is_finite, each in sorted(self._unpack(results[end:]), key=lambda s: s[0]):
            scores[index].append(each)
            finite[index] &= is_finite
        return [SequenceOutput(*each) for each in zip(finite.tolist(), tokens, scores, strict=True)]

    def _unpack(self, results: NDArray[np.int32]) -> Iterator[tuple[int, int, bool, Scores]]:
        """Each scored row of logits, with its sequence, whether it is finite, and its scores."""
        for (sampled, _, count), rows in self._scored.items():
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

    def _add_targets(self, index: int, seq_input: SequenceInput, row: int) -> None:
        size = self._size(seq_input.target_vocab_size or self._vocab_size)
        check_range("targets", np.array(seq_input.targets, np.int32), size)
        scoring = _Scoring(False, size, min(max(seq_input.num_target_logprobs, 0), size))
        rows = self._scored.setdefault(scoring, [])
        rows += [(index, row + offset, target) for offset, target in enumerate(seq_input.targets)]

    def _add_sample(
        self, index: int, seq_input: SequenceInput, sample_spec: SampleSpec, row: int
    ) -> None:
        rules, size, mask = sample_spec.sampling, self._size(sample_spec.vocab_size), -1
        if sample_spec.allowed:
            mask, length = len(self._masks) // 4, -(-size // 32) * 4
            self._masks += sample_spec.allowed[:length].ljust(length, b"\0")
        self._samples += struct.pack(
            "4i4f",
            *(row, size, mask, rules.top_k if 0 < rules.top_k < size else 0),
            rules.temperature and _normal(rules.temperature),
            math.log(rules.min_p) if rules.min_p > 0 else -math.inf,
            *(rules.top_p, sample_spec.uniform),
        )
        if rules.logit_bias or sample_spec.banned or rules.reads_history:
            limit = self._vocab_size + MAX_ADDED_TOKENS * bool(seq_input.adapters)
            self._add_edit(sample_spec, max(limit, size))
        if sample_spec.num_logprobs >= 0:
            scoring = _Scoring(True, size, min(sample_spec.num_logprobs, size))
            self._scored.setdefault(scoring, []).append((index, row, self._num_samples))
        self._num_samples += 1

    def _add_edit(self, sample_spec: SampleSpec, limit: int) -> None:
        rules = sample_spec.sampling
        biased = array("i", [token for token, _ in rules.logit_bias])
        biases = array("f", [bias for _, bias in rules.logit_bias])
        others = array("i", sample_spec.history) + array("i", sample_spec.banned)
        check_range("the sampling parameters' tokens", integers(biased + others), limit)
        self._edits += struct.pack(
            "7i3f",
            *(
                self._num_samples,
                sample_spec.vocab_size,
                len(self._lists),
                len(biased),
                len(sample_spec.history),
            ),
            *(
                max(sample_spec.num_prompt_tokens, 0),
                len(sample_spec.banned),
                _normal(rules.repetition_penalty),
            ),
            *(rules.frequency_penalty, rules.presence_penalty),
        )
        self._lists += biased + array("i", biases.tobytes()) + others

    def _size(self, vocab_size: int) -> int:
        if not 0 < vocab_size <= self._vocab_size + MAX_ADDED_TOKENS:
            raise ValueError(f"a vocabulary of {vocab_size} is not near {self._vocab_size}")
        return vocab_size


def _normal(value: float) -> float:
    return min(max(value, _TINY), _HUGE)
