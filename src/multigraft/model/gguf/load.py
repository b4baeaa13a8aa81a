"""Open a model from a GGUF file."""

import logging
from functools import cache
from pathlib import Path

from multigraft.errors import ModelError
from multigraft.model.checkpoint import Checkpoint
from multigraft.model.files.json_file import read_json
from multigraft.model.generation import generation_defaults
from multigraft.model.gguf.container import describe_non_model, open_gguf
from multigraft.model.gguf.model import read_model
from multigraft.model.gguf.views import Gathered
from multigraft.model.model import Model
from multigraft.model.overrides import Settings
from multigraft.model.pooling.checkpoints import describe
from multigraft.model.program import weights

logger = logging.getLogger("multigraft")


def open_gguf_model(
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
