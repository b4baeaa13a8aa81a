"""Compare a module's saved rows with the base's, which is read a part at a time.

A quantized table is several times larger as floats than in the model, so it is never held whole.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.backends.interface import Rows
from multigraft.lora.peft.modules import ModuleTensors
from multigraft.model.operands import Weight, rows_per_part
from multigraft.model.quantized.tensor import partial_reads

Array = NDArray[Any]
Read = Callable[[Weight], Array]


@partial_reads()
def changed_rows(module: ModuleTensors, given: Mapping[str, Array], read: Read) -> Rows | None:
    """The rows that differ from the base. They are subtracted in float32, before any rounding."""
    whole, tokens = given.get("weight"), np.array(module.tokens, np.int32)
    if whole is None and not len(tokens):
        return None
    if whole is not None and module.target.weight.transposed:
        whole = whole.T
    is_changed = np.zeros(module.shape[0], bool)
    is_changed[tokens] = True
    # The pages of rows that stay as they are remain untouched, and are given back at the end.
    values = np.empty((len(tokens if whole is None else whole), module.shape[1]), np.float32)
    count = 0
    for span, part in _spans(module):
        if whole is None and not is_changed[span].any():
            continue
        base = _read_span(module, span, part, read)
        if whole is not None:
            # A frozen copy is the base at whatever precision the trainer loaded it.
            dtype = np.dtype(np.float32) if module.is_saved else whole.dtype
            old, new = (x.astype(dtype).view(f"u{dtype.itemsize}") for x in (base, whole[span]))
            is_changed[span] |= (old != new).any(1) if part else True
        places = np.flatnonzero(is_changed[span])
        own = values[count : count + len(places)]
        if whole is not None:
            own[:] = whole[span][places]
        if (is_here := (span.start <= tokens) & (tokens < span.stop)).any():
            own[np.searchsorted(places, tokens[is_here] - span.start)] = given["tokens"][is_here]
        own -= floats(base[places])
        count += len(places)
        del own
    values.resize((count, module.shape[1]), refcheck=False)
    return Rows(np.flatnonzero(is_changed).astype(np.int32), values) if count else None


def trained_parts(
    module: ModuleTensors, rows: Rows | None, read: Read
) -> Iterator[tuple[slice, Array, Array]]:
    """For each range of rows, the base's weight and the one that the trainer's layer wrapped."""
    for span, part in _spans(module):
        base = trained = floats(_read_span(module, span, part, read))
        if rows is not None:
            own = slice(*np.searchsorted(rows.indices, (span.start, span.stop)))
            trained = base.copy()
            trained[rows.indices[own] - span.start] += rows.values[own]
        yield span, base, trained


def floats(array: Array) -> Array:
    return array.astype(np.float32, copy=False)


def _spans(module: ModuleTensors) -> Iterator[tuple[slice, Weight | None]]:
    """Ranges of the module's rows, each with the base's part, which added tokens do not have."""
    weight, length = module.target.weight, module.shape[0]
    for part in weight.parts():
        if (rows := part.rows or range(weight.shape[0])).start < length:
            yield slice(rows.start, min(rows.stop, length)), part
    for start in range(weight.shape[0], length, count := rows_per_part(weight.shape)):
        yield slice(start, min(start + count, length)), None


def _read_span(module: ModuleTensors, span: slice, part: Weight | None, read: Read) -> Array:
    count = span.stop - span.start
    return read(part)[:count] if part else np.zeros((count, module.shape[1]), np.float32)
