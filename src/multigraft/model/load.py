"""Open a model: everything about it but the values of its weights."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.checkpoint import Checkpoint
from multigraft.model.config import parse_config
from multigraft.model.files.choose import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION,
    Fetch,
    fetch_weights,
    has_weights,
    refuse_adapter,
)
from multigraft.model.files.damage import describe_renaming
from multigraft.model.files.hub import Hub, holds_any
from multigraft.model.files.json_file import read_json
from multigraft.model.generation import generation_defaults
from multigraft.model.gguf.load import open_gguf_model
from multigraft.model.gguf.source import find_gguf
from multigraft.model.model import Model
from multigraft.model.operands import Weight
from multigraft.model.overrides import Settings, overridden
from multigraft.model.pooling.cached import fetch_sentence_files
from multigraft.model.pooling.checkpoints import describe, head_tensors, is_trunk, read_head
from multigraft.model.pooling.sentence_files import MODULES
from multigraft.model.program import build_program, check_sizes, weights
from multigraft.model.quantized.schemes import (
    OWN_FILES,
    Found,
    decode,
    find_scheme,
    find_scheme_beside,
)
from multigraft.model.vision.checkpoint import TowerCheckpoint, WholeCheckpoint

# transformers 4 could write all its defaults into config.json. These two defaults differ from ours.
_UNCHOSEN = ("do_sample", False), ("top_k", 50)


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
        return open_gguf_model(source, path, max_model_len, config_file, overrides or {})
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
        return open_gguf_model(source, path, max_model_len, config_file, overrides or {})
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
