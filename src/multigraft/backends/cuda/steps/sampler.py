"""Sample and score a batch: build the tables, launch the kernels and unpack the results."""

import itertools
from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter, itemgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import sampling
from multigraft.backends.cuda.steps.device_lists import DeviceLists, Encode, checked
from multigraft.backends.cuda.steps.forward import Launched
from multigraft.backends.cuda.steps.inputs import Inputs, check_vocab_size
from multigraft.backends.cuda.steps.scores import ScoredRows, ScoreSpec
from multigraft.backends.cuda.steps.staging import Staging
from multigraft.backends.cuda.steps.tables import Table, column, spread, starts_of
from multigraft.backends.interface import (
    MAX_ADDED_TOKENS,
    SampleSpec,
    Scores,
    SequenceOutput,
)

Wait = Callable[[], list[SequenceOutput]]

_TINY, _HUGE = 1e-30, 1e30  # parameters are held within these, to stay normal in float32
_STAGING_SIZE, _LISTS_SIZE = 2**21, 2**20


class Sampler:
    """Biases, histories and bans stay on the device.

    A sample's few numbers are sent each time, since that is cheaper than comparing them.
    """

    def __init__(
        self,
        device: Device,
        vocab_size: int,
        logprobs_mode: str,
        broadcast: Callable[[Tensor], object],
    ) -> None:
        """`broadcast` makes a tensor the same on all ranks."""
        self._device, self._vocab_size = device, vocab_size
        self._mode, self._broadcast = logprobs_mode, broadcast
        self._staging = Staging(device, _STAGING_SIZE)
        self._lists = [DeviceLists(device, _LISTS_SIZE, width) for width in (2, 1, 1)]

    def forget(self) -> None:
        for lists in self._lists:
            lists.clear()

    def sample(self, inputs: Inputs, launched: Launched) -> tuple[Tensor, Wait]:
        """Return the tokens on the device, and a function that waits for the outputs."""
        counts, scored, logits = inputs.num_samples, ScoredRows(self._mode), launched.logits
        first_rows = self._add_targets(inputs, launched.first_logits, scored)
        sections = self._tables(inputs, first_rows, scored) if counts.any() else {}
        views = self._staging.upload(sections | {"scored": (table := scored.table())})
        tokens, processed = launched.finite[:0], logits
        if sections:
            specs = views("specs")
            processed = logits.index_select(0, specs[:: sampling.SPEC_FIELDS.value])
            if "edits" in sections:
                sampling.edit(processed, views("edits"), *(each.buffer for each in self._lists))
            tokens = sampling.sample(logits, processed, specs, views("masks"))
            self._broadcast(tokens)
        scores = scored.launch(views("scored"), logits, processed, tokens) if len(table) else ()
        fetched = self._device.fetch(torch.cat([tokens, launched.finite, *scores]))
        if launched.hidden is None:
            return tokens, lambda: _outputs(fetched(), counts, launched, scored)
        hidden = self._device.fetch(launched.hidden)

        def wait() -> list[SequenceOutput]:
            outputs, values = _outputs(fetched(), counts, launched, scored), hidden()
            for index in inputs.num_hidden.nonzero()[0].tolist():
                own = values[launched.first_hidden[index] :][: inputs.num_hidden[index]]
                outputs[index] = outputs[index]._replace(hidden=own)
            return outputs

        return tokens, wait

    def _add_targets(self, inputs: Inputs, first_rows: Table, scored: ScoredRows) -> Table:
        """Return the row of each input's first sample."""
        counts = inputs.num_logits - inputs.num_samples
        for index in counts.nonzero()[0].tolist():
            seq_input = inputs.batch[index]
            size = seq_input.target_vocab_size or self._vocab_size
            check_vocab_size(size, self._vocab_size)
            scoring = ScoreSpec(False, size, min(max(seq_input.num_target_logprobs, 0), size))
            targets = checked("targets", size, seq_input.targets)
            for row, target in enumerate(targets, int(first_rows[index])):
                scored.add(scoring, index, row, target)
        return first_rows + counts

    def _tables(self, inputs: Inputs, first_rows: Table, scored: ScoredRows) -> dict[str, Table]:
        specs = [spec for each in inputs.batch for spec in each.sample_specs]
        rules, sizes, uniforms, num_logprobs, _, _, banned, allowed = zip(*specs, strict=True)
        check_vocab_size(min(sizes), self._vocab_size)
        owners, places = spread(inputs.num_samples)
        values = np.frombuffer(b"".join([each.packed for each in rules]), np.float64)
        numbers = values.reshape(len(specs), -1).T
        penalties, (temperature, min_p, top_k, top_p) = numbers[:3], numbers[3:]

        table = np.empty((sampling.SPEC_FIELDS.value, len(specs)), np.int32)
        floats, masks = table.view(np.float32), bytearray()
        table[0], table[1], table[2] = first_rows[owners] + places, sizes, -1
        table[3] = np.where((top_k > 0) & (top_k < table[1]), top_k, 0)
        floats[4] = np.where(temperature == 0, 0, _normal(temperature))
        floats[5] = np.log(min_p, out=np.full_like(min_p, -np.inf), where=min_p > 0)
        floats[6], floats[7] = top_p, uniforms
        for index in itertools.compress(range(len(specs)), allowed):
            table[2, index], length = len(masks) // 4, -(-sizes[index] // 32) * 4
            masks += allowed[index][:length].ljust(length, b"\0")
        for index in (column(num_logprobs) >= 0).nonzero()[0].tolist():
            scoring = ScoreSpec(True, sizes[index], min(num_logprobs[index], sizes[index]))
            scored.add(scoring, int(owners[index]), int(table[0, index]), index)
        sections: dict[str, Table] = {"specs": table.T.ravel()}

        is_edited = (penalties[0] != 1) | penalties[1:].any(0)
        for lists in ([each.logit_bias for each in rules], banned):
            if any(lists):
                is_edited |= column(map(len, lists)) > 0
        if len(edited := is_edited.nonzero()[0]):
            keys = [
                *zip(inputs.keys[owners[edited]].tolist(), places[edited].tolist(), strict=True)
            ]
            own = [*map(specs.__getitem__, edited.tolist())]
            limit = self._vocab_size + MAX_ADDED_TOKENS * any(inputs.blends.distinct)
            kept = self._keep_lists(keys, own, max(limit, inputs.vocab_size))
            penalties = penalties[:, edited].astype(np.float32)
            penalties[0] = _normal(numbers[0, edited])
            num_prompt = column([spec.num_prompt_tokens for spec in own]).clip(0)
            fields = edited, table[1, edited], *kept, num_prompt, *penalties.view(np.int32)
            sections["edits"] = np.array(fields).T.ravel()
        return sections | {"masks": np.frombuffer(masks, np.int32)}

    def _keep_lists(
        self, keys: Sequence[Hashable], specs: Sequence[SampleSpec], limit: int
    ) -> list[Table]:
        """The offsets and then the lengths, of the biases, the histories and the bans in turn."""
        check = partial(checked, "the sampling parameters' tokens", limit)

        def pairs(biases: Sequence[tuple[int, float]]) -> "array[int]":
            result = array("i", bytes(8 * len(biases)))
            result[::2] = check([token for token, _ in biases])
            result[1::2] = array("i", array("f", [bias for _, bias in biases]).tobytes())
            return result

        fields = []
        kinds: dict[str, Encode] = {"sampling.logit_bias": pairs, "history": check, "banned": check}
        for lists, (name, encode) in zip(self._lists, kinds.items(), strict=True):
            given = [*map(attrgetter(name), specs)]
            lengths = column(map(len, given))
            fields += [lists.update(keys, given, encode)[0] if lengths.any() else lengths, lengths]
        return fields


