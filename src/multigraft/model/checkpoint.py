"""Find a model's weights among the tensors of its files."""

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.extras import is_extra
from multigraft.model.files.damage import describe_damage, describe_renaming
from multigraft.model.files.json_file import read_json
from multigraft.model.files.stored import DTYPES, StoredTensor, list_pickled, list_safetensors
from multigraft.model.operands import Stack, Weight
from multigraft.model.ops import Experts, Program
from multigraft.model.quantized.tensor import EncodedTensor, Tensors, partial_reads
from multigraft.model.spec import Spec

_Tensor = TypeVar("_Tensor", bound=StoredTensor | EncodedTensor)


@dataclass(frozen=True)
class CheckpointFormat:
    single: str
    index: str
    list_tensors: Callable[[Path], Iterator[StoredTensor]]

    def weight_map(self, folder: Path) -> dict[str, str]:
        """Each tensor's file, or nothing if the weights are in one file."""
        if _is_named(folder, self.single) or not _is_named(folder, self.index):
            return {}
        shards = read_json(folder / self.index, ModelError).get("weight_map")
        names = shards.values() if isinstance(shards, dict) else ()
        if (
            not shards
            or not names
            or not all(isinstance(s, str) and s.isprintable() for s in names)
        ):
            raise ModelError(f"{folder / self.index} needs a weight_map from tensors to file names")
        return dict(shards)

    def files(self, folder: Path) -> list[str]:
        """The names of the files that hold the weights, whether or not they are there."""
        return sorted({*self.weight_map(folder).values()}) or [self.single]

    def needed_files(self, folder: Path) -> list[str]:
        """The files that hold a tensor which the model needs."""
        needed = {file for name, file in self.weight_map(folder).items() if not is_extra(name)}
        return sorted(needed) or self.files(folder)

    def is_in(self, folder: Path) -> bool:
        """An index alone does not count: a download of `*.json` brings that of each format."""
        return any(_is_named(folder, file) for file in self.files(folder))

    def is_whole(self, folder: Path) -> bool:
        return all(_is_named(folder, file) for file in self.needed_files(folder))

    def tensors(self, folder: Path, files: Collection[str] = ()) -> dict[str, StoredTensor]:
        """Those in `files`, or else in the needed files."""
        found: dict[str, StoredTensor] = {}
        for file in files or self.needed_files(folder):
            if not (path := folder / file).is_file():
                advice = describe_renaming(folder, file) or "copy or download it again"
                raise ModelError(f"{path} {describe_damage(path) or f'is missing; {advice}'}")
            found |= {tensor.name: tensor for tensor in self.list_tensors(path)}
        return found


SAFETENSORS = CheckpointFormat(
    "model.safetensors", "model.safetensors.index.json", list_safetensors
)
PICKLED = CheckpointFormat("pytorch_model.bin", "pytorch_model.bin.index.json", list_pickled)


