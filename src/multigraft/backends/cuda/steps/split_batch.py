"""Run a batch that is too large as two smaller ones."""

from collections.abc import Callable, Sequence

import numpy as np

from multigraft.backends.cuda.steps.images import EarlyImageRows
from multigraft.backends.interface import Batch, ImageRows, SequenceInput, SequenceOutput

# A part of a sequence may read one of these slots and write another, and be halved through a third.
SCRATCH_SLOTS = 3

Run = Callable[[Batch], list[SequenceOutput]]


def can_halve(batch: Batch, is_bidirectional: bool) -> bool:
    return len(batch) > 1 or bool(_middle(batch[0], is_bidirectional)) or _num_logits(batch[0]) > 1


def in_halves(
    batch: Batch, run: Run, scratch: Sequence[int], is_bidirectional: bool
) -> list[SequenceOutput]:
    """A `scratch` slot carries state between halves."""
    if len(batch) > 1:
        middle = len(batch) // 2
        return run(batch[:middle]) + run(batch[middle:])
    [seq_input] = batch
    if middle := _middle(seq_input, is_bidirectional):
        early, late = _halves(seq_input, middle, scratch)
        [first], [second] = run([early]), run([late])
    else:
        # It is one image, whose rows need each other's KV. So all of them run for the later
        # logits, and the first rows run again for theirs.
        early, late = _halves(seq_input, len(seq_input.tokens) - _num_logits(seq_input) // 2, ())
        whole = seq_input._replace(sample_specs=late.sample_specs, targets=late.targets)
        early = early._replace(images=[EarlyImageRows(*seq_input.images[0])], state_writes=())
        [second], [first] = run([whole]), run([early])
    hidden = [each.hidden for each in (first, second) if each.hidden is not None]
    return [
        SequenceOutput(
            first.finite and second.finite,
            [*first.tokens, *second.tokens],
            [*first.scores, *second.scores],
            hidden=np.concatenate(hidden) if hidden else None,
        )
    ]


def _num_logits(seq_input: SequenceInput) -> int:
    return len(seq_input.targets) + len(seq_input.sample_specs)


def _middle(seq_input: SequenceInput, is_bidirectional: bool) -> int:
    """Where its tokens can be cut, or 0."""
    count = len(seq_input.tokens)
    for first, embeddings in seq_input.images if is_bidirectional else ():
        if first < count // 2 < (end := first + len(embeddings)):
            return first or (end if end < count else 0)
    return count // 2


def _halves(
    seq_input: SequenceInput, middle: int, scratch: Sequence[int]
) -> tuple[SequenceInput, SequenceInput]:
    num_late = len(seq_input.tokens) - middle
    num_early = max(_num_logits(seq_input) - num_late, 0)
    num_samples = max(num_early - len(seq_input.targets), 0)
    num_hidden = max(seq_input.num_hidden - num_late, 0)
    position, writes, state = seq_input.start + middle, seq_input.state_writes, seq_input.state
    early = [write for write in writes if write[0] <= position]
    late = writes[len(early) :]
    if scratch:
        state = min(set(scratch) - {state, *(slot for _, slot in writes)})
        early.append((position, state))
    first = _rows(seq_input, 0, middle)._replace(
        sample_specs=seq_input.sample_specs[:num_samples],
        targets=seq_input.targets[:num_early],
        state_writes=early,
        num_hidden=num_hidden,
    )
    return first, _rows(seq_input, middle, len(seq_input.tokens))._replace(
        sample_specs=seq_input.sample_specs[num_samples:],
        targets=seq_input.targets[num_early:],
        state=state,
        state_writes=late,
        num_hidden=seq_input.num_hidden - num_hidden,
    )


def _rows(seq_input: SequenceInput, low: int, high: int) -> SequenceInput:
    positions = seq_input.rotary_positions
    return seq_input._replace(
        tokens=seq_input.tokens[low:high],
        start=seq_input.start + low,
        images=[
            ImageRows(max(first - low, 0), embeddings[max(low - first, 0) : high - first])
            for first, embeddings in seq_input.images
            if first < high and first + len(embeddings) > low
        ],
        rotary_positions=positions[:, low:high] if isinstance(positions, np.ndarray) else positions,
    )
