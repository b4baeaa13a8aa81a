"""Runs steps. While the host reads one step's tokens, the device computes the next.

A step that runs ahead puts this on the device's stream, and waits only for the first part:

1. the sampling of the logits that the last step launched, and the copy of its tokens to the host;
2. a pass with the next token of each of those inputs, taken from the device, and the newcomers.

The scheduler works during 2. A newcomer's answer is in that pass, so it is deferred to the next
step. To answer it at once would take a second pass over the weights, or leave the device idle.
"""

import numpy as np
from torch import Tensor

from multigraft.backends.cuda.geometry import Geometry
from multigraft.backends.cuda.steps.ahead import Ahead
from multigraft.backends.cuda.steps.forward import Forward
from multigraft.backends.cuda.steps.inputs import Inputs
from multigraft.backends.cuda.steps.sampler import Sampler, Wait
from multigraft.backends.cuda.steps.tables import Table, column
from multigraft.backends.interface import DEFERRED, Batch, SequenceOutput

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
            self._forward.reader.forget()
            self._sampler.forget()
            raise

    def _run(self, batch: Batch, ahead: Ahead | None, may_run_ahead: bool) -> list[SequenceOutput]:
        inputs, blocks = self._forward.reader.read(batch)
        samples_once = (inputs.num_samples == 1) & (inputs.num_logits == 1)
        suits = samples_once | (inputs.num_hidden > 0)  # a pass that is launched ahead
        suits &= ~inputs.are_visual & (inputs.vocab_size == self._geometry.vocab_size)
        found = ahead.find(inputs) if ahead else np.full(len(batch), -1)
        is_served = (found >= 0) & blocks.are_kept & suits
        [served], [others] = is_served.nonzero(), (~is_served).nonzero()
        self._pace(inputs, others, ahead is not None)
        goes_on = may_run_ahead and self._wait <= 0 and suits.all()
        continues = samples_once & (inputs.starts + inputs.counts < blocks.capacities)
        if not (ahead and len(served)):
            tokens, wait = self._sampler.sample(inputs, self._forward.launch(inputs))
            [following], [sources] = continues.nonzero(), continues[samples_once].nonzero()
            return self._go_on(inputs, following, sources, tokens, wait) if goes_on else wait()

        tokens, wait = self._sampler.sample(inputs.take(served), ahead.launched.take(found[served]))
        if goes_on and self._may_defer(inputs, others):
            [sources] = continues[is_served & samples_once].nonzero()
            following = np.concatenate([served[continues[served]], others])
            outputs = self._go_on(inputs, following, sources, tokens, wait)
            late = [DEFERRED] * len(others)
        elif len(others):
            rest = inputs.take(others)
            _, wait_for_rest = self._sampler.sample(rest, self._forward.launch(rest))
            outputs, late = wait(), wait_for_rest()
        else:
            return wait()
        for index, output in zip(others.tolist(), late, strict=True):
            outputs.insert(index, output)
        return outputs

    def _pace(self, inputs: Inputs, others: Table, ran_ahead: bool) -> None:
        """`others` are the inputs that no pass has computed."""
        num_samples, num_served = inputs.num_samples[others], len(inputs.counts) - len(others)
        num_decodes = np.count_nonzero(inputs.counts[others] == num_samples)
        if (num_samples > 1).any() or (ran_ahead and num_decodes > max(num_served, 1)):
            self._wait = _STEPS_AFTER_WASTE
        elif num_served or num_decodes:
            self._wait -= 1
        else:
            self._wait = max(self._wait, _STEADY_STEPS)

    def _may_defer(self, inputs: Inputs, newcomers: Table) -> bool:
        """In a fuller step the scheduler might cut them otherwise next time, and waste the pass."""
        room = self._max_rows - (len(inputs.counts) - len(newcomers))
        is_small = 2 * int(inputs.counts[newcomers].sum()) <= room
        return is_small and all(inputs.batch[index].may_defer for index in newcomers.tolist())

    def _go_on(
        self, inputs: Inputs, chosen: Table, sources: Table, tokens: Tensor, wait: Wait
    ) -> list[SequenceOutput]:
        """Launch the chosen inputs before waiting. The first go on with `tokens[sources]`."""
        if not len(chosen):
            return wait()
        following = inputs.take(chosen).advanced(len(sources))
        launched = self._forward.launch(following, (tokens, sources) if len(sources) else None)
        outputs = wait()
        sampled = column([token for output in outputs for token in output.tokens])[sources]
        self._ahead = Ahead(following, sampled.clip(0, self._geometry.num_embeddings - 1), launched)
        return outputs
