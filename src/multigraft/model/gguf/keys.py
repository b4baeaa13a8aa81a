"""Read a GGUF file's metadata one key at a time, and name a key that is wrong or left over."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from multigraft.errors import ModelError
from multigraft.model.families.fields import MAX_LAYERS, at_most
from multigraft.model.gguf.container import GgufFile
from multigraft.model.rope import is_number

_NEEDED: Any = object()
# These keys change no logit of text in llama.cpp, or repeat what the tensors say.
_UNUSED = re.compile(
    r"(vision|audio|mm)\..+|n_deepstack_layers|deepstack_mapping|tensor_data_layout"
    r"|rope\.(dimension_sections|scaling\.(finetuned|original_context_length))"
    r"|vocab_size|full_attention_interval|attention\.(recurrent_layers|value_length(_swa)?)"
    r"|attention\.layer_norm_(rms_)?epsilon|use_parallel_residual"
    r"|expert_(shared_)?feed_forward_length"
    r"|(image|vision_start|vision_end)_token_(id|index)|spatial_merge_size"
    r"|mrope_sections|rope\.mrope_(interleaved|section)"
)
# The values at which other keys do nothing. For the rest, that is zero.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "norm_top_k_prob": (True,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.mscale": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
}


class Keys:
    """The keys under the architecture's name, without that prefix. A default marks one optional."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.tensors, self._prefix = file.tensors, f"{architecture}."
        self.architecture = architecture
        self._values = {
            key.removeprefix(self._prefix): value
            for key, value in file.metadata.items()
            if key.startswith(self._prefix)
        }
        self._read: set[str] = set()
        self._num_blocks = self.count("block_count")
        at_most(f"{architecture}.block_count", self._num_blocks, MAX_LAYERS)
        # Layers for multi-token prediction come last.
        self.layers = range(self._num_blocks - self.count("nextn_predict_layers", 0))
        if not self.layers:
            raise self.wrong("block_count", "a layer that is not for multi-token prediction")

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = _NEEDED) -> Any:
        self._read.add(key)
        if key not in self._values and default is _NEEDED:
            raise ModelError(f"{self._prefix}{key} is missing")
        return self._values.get(key, default)

    def count(self, key: str, default: Any = _NEEDED) -> Any:
        value = self.get(key, default)
        if key in self and (type(value) is not int or value < 0):
            raise self.wrong(key, "a whole number")
        return value

    def number(self, key: str, default: Any = _NEEDED) -> Any:
        value = self.get(key, default)
        if key in self and not is_number(value):
            raise self.wrong(key, "a number")
        return as_written(value)

    def one_of(self, key: str, *choices: Any) -> Any:
        """The first choice is also what an absent key means."""
        if (value := self.get(key, choices[0])) not in choices:
            raise self.wrong(key, " or ".join(map(repr, choices)))
        return choices[choices.index(value)]

    def by_layer(self, key: str, default: Any = _NEEDED) -> list[int]:
        """A key that holds one whole number or flag, or one for each layer."""
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value] * self._num_blocks
        if len(values) not in (self._num_blocks, len(self.layers)) or not all(
            isinstance(each, int) and each >= 0 for each in values
        ):
            raise self.wrong(key, f"a whole number, or {self._num_blocks} of them")
        return [int(each) for each in values[: len(self.layers)]]

    def size(self, key: str, default: Any = _NEEDED) -> Any:
        """The one size of all the layers that do not have 0."""
        if key not in self:
            return self.get(key, default)
        if len(sizes := {*self.by_layer(key)} - {0}) > 1:
            raise self.wrong(key, "the same size in every layer")
        return sizes.pop() if sizes else self.count(key) if default is _NEEDED else default

    def has(self, tensor: str, layer: int | None = None) -> bool:
        """Whether this layer has the tensor, or else whether any has."""
        layers = self.layers if layer is None else [layer]
        return any(f"blk.{each}.{tensor}" in self.tensors for each in layers)

    def ignore(self, *prefixes: str) -> None:
        self._read |= {key for key in self._values if key.startswith(prefixes)}

    def wrong(self, key: str, expected: str) -> ModelError:
        found = reprlib.repr(self._values.get(key))
        return ModelError(f"{self._prefix}{key} is {found}; expected {expected}")

    def refuse_unread(self) -> None:
        for key in sorted(self._values.keys() - self._read):
            value = self._values[key]
            if not _UNUSED.fullmatch(key) and value not in _NEUTRAL.get(key, (0,)):
                raise ModelError(
                    f"{(self._prefix + key)[:200]!r} is {reprlib.repr(value)}, which is not "
                    "supported for this architecture, so the answers might be wrong"
                )


def as_written(value: Any) -> Any:
    """The shortest decimal that rounds to a float32 is the one that the model's config had."""
    return float(str(np.float32(value))) if type(value) is float and is_number(value) else value
