"""An open model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from multigraft.model.files.choose import (
    Fetch,
)
from multigraft.model.files.stored import StoredTensor
from multigraft.model.operands import Weight
from multigraft.model.ops import Program
from multigraft.model.pooling.pooler import Head, Pooler
from multigraft.model.program import build_program
from multigraft.model.quantized.tensor import EncodedTensor, Tensors
from multigraft.model.spec import Spec
from multigraft.model.vision.tower import NO_TOWER, Vision


@dataclass(frozen=True)
class Model:
    name: str
    spec: Spec
    program: Program = field(repr=False)
    read: Callable[[Weight], NDArray[Any]] = field(repr=False)
    eos_token_ids: frozenset[int]
    generation_defaults: Mapping[str, Any]  # keyword arguments of SamplingParams
    weight_files: tuple[str, ...] = ()  # in its folder, with any that say how to read them
    # `read` gives these matrices as float32. A back end may keep them in their own format instead.
    quantized: Mapping[Weight, EncodedTensor] = field(default_factory=dict, repr=False)
    scheme: str | None = None  # its files' `quant_method`, or "gguf"
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)  # as in config.json
    locate: Callable[[Weight], StoredTensor | EncodedTensor] | None = field(
        default=None, repr=False
    )
    recipe: str | None = None  # as JSON, if bitsandbytes' values are made from the files' floats
    pooler: Pooler = field(default_factory=Pooler)
    head: Head = field(default=(), repr=False)  # of the pooler
    head_tensors: Tensors = field(default_factory=dict, repr=False)  # a classifier's, used or not
    vision: Vision | None = None  # `read` gives its tower's weights too
    # Why there is no `vision`, as the end of "this model reads no images: ".
    no_vision: str = NO_TOWER
    tower_files: tuple[str, ...] = ()  # of `weight_files`, which only the first image fetches
    # Gives its folder with these files too, from the same commit. A GGUF file has none.
    fetch: Fetch | None = field(default=None, repr=False, compare=False)

    def without_vision(self, reason: str) -> "Model":
        return replace(self, vision=None, no_vision=reason)

    def untied(self) -> "Model":
        return self.with_tied_head(False)

    def with_tied_head(self, is_tied: bool) -> "Model":
        spec = replace(self.spec, tied_head=is_tied)
        return replace(self, spec=spec, program=build_program(spec))