class Checkpoint:
    """A model's stored tensors. No file stays open, so any thread or process can read them."""

    def __init__(self, folder: Path, tensors: Tensors, spec: Spec, program: Program) -> None:
        self._folder, self._spec = folder, spec
        self._tensors: Tensors = {}
        for name, tensor in tensors.items():
            for stored, known in spec.names.respellings:
                name = name.replace(stored, known)
            self._tensors[name] = tensor
        for op in program:
            if isinstance(op, Experts):
                for stack in op.stacks:
                    self._unstack(op, stack)

    @property
    def lacks_head(self) -> bool:
        return not self._find(f"{self._spec.names.head}.weight")

    @partial_reads()
    def has_own_head(self) -> bool:
        """Whether the head is stored with other values than the embedding's."""
        names, spec = self._spec.names, self._spec
        embed, head = (self._find(f"{name}.weight") for name in (names.embed, names.head))
        shape = spec.vocab_size, spec.hidden_size
        if not (embed and head):
            return False
        if isinstance(embed, StoredTensor) and isinstance(head, StoredTensor):
            return not _checked(embed, shape).equals(head)
        embeds, heads = (Weight(f"{n}.weight", shape).parts() for n in (names.embed, names.head))
        return not all(
            np.array_equal(self.read(a).astype(np.float32), self.read(b).astype(np.float32))
            for a, b in zip(embeds, heads, strict=True)
        )

    def check(self, weights: Collection[Weight]) -> None:
        """Refuse a weight that is not stored, and a tensor that would be ignored."""
        stored = sorted((weight for weight in weights if weight.is_stored), key=lambda w: w.name)
        taken = {self.locate(weight).name for weight in stored}
        dropped = (f"{m}.{end}" for m in self._spec.names.unused for end in ("weight", "bias"))
        taken |= {tensor.name for name in dropped if (tensor := self._find(name))}
        if head := self._find(f"{self._spec.names.head}.weight"):
            taken.add(head.name)  # A head that no op takes is a copy of the embedding.
        unused = [
            tensor
            for name, tensor in sorted(self._tensors.items())
            if not (tensor.name in taken or is_extra(name) or is_zero_bias(tensor))
        ]
        if unused:
            more = f" and {len(unused) - 1} more" if unused[1:] else ""
            advice = "check config.json against the weights"
            if any("lora_" in tensor.name for tensor in unused):
                advice = "merge the adapter with PEFT's merge_and_unload, or save it on its own"
            raise ModelError(
                f"{unused[0].file.path} holds {unused[0].name!r}{more}, which no module of the "
                f"model in config.json takes, so its answers would be wrong; {advice}"
            )

    def locate(self, weight: Weight) -> StoredTensor | EncodedTensor:
        """Where `weight` is stored, checked from the header alone."""
        names, tensor = self._spec.names, self._find(weight.name)
        if not tensor and self._spec.tied_head and weight.name == f"{names.embed}.weight":
            tensor = self._find(f"{names.head}.weight")  # a writer may keep either of a tied pair
        if not tensor:
            advice = ""
            if any(
                ".base_layer." in name or name.startswith("base_model.") for name in self._tensors
            ):
                advice = "; it has PEFT's names, so call merge_and_unload before saving it"
            raise ModelError(
                f"{self._folder} lacks {weight.name}, which config.json calls for{advice}"
            )
        return checked_as(weight, tensor)

    def quantized(self, weights: Collection[Weight]) -> dict[Weight, EncodedTensor]:
        """The matrices that a back end may keep in their own format."""
        plain = (w for w in weights if w.is_stored and not w.offset and w.factor == 1)
        found = ((weight, self.locate(weight)) for weight in plain if len(weight.shape) == 2)
        return {w: t for w, t in found if isinstance(t, EncodedTensor) and t.format}

    def read(self, weight: Weight) -> NDArray[Any]:
        return read_weight(weight, self.locate)

    def _find(self, name: str) -> StoredTensor | EncodedTensor | None:
        bare = name.removeprefix(self._spec.names.trunk)
        return self._tensors.get(name) or self._tensors.get(bare)

    def _unstack(self, op: Experts, stack: Stack) -> None:
        """Name each expert's part of a tensor that holds all of a layer's experts."""
        count, first = len(stack.parts), op.experts[0][stack.parts[0]]
        outputs, inputs = first.weight.shape
        shape = len(op.experts), count * outputs, inputs
        matrices = self._find(stack.name) or self._find(f"{stack.name}.weight")
        biases = self._find(stack.bias_name)
        if isinstance(matrices, StoredTensor) and stack.transposed:
            matrices = _checked(matrices, (shape[0], inputs, shape[1])).swapped()
        for whole, ending in (matrices, "weight"), (first.bias and biases, "bias"):
            if not whole:
                continue
            _checked(whole, shape if ending == "weight" else shape[:2])
            for place, part in enumerate(stack.parts):
                start, step = (place, count) if stack.interleaved else (place * outputs, 1)
                self._tensors |= {
                    f"{expert[part].module}.{ending}": whole.rows(index, start, outputs, step)
                    for index, expert in enumerate(op.experts)
                }


def checked_as(weight: Weight, tensor: _Tensor) -> _Tensor:
    if weight.stored_shape is not None:
        return _checked(tensor, weight.stored_shape)
    is_transposed = weight.transposed and isinstance(tensor, StoredTensor)
    return _checked(tensor, weight.shape[::-1] if is_transposed else weight.shape)


def read_weight(
    weight: Weight, locate: Callable[[Weight], StoredTensor | EncodedTensor]
) -> NDArray[Any]:
    """A C-contiguous array of `weight.shape`, or of its `rows`, in the stored dtype.

    A quantized weight is read as float32.
    """
    stored, rows = locate(weight) if weight.is_stored else None, weight.rows
    if not stored:
        tensor = np.zeros(weight.shape)
    elif weight.stored_shape is not None:
        tensor = stored.read().reshape(weight.shape)
        tensor = tensor[rows.start : rows.stop] if rows else tensor
    elif isinstance(stored, EncodedTensor):
        tensor = stored.read_floats(rows) if rows else stored.read()
    else:
        tensor = (stored.part(rows.start, len(rows)) if rows else stored).read()
        tensor = tensor.T if weight.transposed else tensor
    if weight.offset or weight.factor != 1:
        shifted = tensor.astype(np.float32) + np.float32(weight.offset)
        return np.asarray(shifted * np.float32(weight.factor))
    return np.ascontiguousarray(tensor)


def _is_named(folder: Path, file: str) -> bool:
    """A broken link counts, so that it is reported and not taken for an absent file."""
    return bool(file) and os.path.lexists(folder / file)


def is_zero_bias(tensor: StoredTensor | EncodedTensor) -> bool:
    """Converters write biases of zeros for a model that has no biases."""
    is_float = isinstance(tensor, EncodedTensor) or tensor.dtype in DTYPES
    is_bias = tensor.name.endswith(".bias") and len(tensor.shape) == 1 and is_float
    return is_bias and not tensor.read().any()


def _checked(tensor: _Tensor, shape: tuple[int, ...]) -> _Tensor:
    where = f"{tensor.file.path}: {tensor.name}"
    if isinstance(tensor, StoredTensor) and tensor.dtype not in DTYPES:
        raise ModelError(f"{where} is {tensor.dtype}; only F32, F16 and BF16 are supported")
    if tensor.shape != shape:
        raise ModelError(f"{where} has shape {tensor.shape}; config.json calls for {shape}")
    return tensor
