"""Find a model's weights among the tensors of its files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.json_file import read_json
from multigraft.model.ops import Weight
from multigraft.model.spec import Mixture, Spec
from multigraft.model.stored import DTYPES, Stored, list_pickled, list_safetensors


@dataclass(frozen=True)
class Format:
    single: str
    index: str
    list_tensors: Callable[[Path], Iterator[Stored]]

    def is_in(self, folder: Path) -> bool:
        return (folder / self.single).exists() or (folder / self.index).exists()

    def files(self, folder: Path) -> list[str]:
        """The names of the files that hold the weights, whether or not they are there."""
        if (folder / self.single).exists() or not (folder / self.index).exists():
            return [self.single]
        shards = read_json(folder / self.index, ModelError).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
            raise ModelError(f"{folder / self.index} needs a weight_map from tensors to file names")
        return sorted(set(shards.values()))


SAFETENSORS = Format("model.safetensors", "model.safetensors.index.json", list_safetensors)
PICKLED = Format("pytorch_model.bin", "pytorch_model.bin.index.json", list_pickled)


class Checkpoint:
    """Keeps no file open, so any thread or forked process can read from it."""

    def __init__(self, folder: Path, form: Format, spec: Spec) -> None:
        self._folder, self._spec = folder, spec
        self._tensors: dict[str, Stored] = {}
        for file in form.files(folder):
            for tensor in form.list_tensors(folder / file):
                name = tensor.name
                for stored, known in spec.names.respellings:
                    name = name.replace(stored, known)
                self._tensors[name] = tensor
        if spec.mixture:
            for layer in range(len(spec.layers)):
                self._unstack_experts(layer, spec.mixture)

    def has_own_head(self) -> bool:
        """A .bin file lists a tied pair under both names."""
        names = self._spec.names
        embed, head = (self._find(f"{name}.weight") for name in (names.embed, names.head))
        return bool(embed and head and embed.place != head.place)

    def locate(self, weight: Weight) -> Stored:
        """Where `weight` is stored, checked from the header alone."""
        names, tensor = self._spec.names, self._find(weight.name)
        if not tensor and self._spec.tied_head and weight.name == f"{names.embed}.weight":
            tensor = self._find(f"{names.head}.weight")  # a writer may keep either of a tied pair
        if not tensor:
            raise ModelError(f"{self._folder} lacks {weight.name}, which config.json calls for")
        return _checked(tensor, weight.shape[::-1] if weight.transposed else weight.shape)

    def read(self, weight: Weight) -> NDArray[Any]:
        """A C-contiguous array of `weight.shape`, in the stored dtype."""
        tensor = self.locate(weight).read()
        if weight.offset:
            return np.asarray(tensor.astype(np.float32) + np.float32(weight.offset))
        return np.ascontiguousarray(tensor.T if weight.transposed else tensor)

    def _find(self, name: str) -> Stored | None:
        bare = name.removeprefix(self._spec.names.trunk)
        return self._tensors.get(name) or self._tensors.get(bare)

    def _unstack_experts(self, layer: int, mixture: Mixture) -> None:
        """transformers 5 can save all of a layer's experts in two tensors."""
        stem = mixture.mlp_out.rpartition("{}")[0].format(layer)
        stacks = ("gate_up_proj", mixture.mlp_in), ("down_proj", (mixture.mlp_out,))
        sizes = mixture.inner_size, self._spec.hidden_size
        for (name, modules), (outputs, inputs) in zip(stacks, (sizes, sizes[::-1]), strict=True):
            if stack := self._find(stem + name):
                _checked(stack, (mixture.num_experts, len(modules) * outputs, inputs))
                self._tensors |= {
                    f"{module.format(layer, expert)}.weight": stack.rows(
                        expert, i * outputs, outputs
                    )
                    for expert in range(mixture.num_experts)
                    for i, module in enumerate(modules)
                }


def _checked(tensor: Stored, shape: tuple[int, ...]) -> Stored:
    where = f"{tensor.path}: {tensor.name}"
    if tensor.dtype not in DTYPES:
        raise ModelError(f"{where} is {tensor.dtype}; only F32, F16 and BF16 are supported")
    if tensor.shape != shape:
        raise ModelError(f"{where} has shape {tensor.shape}; config.json calls for {shape}")
    return tensor
