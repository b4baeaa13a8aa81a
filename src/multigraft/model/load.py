"""Open a model: everything about it but the values of its weights."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.checkpoint import Checkpoint
from multigraft.model.config import parse_config
from multigraft.model.damage import describe_renaming
from multigraft.model.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION,
    Fetch,
    fetch_weights,
    has_weights,
    refuse_adapter,
)
from multigraft.model.generation import generation_defaults
from multigraft.model.gguf.container import describe_non_model, open_gguf
from multigraft.model.gguf.model import read_model
from multigraft.model.gguf.source import find_gguf
from multigraft.model.gguf.views import Gathered
from multigraft.model.hub import Hub, holds_any
from multigraft.model.json_file import read_json
from multigraft.model.operands import Weight
from multigraft.model.ops import Program
from multigraft.model.overrides import Settings, overridden
from multigraft.model.pooling.cached import fetch_sentence_files
from multigraft.model.pooling.checkpoints import describe, head_tensors, is_trunk, read_head
from multigraft.model.pooling.pooler import Head, Pooler
from multigraft.model.pooling.sentence_files import MODULES
from multigraft.model.program import build_program, check_sizes, weights
from multigraft.model.quantized.schemes import (
    OWN_FILES,
    Found,
    decode,
    find_scheme,
    find_scheme_beside,
)
from multigraft.model.quantized.tensor import EncodedTensor, Tensors
from multigraft.model.spec import Spec
from multigraft.model.stored import StoredTensor
from multigraft.model.vision.checkpoint import TowerCheckpoint, WholeCheckpoint
from multigraft.model.vision.tower import NO_TOWER, Vision

logger = logging.getLogger("multigraft")

# transformers 4 could write all its defaults into config.json. These two defaults differ from ours.
_UNCHOSEN = ("do_sample", False), ("top_k", 50)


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


def open_model(
    source: str,
    hub: Hub,
    revision: str | None,
    max_model_len: int | None,
    config_file: Path | None = None,
    overrides: Settings | None = None,
    pools: bool = False,
) -> Model:
    """Check the config, then fetch the weights and check their headers.

    `config_file` is read in place of the model's own config, and `overrides` replace its keys.
    With `pools`, the model will write no text, and so needs no LM head.
    """
    if path := find_gguf(source, hub, revision):
        return _open_gguf(source, path, max_model_len, config_file, overrides or {})
    fetch = partial(hub.folder, source, revision, suffices=has_weights)
    has = partial(hub.has, source, revision)
    folder, model = _outline(source, fetch, has, max_model_len, config_file, overrides or {})
    if pools and model.pooler.refusal:
        raise ModelError(f"{source}: {model.pooler.refusal}")
    named = find_scheme(model.settings, config_file or folder / CONFIG)

    def scheme_of(names: Mapping[str, object]) -> Found | None:
        return named or find_scheme_beside(names, folder, fetch)

    file_format = fetch_weights(source, folder, fetch, scheme_of)
    scheme = scheme_of(stored := file_format.tensors(folder))
    tensors = decode(stored, scheme, folder)
    checkpoint = Checkpoint(folder, tensors, model.spec, model.program)
    if model.spec.tied_head and checkpoint.has_own_head():
        model = model.untied()  # as in transformers
    elif not model.spec.tied_head and checkpoint.lacks_head and _is_pooling(model, folder, pools):
        # The head never runs, and a tied one takes no memory.
        model = replace(model.with_tied_head(True), pooler=replace(model.pooler, generates=False))
    checkpoint.check(weights(model.program))
    model = _with_head(replace(model, head_tensors=head_tensors(tensors)), folder)
    files, quantized = file_format.files(folder), checkpoint.quantized(weights(model.program))
    if scheme and not named:
        files += [name for name in OWN_FILES if (folder / name).exists()]
    model = replace(model, scheme=scheme[0] if scheme else None, locate=checkpoint.locate)
    model = replace(model, read=checkpoint.read, weight_files=tuple(files), quantized=quantized)
    model = replace(model, fetch=hub.fetcher(source, revision))
    if not (model.vision and model.fetch):
        return model
    tower = TowerCheckpoint(model.vision, folder, file_format, stored, scheme, model.fetch)
    if tower.is_absent:
        return model.without_vision("its files hold no weights of its vision tower")
    whole = WholeCheckpoint(checkpoint, tower)
    return replace(model, read=whole.read, locate=whole.locate, tower_files=tuple(tower.own_shards))


def outline_model(
    source: str,
    hub: Hub,
    revision: str | None,
    max_model_len: int | None,
    config_file: Path | None = None,
    overrides: Settings | None = None,
) -> Model:
    """Open a model from its config alone. No weights are fetched, and none can be read.

    A GGUF file is the exception, since its config and its weights are one download.
    """
    if path := find_gguf(source, hub, revision):
        return _open_gguf(source, path, max_model_len, config_file, overrides or {})
    fetch = partial(hub.folder, source, revision, suffices=holds_any([CONFIG]))
    has = partial(hub.has, source, revision)
    return _outline(source, fetch, has, max_model_len, config_file, overrides or {})[1]


def _is_pooling(model: Model, folder: Path, pools: bool) -> bool:
    """Whether anything says that the LM head was left out on purpose."""
    if model.pooler.reads_lm_head:
        return False
    is_described = (folder / MODULES).exists() or not model.pooler.generates
    return pools or is_described or is_trunk(model.settings)


def _with_head(model: Model, folder: Path) -> Model:
    pooler = model.pooler
    if pooler.kind == "embed" or pooler.reads_lm_head or model.head:
        return model
    try:
        head = read_head(model.head_tensors, model.spec.hidden_size, pooler.width)
    except ModelError as error:
        raise ModelError(f"{folder}: {error}") from error
    return replace(model, head=head)


def _open_gguf(
    source: str,
    path: Path,
    max_model_len: int | None,
    config_file: Path | None,
    overrides: Settings,
) -> Model:
    file = open_gguf(path)
    if other := describe_non_model(file.metadata):
        raise ModelError(f"{file.path} {other}")
    config = read_json(config_file, ModelError) if config_file else None
    found = read_model(file, max_model_len, config, overrides)
    checkpoint = Checkpoint(file.path, found.tensors, found.spec, found.program)
    mixed = (
        n for n, each in found.tensors.items() if isinstance(each, Gathered) and each.is_rounded
    )
    _log_gguf(file.path, file.rare_types, tuple(mixed))
    named, _ = describe(source, found.settings, found.spec, None)
    pooler, head = (named, ()) if named.reads_lm_head else (found.pooler, found.head)
    return Model(
        *(source, found.spec, found.program, checkpoint.read, found.eos_token_ids),
        generation_defaults(found.generation, file.path),
        weight_files=tuple(each.name for each in file.files),
        quantized=checkpoint.quantized(weights(found.program)),
        scheme="gguf",
        settings=found.settings | {"general.name": file.name},
        locate=checkpoint.locate,
        pooler=pooler,
        head=head,
        no_vision="a GGUF file holds no vision tower, and mmproj files are not read; if the model "
        "has a tower, use its safetensors",
    )


@cache  # A batch job opens its model more than once.
def _log_gguf(path: Path, rare_types: tuple[str, ...], mixed: tuple[str, ...]) -> None:
    logger.info("The model is %r.", path.name)
    if rare_types:
        logger.warning(
            "%r has tensors in %s, which the gguf package decodes. They are held in 8 bits "
            "unless dtype is float32, so a file in Q4_K_M would be faster and take less memory.",
            path.name,
            ", ".join(rare_types),
        )
    if mixed:
        logger.warning(
            "%r splits %d of its matrices, such as %s, into types that no one format holds. They "
            "are rounded to 8 bits unless dtype is float32.",
            *(path.name, len(mixed), mixed[0]),
        )


def _outline(
    source: str,
    fetch: Fetch,
    has: Callable[[str], bool | None],
    max_model_len: int | None,
    config_file: Path | None,
    overrides: Settings,
) -> tuple[Path, Model]:
    def read(weight: Weight) -> NDArray[Any]:
        raise ModelError(f"{weight.name} is not at hand: {source} was opened without its weights")

    folder = fetch([CONFIG, GENERATION, ADAPTER_CONFIG])
    refuse_adapter(folder, fetch)
    settings = read_json(config_file := config_file or folder / CONFIG, ModelError)
    settings = overridden(settings, overrides)
    label = f"{config_file} with hf_overrides" if overrides else config_file
    spec, eos = parse_config(settings, label, max_model_len)
    find_scheme(settings, config_file)
    generation, path = _read_generation(folder)
    ends = token_ids(eos, folder / CONFIG) | token_ids(generation.get("eos_token_id"), path)
    ends = frozenset(token for token in ends if 0 <= token < spec.vocab_size)
    defaults = generation_defaults(generation, path)
    program = build_program(spec)
    check_sizes(program, folder / CONFIG)
    try:
        fetch_all = partial(fetch_sentence_files, source, settings, fetch, has)
        pooler, head = describe(source, settings, spec, fetch_all)
    except ModelError as error:
        raise ModelError(f"{folder}: {error}") from error
    model = Model(source, spec, program, read, ends, defaults, settings=settings)
    model = replace(model, vision=spec.vision, no_vision=spec.no_vision)
    return folder, replace(model, pooler=pooler, head=head)


def _read_generation(folder: Path) -> tuple[dict[str, Any], Path]:
    """Without generation_config.json, transformers takes the same keys from config.json."""
    if os.path.lexists(path := folder / GENERATION) or describe_renaming(folder, GENERATION):
        return read_json(path, ModelError), path
    settings = read_json(path := folder / CONFIG, ModelError)
    return {key: value for key, value in settings.items() if (key, value) not in _UNCHOSEN}, path


def token_ids(value: Any, path: Path) -> frozenset[int]:
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise ModelError(f"{path}: eos_token_id is {value!r}; expected one or more integers")
    return frozenset(tokens)
