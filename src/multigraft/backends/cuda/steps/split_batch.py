"""Run a batch that is too large as two smaller ones."""

from collections.abc import Callable, Sequence

import numpy as np

from multigraft.backends.interface import Batch, SequenceOutput

# A part of a sequence may read one of these slots and write another, and be halved through a third.
SCRATCH_SLOTS = 3


def in_halves(
    batch: Batch, run: Callable[[Batch], list[SequenceOutput]], scratch: Sequence[int]
) -> list[SequenceOutput]:
    """The batch must have at least two tokens. A `scratch` slot carries state between halves."""
    if len(batch) > 1:
        middle = len(batch) // 2
        return run(batch[:middle]) + run(batch[middle:])
    [seq_input] = batch
    middle = len(seq_input.tokens) // 2
    num_logits = len(seq_input.targets) + len(seq_input.sample_specs)
    num_early = max(num_logits - (len(seq_input.tokens) - middle), 0)
    num_samples = max(num_early - len(seq_input.targets), 0)
    num_hidden = max(seq_input.num_hidden - (len(seq_input.tokens) - middle), 0)
    position, writes, state = seq_input.start + middle, seq_input.state_writes, seq_input.state
    early = [write for write in writes if write[0] <= position]
    late = writes[len(early) :]
    if scratch:
        state = min(set(scratch) - {state, *(slot for _, slot in writes)})
        early.append((position, state))
    [first] = run(
        [
            seq_input._replace(
                tokens=seq_input.tokens[:middle],
                sample_specs=seq_input.sample_specs[:num_samples],
                targets=seq_input.targets[:num_early],
                state_writes=early,
                num_hidden=num_hidden,
            )
        ]
    )
    rest = seq_input._replace(
        tokens=seq_input.tokens[middle:],
        start=position,
        sample_specs=seq_input.sample_specs[num_samples:],
        targets=seq_input.targets[num_early:],
        state=state,
        state_writes=late,
        num_hidden=seq_input.num_hidden - num_hidden,
    )
    [second] = run([rest])
    hidden = [each.hidden for each in (first, second) if each.hidden is not None]
    return [
        SequenceOutput(
            first.finite and second.finite,
            [*first.tokens, *second.tokens],
            [*first.scores, *second.scores],
            hidden=np.concatenate(hidden) if hidden else None,
        )
    ]
