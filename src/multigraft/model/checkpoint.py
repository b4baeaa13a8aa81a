"""Read a model's tensors from its safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from multigraft.errors import ModelError
from multigraft.model.json_file import read_json
from multigraft.model.ops import Weight
from multigraft.model.spec import Spec

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold the weights, whether or not they are there."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    shards = read_json(folder / INDEX_FILE, ModelError).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ModelError(f"{folder / INDEX_FILE} needs a weight_map from tensors to file names")
    return sorted(set(shards.values()))


class Checkpoint:
    """Keeps no file open, so any thread or forked process can read from it."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        self._folder, self._spec = folder, spec
        self._tensors: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
        for path in (folder / name for name in weight_files(folder)):
            if path.name == SINGLE_FILE and not path.exists():
                raise ModelError(
                    f"{folder} has no {SINGLE_FILE} or {INDEX_FILE}; weights in .bin or other "
                    "files are not read, so save them again with transformers' save_pretrained"
                )
            with _open(path) as file:
                for name in file.offset_keys():
                    tensor = file.get_slice(name)
                    self._tensors[name] = path, tensor.get_dtype(), tuple(tensor.get_shape())

    def holds(self, name: str) -> bool:
        return name in self._tensors or name.removeprefix(self._spec.names.trunk) in self._tensors

    def locate(self, weight: Weight) -> tuple[Path, str]:
        """The file and the name under which `weight` is stored, checked from the header alone."""
        names = self._spec.names
        spellings = [weight.name, weight.name.removeprefix(names.trunk)]
        if self._spec.tied_head and weight.name == f"{names.embed}.weight":
            spellings.append(f"{names.head}.weight")  # a writer may keep either of a tied pair
        name = next((name for name in spellings if name in self._tensors), None)
        if name is None:
            raise ModelError(f"{self._folder} lacks {weight.name}, which config.json calls for")
        path, dtype, shape = self._tensors[name]
        if dtype not in ("F32", "F16", "BF16"):
            raise ModelError(f"{path}: {name} is {dtype}; only F32, F16 and BF16 are supported")
        if shape != (wanted := weight.shape[::-1] if weight.transposed else weight.shape):
            raise ModelError(f"{path}: {name} has shape {shape}; config.json calls for {wanted}")
        return path, name

    def read(self, weight: Weight) -> NDArray[Any]:
        """A C-contiguous array of `weight.shape`, in the stored dtype."""
        path, name = self.locate(weight)
        with _open(path) as file:
            tensor = file.get_tensor(name)
        if weight.offset:
            return np.asarray(tensor.astype(np.float32) + np.float32(weight.offset))
        return np.ascontiguousarray(tensor.T if weight.transposed else tensor)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        # A mapped file would count as resident beside the packed copy.
        with safe_open(path, "numpy", backend="pread") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"{path} is missing, cut short or damaged ({error}); copy or download it again"
        ) from error
