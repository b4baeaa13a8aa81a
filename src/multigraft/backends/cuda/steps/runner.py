"""Runs steps. While the host reads one step's tokens, the device computes the next.

A step that runs ahead puts this on the device's stream, and waits only for the first part:

1. the sampling of the logits that the last step launched, and the copy of its tokens to the host;
2. a pass with the next token of each of those inputs, taken from the device, and the newcomers.

The scheduler works during 2. A newcomer's answer is in that pass, so it is deferred to the next
step. To answer it at once would take a second pass over the weights, or leave the device idle.
"""

from collections.abc import Sequence

from multigraft.backends.cuda.geometry import Geometry
from multigraft.backends.cuda.steps.ahead import Ahead, samples_once
from multigraft.backends.cuda.steps.forward import Forward, Launched
from multigraft.backends.cuda.steps.sampler import Sampler
from multigraft.backends.cuda.tables import column
from multigraft.backends.interface import DEFERRED, Batch, SequenceInput, SequenceOutput

# Requests for a token or two would waste a pass each, so running ahead waits for some decodes.
_STEADY_STEPS = 3
# Drafts waste a pass, as do sequences that take turns, and both recur. This keeps that under 2%.
_STEPS_AFTER_WASTE = 64


class ModelRunner:
    def __init__(
        self, forward: Forward, sampler: Sampler, geometry: Geometry, max_rows: int
    ) -> None:
        self._forward, self._sampler, self._geometry = forward, sampler, geometry
        self._max_rows = max_rows
        self._ahead: Ahead | None = None
        self._wait = _STEADY_STEPS  # steps with decodes until one runs ahead

    def run(self, batch: Batch, may_run_ahead: bool) -> list[SequenceOutput]:
        ahead, self._ahead = self._ahead, None
        try:
            return self._run(batch, ahead, may_run_ahead)
        except BaseException:
            self._forward.forget()
            self._sampler.forget()
            raise

    def _run(self, batch: Batch, ahead: Ahead | None, may_run_ahead: bool) -> list[SequenceOutput]:
        found = ahead.find(batch) if ahead else [-1] * len(batch)
        served = [each for each, index in zip(batch, found, strict=True) if index >= 0]
        others = [each for each, index in zip(batch, found, strict=True) if index < 0]
        self._pace(len(served), others, ahead is not None)
        size = self._geometry.vocab_size
        goes_on = may_run_ahead and self._wait <= 0 and all(samples_once(e, size) for e in others)
        if not (ahead and served):
            return self._finish(batch, self._forward.launch(batch), () if goes_on else None)
        launched = ahead.launched.part([index for index in found if index >= 0])
        if goes_on and self._may_defer(others, len(served)):
            first, second = self._finish(served, launched, others), [DEFERRED] * len(others)
        else:
            first = self._finish(served, launched, None)
            second = self._finish(others, self._forward.launch(others), None) if others else []
        outputs = iter(first), iter(second)
        return [next(outputs[index < 0]) for index in found]

    def _pace(self, num_served: int, others: Batch, ran_ahead: bool) -> None:
        num_decodes = sum(len(each.tokens) == len(each.sample_specs) for each in others)
        has_draft = any(len(each.sample_specs) > 1 for each in others)
        if has_draft or (ran_ahead and num_decodes > max(num_served, 1)):
            self._wait = _STEPS_AFTER_WASTE
        elif num_served or num_decodes:
            self._wait -= 1
        else:
            self._wait = max(self._wait, _STEADY_STEPS)

    def _may_defer(self, newcomers: Batch, num_served: int) -> bool:
        """In a fuller step the scheduler might cut them otherwise next time, and waste the pass."""
        has_room = 2 * sum(len(each.tokens) for each in newcomers) <= self._max_rows - num_served
        return has_room and all(each.may_defer for each in newcomers)

    def _finish(
        self, batch: Batch, launched: Launched, newcomers: Batch | None
    ) -> list[SequenceOutput]:
        """Sample a pass. Unless `newcomers` is None, launch the next before waiting for that."""
        tokens, wait = self._sampler.sample(batch, launched)
        if newcomers is None:
            return wait()
        sources = self._with_room(batch)
        following = [*(_after(batch[index]) for index in sources), *newcomers]
        if not following:
            return wait()
        launched = self._forward.launch(following, (tokens, column(sources)) if sources else None)
        outputs, last = wait(), self._geometry.num_embeddings - 1
        sampled = column([outputs[index].tokens[0] for index in sources]).clip(0, last)
        self._ahead = Ahead(self._geometry, following, sampled.tolist(), launched)
        return outputs

    def _with_room(self, batch: Batch) -> Sequence[int]:
        """The inputs whose blocks cover one more token."""
        ends = column([each.start + len(each.tokens) for each in batch])
        has_room = ends < self._geometry.max_length
        for tables in zip(*[each.blocks for each in batch], strict=True):
            has_room &= ends < column(map(len, tables)) * self._geometry.block_size
        indices: list[int] = has_room.nonzero()[0].tolist()
        return indices


def _after(seq_input: SequenceInput) -> SequenceInput:
    """Its next decode, with a token that the device will replace."""
    tokens, start, blocks, adapters, specs = seq_input[:5]
    return SequenceInput((0,), start + len(tokens), blocks, adapters, specs, key=seq_input.key)
