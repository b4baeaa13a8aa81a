"""Fit the tensors that PEFT saves to a model's modules. Every tensor is used or refused by name."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from multigraft.adapter import Adapter
from multigraft.batch import Change
from multigraft.errors import AdapterError
from multigraft.lora.header import Entry, damaged
from multigraft.lora.options import Options
from multigraft.lora.targets import Targets
from multigraft.model.load import Model
from multigraft.model.ops import Embed
from multigraft.model.program import mixture_modules, projections

_PREFIX = "base_model.model."
_MIXTURE = re.compile(r"\.(experts|gate)\.")


@dataclass(frozen=True)
class Plan:
    """What the tensors of one adapter are for, worked out from their names and shapes."""

    entries: Sequence[Entry]
    scales: Mapping[str, float]  # by module
    num_values: int
    vocab_size: int  # the base's, unless the adapter's embeddings or head have another size
    features: frozenset[str]  # what it uses beyond plain LoRA, such as "dora"
    ranks: Mapping[str, int]  # by module
    blends: bool  # whether a strength or a blend has a meaning


class Contents(NamedTuple):
    digest: str  # the same as `Reader.read` gives
    zero_factors: Sequence[str]  # the modules whose A or B is all zero


class Reader:
    """Only `read` touches the base's weights."""

    def __init__(self, model: Model, max_rank: int | None, max_values: int | None) -> None:
        self._model, self._max_rank, self._max_values = model, max_rank, max_values
        self._weights = {name: part.weight for name, part in projections(model.program).items()}
        mixed = mixture_modules(model.program)
        self._factor_names = {
            name: (f"{_PREFIX}{name}.lora_A.weight", f"{_PREFIX}{name}.lora_B.weight")
            for name in self._weights
            if name not in mixed
        }
        # PEFT saves the head, and at times the embeddings, beside the factors, trained or not.
        names = model.spec.names
        tokens = next(op.tokens for op in model.program if isinstance(op, Embed))
        self._copies = {
            f"{_PREFIX}{names.embed}.weight": tokens,
            f"{_PREFIX}{names.head}.weight": self._weights[names.head],
            f"{_PREFIX}{names.head}.base_layer.weight": self._weights[names.head],
        }

    def plan(self, options: Options, entries: Sequence[Entry]) -> Plan:
        shapes = {entry.name: entry.shape for entry in entries}
        self._check_names(shapes)
        if not any(map(self._is_factor, entries)):
            raise AdapterError("it holds no LoRA tensors; save it with PEFT's save_pretrained")
        targets = Targets(options, self._model.spec.names.head)
        scales, missing = {}, []
        for module, pair in self._factor_names.items():
            present = [name for name in pair if name in shapes]
            # With no targets given, PEFT picks them by the model's type, so the tensors tell.
            is_target = module in targets if options.target_modules else bool(present)
            if present and not is_target:
                raise AdapterError(
                    f"{present[0]} is for a module that the config does not target, so PEFT would "
                    "ignore it; correct target_modules, exclude_modules or layers_to_transform"
                )
            if len(present) == 2:
                rank, scales[module] = targets.rank_and_scale(module)
                self._check_factors(module, rank, shapes)
            elif is_target:
                missing += [name for name in pair if name not in shapes]
        if missing:
            raise AdapterError(
                f"{missing[0]} is missing, though the config targets its module; "
                "save the adapter again, and check that it was made for this model"
            )
        num_values = sum(entry.size for entry in entries if self._is_factor(entry))
        if self._max_values is not None and num_values > self._max_values:
            raise AdapterError(
                f"it has {num_values} values, and adapter_memory_bytes has room for "
                f"{self._max_values}; raise that, or use a lower rank"
            )
        ranks = {module: shapes[self._factor_names[module][0]][0] for module in scales}
        vocab_size = self._weights[self._model.spec.names.head].shape[0]
        return Plan(entries, scales, num_values, vocab_size, frozenset(), ranks, True)

    def inspect(self, plan: Plan, file: BufferedIOBase) -> Contents:
        adapter = self._read(plan, file, compares=False)
        factors = {module: change[:2] for module, change in adapter.modules.items()}
        zero = [module for module, pair in factors.items() if not all(map(np.any, pair))]
        return Contents(adapter.digest, zero)

    def read(self, plan: Plan, file: BufferedIOBase) -> Adapter:
        """Take the tensors' values from `file`, where they lie end to end."""
        return self._read(plan, file, compares=True)

    def _read(self, plan: Plan, file: BufferedIOBase, compares: bool) -> Adapter:
        # Not the config's text, which holds a path and lists the targets in no fixed order.
        layout = [(e.name, e.dtype.char, e.shape) for e in plan.entries if self._is_factor(e)]
        digest = hashlib.sha256(json.dumps([plan.scales, layout]).encode())
        arrays = {}
        # A run at a time, since each read, hash and scan releases the GIL.
        for (dtype, is_factor), run in groupby(
            plan.entries, lambda entry: (entry.dtype, self._is_factor(entry))
        ):
            if not is_factor:
                for entry in run:
                    values = _read_values(file, dtype, entry.size)
                    if compares:
                        self._check_copy(entry, values)
                continue
            entries, start = list(run), 0
            values = _read_values(file, dtype, sum(entry.size for entry in entries))
            digest.update(values.view(np.uint8).data)
            for entry in entries:
                arrays[entry.name] = values[start : start + entry.size].reshape(entry.shape)
                start += entry.size
            if not _is_finite(values):
                name = next(entry.name for entry in entries if not _is_finite(arrays[entry.name]))
                raise AdapterError(f"{name} holds NaN or infinity; use an earlier checkpoint")
        modules = {}
        for module, scale in plan.scales.items():
            a, b = self._factor_names[module]
            modules[module] = Change(arrays[a], arrays[b], scale)
        return Adapter(digest.hexdigest(), modules)

    def _is_factor(self, entry: Entry) -> bool:
        return entry.name not in self._copies

    def _check_names(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        unknown = set(shapes).difference(self._copies, *self._factor_names.values())
        if embedding := min((name for name in unknown if ".lora_embedding_" in name), default=None):
            raise AdapterError(
                f"{embedding} is LoRA on an embedding, which is not supported; "
                "train with only linear layers in target_modules"
            )
        if expert := min(filter(_MIXTURE.search, unknown), default=None):
            raise AdapterError(
                f"{expert} is LoRA on an expert or a router, which is not supported; "
                "train with only the attention's projections in target_modules"
            )
        if unknown:
            example, _ = next(iter(self._factor_names.values()))
            raise AdapterError(
                f"{min(unknown)} is not a LoRA factor of any linear layer of {self._model.name}; "
                f"expected names such as {example}"
            )
        for name, weight in self._copies.items():
            if shapes.get(name, weight.shape) != weight.shape:
                raise AdapterError(
                    f"{name} has shape {shapes[name]} and the base's has {weight.shape}; "
                    "added tokens are not supported, so train on the base's own vocabulary"
                )

    def _check_factors(self, module: str, rank: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        outputs, inputs = self._weights[module].shape
        wanted = (rank, inputs), (outputs, rank)
        for name, shape in zip(self._factor_names[module], wanted, strict=True):
            if shapes[name] != shape:
                raise AdapterError(
                    f"{name} has shape {shapes[name]}; {self._model.name} at the config's rank of "
                    f"{rank} needs {shape}, so it was made for another model or another config"
                )
        if self._max_rank is not None and rank > self._max_rank:
            raise AdapterError(
                f"{module} has rank {rank}, over max_lora_rank={self._max_rank}; "
                "raise max_lora_rank or leave it unset"
            )

    def _check_copy(self, entry: Entry, values: NDArray[Any]) -> None:
        weight = self._copies[entry.name]
        # The trainer may have loaded the base at another precision.
        base = self._model.read(weight).astype(entry.dtype, copy=False).reshape(-1)
        bits = f"u{entry.dtype.itemsize}"
        if not np.array_equal(base.view(bits), values.view(bits)):
            raise AdapterError(
                f"{entry.name} differs from the base's {weight.name}, and trained base weights "
                "are not supported; use the base it was made for, or merge it with PEFT"
            )


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Start any error's message with the file or the adapter that it is about."""
    try:
        yield
    except AdapterError as error:
        raise AdapterError(f"{source}: {error}") from error.__cause__
    except OSError as error:
        raise AdapterError(f"{source} cannot be read: {error.strerror}") from error
    except MemoryError as error:
        raise AdapterError(f"{source} does not fit in memory; use a lower rank") from error


def _read_values(file: BufferedIOBase, dtype: np.dtype[Any], size: int) -> NDArray[Any]:
    values = np.empty(size, dtype)
    if file.readinto(values.view(np.uint8).data) != values.nbytes:
        raise damaged("it ends before its last tensor")
    values.flags.writeable = False
    return values


def _is_finite(values: NDArray[Any]) -> bool:
    """By the bits, which needs no temporary and is as fast for 16-bit floats as for any."""
    width = values.itemsize
    infinity = int(np.array(np.inf, values.dtype).view(f"u{width}"))  # NaNs lie above it
    positive, negative = (int(values.view(f"{kind}{width}").max()) for kind in "iu")
    return max(positive, negative - 2 ** (8 * width - 1)) < infinity