def _outputs(
    results: NDArray[np.int32], counts: Table, launched: Launched, scored: ScoredRows
) -> list[SequenceOutput]:
    starts, middle = starts_of(counts), int(counts.sum())
    sampled, end = results[:middle], middle + len(launched.finite)
    if (counts == 1).all():
        tokens = sampled[:, None].tolist()
    else:
        spans = map(slice, starts.tolist(), (starts + counts).tolist())
        tokens = [*map(sampled.tolist().__getitem__, spans)]
    finite = _none_within(sampled == sampling.NOT_FINITE.value, starts, counts)
    finite &= _none_within(results[middle:end] == 0, launched.first_rows, launched.num_rows)
    scores: dict[int, list[Scores]] = {}
    for _, index, is_finite, each in sorted(scored.unpack(results[end:]), key=itemgetter(0)):
        scores.setdefault(index, []).append(each)
        finite[index] &= is_finite
    own_scores = map(scores.get, range(len(tokens)), itertools.repeat(()))
    return [*map(SequenceOutput, finite.tolist(), tokens, own_scores)]


def _none_within(flags: NDArray[np.bool_], starts: Table, counts: Table) -> NDArray[np.bool_]:
    [places] = flags.nonzero()
    same: NDArray[np.bool_] = places.searchsorted(starts) == places.searchsorted(starts + counts)
    return same


def _normal(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.minimum(np.maximum(values, _TINY), _HUGE)
