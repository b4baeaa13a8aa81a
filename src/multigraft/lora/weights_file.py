"""An adapter's tensors in either of the formats that PEFT writes."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from multigraft.errors import AdapterError, ModelError
from multigraft.lora.header import Entry, Header, read_header
from multigraft.lora.peft import blaming
from multigraft.model.stored import DTYPES, list_pickled

WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_FILE = "adapter_model.bin"  # As in PEFT, it counts only without the other.

# The tensors, and a way to get their values end to end.
Tensors = tuple[Header | list[Entry], Callable[[], io.BufferedIOBase]]


@contextmanager
def open_weights(path: Path) -> Iterator[Tensors]:
    """An error inside the block is blamed on the file."""
    if path.name != PICKLED_FILE:
        with blaming(path), path.open("rb") as file:
            yield read_header(file), lambda: file
        return
    if not find_spec("torch"):
        raise AdapterError(f"{path} needs PyTorch to be read; run pip install 'multigraft[torch]'")
    try:
        with blaming(path):
            yield _pickled(path)
    except ModelError as error:
        raise AdapterError(str(error)) from error


def _pickled(path: Path) -> Tensors:
    stored = list(list_pickled(path))
    for each in stored:
        if each.dtype not in DTYPES:
            raise AdapterError(f"{each.name} is {each.dtype}; expected one of {', '.join(DTYPES)}")
    # In the order of safetensors, so that the format does not change the digest.
    stored.sort(key=lambda each: ([*DTYPES].index(each.dtype), each.name))
    entries = [Entry(t.name, DTYPES[t.dtype], t.shape, math.prod(t.shape)) for t in stored]
    return entries, lambda: io.BytesIO(b"".join(each.read().tobytes() for each in stored))
