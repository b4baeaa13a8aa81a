"""Which state slots a step reads and writes."""

from array import array
from collections.abc import Sequence

from multigraft.backends.cuda.kernels.recurrent import SEGMENT_FIELDS, SEQUENCE_FIELDS
from multigraft.backends.cuda.tables import Table, check_range, integers, padded
from multigraft.backends.interface import NO_SLOT, Batch


def check_slots(batch: Batch, num_slots: int) -> None:
    reads = [seq_input.state for seq_input in batch if seq_input.start]
    writes = [slot for seq_input in batch for _, slot in seq_input.state_writes]
    check_range("state slots", integers(array("i", reads + writes)), num_slots)
    if len(set(writes).difference(reads)) < len(writes):
        raise ValueError("a step writes a state slot twice, or one that it reads")
    for seq_input in batch:
        start, count = seq_input.start, len(seq_input.tokens)
        positions = [start + 1, *(at for at, _ in seq_input.state_writes), start + count]
        if positions != sorted(positions):
            raise ValueError(f"state writes must rise from position {start + 1} to {start + count}")


def state_sections(batch: Batch, rows: Sequence[range], graph_size: int) -> dict[str, Table]:
    """The fields of `StateTables`. A graph has at most one segment a row."""
    offsets, reads, sequences, segments = (array("i") for _ in range(4))
    count = 0
    for seq_input, own in zip(batch, rows, strict=True):
        offsets.extend(range(len(own)))
        reads.extend([seq_input.state if seq_input.start else NO_SLOT] * len(own))
        ends = [(own.start + at - seq_input.start, slot) for at, slot in seq_input.state_writes]
        if not ends or ends[-1][0] < own.stop:
            ends.append((own.stop, NO_SLOT))
        sequences.extend((own.start, count, count := count + len(ends)))
        segments.extend(field for end in ends for field in end)
    tables = {
        "offsets": (offsets, 1, -1),
        "reads": (reads, 1, NO_SLOT),
        "sequences": (sequences, SEQUENCE_FIELDS.value, 0),
        "segments": (segments, SEGMENT_FIELDS.value, NO_SLOT),
    }
    return {
        f"state.{name}": padded(integers(values), graph_size * room, filler)
        for name, (values, room, filler) in tables.items()
    }
