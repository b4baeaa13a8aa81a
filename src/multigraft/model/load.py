"""Open a model: everything about it but the values of its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.checkpoint import INDEX_FILE, Checkpoint, weight_files
from multigraft.model.config import read_config
from multigraft.model.hub import Hub
from multigraft.model.json_file import read_json
from multigraft.model.ops import Program, Weight
from multigraft.model.program import build_program, weights
from multigraft.model.spec import Spec

_CONFIG, _GENERATION = "config.json", "generation_config.json"

# The keys of generation_config.json that vLLM takes, and their names in SamplingParams.
_DEFAULTS = {
    "max_new_tokens": "max_tokens",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}


@dataclass(frozen=True)
class Model:
    name: str
    spec: Spec
    program: Program = field(repr=False)
    read: Callable[[Weight], NDArray[Any]] = field(repr=False)
    eos_token_ids: frozenset[int]
    generation_defaults: Mapping[str, Any]  # keyword arguments of SamplingParams


def open_model(source: str, hub: Hub, revision: str | None, max_model_len: int | None) -> Model:
    """Check the config, then fetch the weights and check their headers."""
    folder = hub.folder(source, revision, [_CONFIG, _GENERATION, INDEX_FILE])
    spec, eos = read_config(folder / _CONFIG, max_model_len)
    path = folder / _GENERATION
    generation = read_json(path, ModelError) if path.exists() else {}
    ends = _token_ids(eos, folder / _CONFIG) | _token_ids(generation.get("eos_token_id"), path)
    defaults = _generation_defaults(generation, path)

    # A snapshot's folder is named for its commit, so the weights are those of this config.
    folder = hub.folder(source, folder.name, [_CONFIG, *weight_files(folder)])
    checkpoint = Checkpoint(folder, spec)
    if all(checkpoint.holds(f"{name}.weight") for name in (spec.names.embed, spec.names.head)):
        spec = replace(spec, tied_head=False)  # as in transformers, a stored head wins
    program = build_program(spec)
    for weight in sorted(weights(program), key=lambda weight: weight.name):
        checkpoint.locate(weight)
    ends = frozenset(token for token in ends if 0 <= token < spec.vocab_size)
    return Model(source, spec, program, checkpoint.read, ends, defaults)


def _token_ids(value: Any, path: Path) -> frozenset[int]:
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise ModelError(f"{path}: eos_token_id is {value!r}; expected one or more integers")
    return frozenset(tokens)


def _generation_defaults(generation: Mapping[str, Any], path: Path) -> dict[str, Any]:
    given = {key: generation[key] for key in _DEFAULTS if generation.get(key) is not None}
    for key, value in given.items():
        if type(value) not in (int, float):
            raise ModelError(f"{path}: {key} is {value!r}; expected a number")
    return {_DEFAULTS[key]: value for key, value in given.items()}
