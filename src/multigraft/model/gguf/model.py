"""Read a GGUF file as the transformers model that it was made from."""

import reprlib
from dataclasses import dataclass, replace
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.causality import bidirectional, refuse_encoder
from multigraft.model.config import parse_config
from multigraft.model.gguf.container import GgufFile
from multigraft.model.gguf.generation import end_tokens, generation_config
from multigraft.model.gguf.keys import Keys
from multigraft.model.gguf.places import gguf_places, is_of
from multigraft.model.gguf.pooling import HEAD, read_pooler
from multigraft.model.gguf.rope import with_divisors
from multigraft.model.gguf.settings import SETTINGS
from multigraft.model.gguf.tensors import compare_head, undo_conversion
from multigraft.model.gguf.views import Tensor
from multigraft.model.ops import Program
from multigraft.model.overrides import ROPE_KEYS, Settings, overridden
from multigraft.model.pooling.pooler import Head, Pooler
from multigraft.model.program import build_program, check_sizes
from multigraft.model.spec import Spec


@dataclass(frozen=True)
class GgufModel:
    settings: dict[str, Any]  # as in config.json, without what `rope_freqs` holds
    spec: Spec
    program: Program
    tensors: dict[str, Tensor]  # by transformers' names: all that the program needs, and no other
    eos_token_ids: frozenset[int]
    generation: dict[str, Any]  # as in generation_config.json
    pooler: Pooler
    head: Head


def read_model(
    file: GgufFile,
    max_model_len: int | None,
    config: dict[str, Any] | None = None,
    overrides: Settings | None = None,
) -> GgufModel:
    """Refuse a key or a tensor that would be ignored. `config` replaces the file's settings."""
    try:
        return _read(file, max_model_len, config, overrides or {})
    except ModelError as error:
        raise ModelError(f"{file.path}: {str(error).removeprefix(f'{file.path}: ')}") from error


def _read(
    file: GgufFile, max_model_len: int | None, config: dict[str, Any] | None, overrides: Settings
) -> GgufModel:
    architecture = file.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in SETTINGS:
        refuse_encoder("general.architecture", architecture)
        raise ModelError(
            f"general.architecture {reprlib.repr(architecture)} is not supported; these are: "
            f"{', '.join(SETTINGS)}"
        )
    keys = Keys(file, architecture)
    if file.metadata.get(key := f"{architecture}.attention.causal") is False:
        raise bidirectional(f"{key} is False")
    tensors = {name: each for name, each in file.tensors.items() if not name.startswith(HEAD)}
    settings = SETTINGS[architecture](keys)
    pooler, head = read_pooler(keys)
    keys.refuse_unread()
    is_tied, is_copy = compare_head(tensors.get("token_embd.weight"), tensors.get("output.weight"))
    if is_tied and not is_copy:
        tensors.pop("output.weight", None)
    settings = overridden(settings if config is None else config, overrides)
    settings["tie_word_embeddings"] = is_tied
    spec, _ = parse_config(settings, file.path, max_model_len)
    if not is_of(architecture, spec):
        raise ModelError(f"its architecture is {architecture}, and not {spec.model_type}")
    if config is None:
        divided = with_divisors(spec, keys, in_windows=architecture not in ("gemma4", "lfm3"))
        if divided != spec and overrides.keys() & ROPE_KEYS:
            raise ModelError(
                "its rope scaling is a tensor, which hf_overrides cannot change; also give the "
                "original model as hf_config_path"
            )
        spec = divided
    spec = replace(spec, tied_head=is_tied, has_head_copy=is_copy)
    check_sizes(program := build_program(spec), "its metadata")
    places = gguf_places(architecture, spec, program)
    skipped = range(len(keys.layers), keys.count("block_count"))
    return GgufModel(
        settings,
        spec,
        program,
        undo_conversion(tensors, places, architecture, spec, skipped),
        end_tokens(file.metadata, spec.vocab_size),
        generation_config(file.metadata),
        pooler,
        head,
    )
