"""An adapter's tensors, in safetensors, in GGUF or in a PyTorch pickle."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from multigraft.errors import AdapterError, ModelError
from multigraft.lora.peft.plan import errors_about
from multigraft.lora.peft.quantized_copies import quantized_copies
from multigraft.lora.peft.tensor_info import TensorInfo, file_error, tensor_info
from multigraft.lora.source.gguf import GgufValues, gguf_tensors
from multigraft.model.files.damage import describe_damage
from multigraft.model.files.safetensors_header import Header, read_header
from multigraft.model.files.stored import DTYPES, list_pickled

WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_FILE = "adapter_model.bin"
# Only the first of these files that a folder has is read. The last is mlx-lm's.
WEIGHTS_FILES = (WEIGHTS_FILE, PICKLED_FILE, "adapters.safetensors")

_MAX_HEADER_BYTES = 2**25

# The tensors, and a way to get their values end to end.
Tensors = tuple[Header | list[TensorInfo], Callable[[], io.BufferedIOBase]]


@contextmanager
def open_weights(path: Path, is_gguf: bool = False) -> Iterator[Tensors]:
    """The message of any error inside the `with` block begins with the file's path."""
    if is_gguf:
        with errors_about(path), path.open("rb") as file:
            infos, entries = gguf_tensors(file)
            yield infos, partial(GgufValues, file, infos, entries)
        return
    if path.name != PICKLED_FILE:
        with errors_about(path), path.open("rb") as file:
            yield read_header(file, file_error, _MAX_HEADER_BYTES), lambda: file
        return
    if not find_spec("torch"):
        needs_torch = "needs PyTorch to be read; run pip install 'multigraft[torch]'"
        raise AdapterError(f"{path} {describe_damage(path) or needs_torch}")
    try:
        with errors_about(path):
            yield _pickled(path)
    except ModelError as error:
        raise AdapterError(str(error)) from error


def _pickled(path: Path) -> Tensors:
    every = list(list_pickled(path))
    copies = quantized_copies({each.name: each.dtype in DTYPES for each in every})
    stored = [(tensor_info(t.name, t.dtype, t.shape), t) for t in every if t.name not in copies]
    # The order is that of safetensors, so that the format does not change the digest.
    stored.sort(key=lambda pair: ([*DTYPES].index(pair[1].dtype), pair[1].name))
    infos = [info for info, _ in stored]
    return infos, lambda: io.BytesIO(b"".join(each.read().tobytes() for _, each in stored))
