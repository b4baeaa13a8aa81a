"""Which state slots a step reads and writes, and how its prompts are cut into chunks."""

from array import array
from collections.abc import Sequence

import numpy as np

from multigraft.backends.cuda.kernels.chunked_scan import CHUNK
from multigraft.backends.cuda.kernels.recurrent import SEGMENT_FIELDS, SEQUENCE_FIELDS
from multigraft.backends.cuda.steps.device_lists import checked
from multigraft.backends.cuda.steps.tables import Table, integers, padded
from multigraft.backends.interface import NO_SLOT, Batch, SequenceInput

# A graph launches the chunks' work even if it has no prompt, and the small ones mostly decode.
_MOST_UNCHUNKED_ROWS = 256
_LEAST_PROMPT = 2 * CHUNK.value


def check_slots(batch: Batch, num_slots: int) -> None:
    reads = [seq_input.state for seq_input in batch if seq_input.start]
    writes = [slot for seq_input in batch for _, slot in seq_input.state_writes]
    checked("state slots", num_slots, reads + writes)
    if len(set(writes).difference(reads)) < len(writes):
        raise ValueError("a step writes a state slot twice, or one that it reads")
    for seq_input in batch:
        start, count = seq_input.start, len(seq_input.tokens)
        positions = [start + 1, *(at for at, _ in seq_input.state_writes), start + count]
        if positions != sorted(positions):
            raise ValueError(f"state writes must rise from position {start + 1} to {start + count}")


def fits_graph(batch: Batch, graph_size: int) -> bool:
    """A graph has room for one segment a row. Only two writes at one position can need more."""
    return sum(len(_segments(seq_input)) for seq_input in batch) <= graph_size


def state_sections(
    batch: Batch, rows: Sequence[range], graph_size: int, max_sequences: int = 0
) -> dict[str, Table]:
    """The fields of `StateTables`. In a graph, their lengths do not depend on the batch."""
    offsets, reads, sequences, segments = (array("i") for _ in range(4))
    chunked, sections = _chunk_prompts(batch, rows, graph_size or rows[-1].stop)
    for index, (seq_input, own) in enumerate(zip(batch, rows, strict=True)):
        offsets.extend(range(len(own)))
        reads.extend([seq_input.state if seq_input.start else NO_SLOT] * len(own))
        first = len(segments) // SEGMENT_FIELDS.value
        for end, slot in (ends := _segments(seq_input)):
            segments.extend((own.start + end, slot))
        sequences.extend((own.start, first, first if index in chunked else first + len(ends)))
    num_sequences = min(graph_size, max_sequences or graph_size)
    sections |= {
        "offsets": padded(integers(offsets), graph_size, -1),
        "reads": padded(integers(reads), graph_size, NO_SLOT),
        "sequences": padded(integers(sequences), num_sequences * SEQUENCE_FIELDS.value),
        "segments": padded(integers(segments), graph_size * SEGMENT_FIELDS.value, NO_SLOT),
    }
    return {f"state.{name}": table for name, table in sections.items()}


def _segments(seq_input: SequenceInput) -> list[tuple[int, int]]:
    """Each one's end among the input's tokens, and the slot that is written there."""
    ends = [(at - seq_input.start, slot) for at, slot in seq_input.state_writes]
    if not ends or ends[-1][0] < len(seq_input.tokens):
        ends.append((len(seq_input.tokens), NO_SLOT))
    return ends


def _chunk_prompts(
    batch: Batch, rows: Sequence[range], num_rows: int
) -> tuple[set[int], dict[str, Table]]:
    """Choose the inputs that go chunk by chunk: the longest, while the tables have room.

    The room depends on `num_rows` alone, without a graph too, so profiling sees the most scratch.
    A chunk ends at every state write, which is what the room beyond the rows is for.
    """
    size, chosen = CHUNK.value, set[int]()
    room = num_rows // size * 5 // 4 + 4 if num_rows > _MOST_UNCHUNKED_ROWS else 0
    prompts, starts, ends, slots = (array("i") for _ in range(4))
    long = [index for index, own in enumerate(rows if room else ()) if len(own) >= _LEAST_PROMPT]
    for index in sorted(long, key=lambda index: -len(rows[index])):
        first, cuts, targets = rows[index].start, [0], []
        for end, slot in _segments(batch[index]):
            inner = range(cuts[-1] + size, end, size)
            cuts += [*inner, end]
            targets += [NO_SLOT] * len(inner) + [slot]
        if len(slots) + len(targets) <= room:
            chosen.add(index)
            prompts.extend((first, len(slots), len(slots) + len(targets)))
            starts.extend(first + cut for cut in cuts[:-1])
            ends.extend(first + cut for cut in cuts[1:])
            slots.extend(targets)
    chunk_rows = integers(starts)[:, None] + np.arange(size, dtype=np.int32)
    chunk_rows[chunk_rows >= integers(ends)[:, None]] = -1
    num_prompts = num_rows // _LEAST_PROMPT if room else 0
    return chosen, {
        "prompts": padded(integers(prompts), num_prompts * SEQUENCE_FIELDS.value),
        "chunks": padded(integers(slots), room, NO_SLOT),
        "chunk_rows": padded(chunk_rows.ravel(), room * size, -1),
    }
