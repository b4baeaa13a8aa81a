"""Choose the files that hold a model's weights, and fetch no others."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from multigraft.errors import ModelError
from multigraft.model.checkpoint import PICKLED, SAFETENSORS, CheckpointFormat
from multigraft.model.files.damage import describe_renaming
from multigraft.model.files.hub import expand_home
from multigraft.model.files.json_file import read_json
from multigraft.model.quantized.old_names import find_old_format

CONFIG, GENERATION = "config.json", "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"

Fetch = Callable[[Sequence[str]], Path]


def refuse_adapter(folder: Path, fetch: Fetch) -> None:
    """A merge often leaves the adapter's config behind, which alone changes nothing."""
    if not (folder / ADAPTER_CONFIG).exists():
        return
    if not os.path.lexists(folder / CONFIG):
        raise ModelError(f"{folder} is an adapter; pass its base model as the model")
    for name in _ADAPTER_WEIGHTS:
        if os.path.lexists(fetch([name]) / name):
            raise ModelError(
                f"{folder} is an adapter, or a model with one beside it ({ADAPTER_CONFIG} and "
                f"{name}), which transformers would apply; pass a copy of the base model without "
                "those two files, and pass them as an adapter unless they are already merged"
            )


def has_weights(folder: Path) -> bool:
    """Whether a cached copy can stand in for the hub."""
    with suppress(ModelError):
        if any(file_format.is_whole(folder) for file_format in _formats(folder)):
            return True
        return bool((old := find_old_format(folder)) and old.is_whole(folder))
    return False


def fetch_weights(
    source: str, folder: Path, fetch: Fetch, check_names: Callable[[dict[str, str]], object]
) -> CheckpointFormat:
    """The first format of which the folder or the repository has any weights."""
    formats, needs_torch = _formats(folder), False
    for file_format in formats:
        if needs_torch := file_format is PICKLED and not find_spec("torch"):
            break
        # As in transformers, one file comes before shards, which an older upload may have left.
        if file_format.index and not (fetch([file_format.single]) / file_format.single).exists():
            fetch([file_format.index])
        check_names(file_format.weight_map(folder))
        fetch(file_format.files(folder))
        if file_format.is_in(folder):
            return file_format
    if old := find_old_format(folder, fetch):
        return old
    raise ModelError(_describe_lack(source, folder, formats[0], needs_torch))


def _formats(folder: Path) -> tuple[CheckpointFormat, ...]:
    name = read_json(folder / CONFIG, ModelError).get("transformers_weights")
    if name is None:
        return SAFETENSORS, PICKLED
    if isinstance(name, str) and name.isprintable() and Path(name).name == name:
        if name.endswith(".safetensors"):
            return (replace(SAFETENSORS, single=name, index=""),)
        if name.endswith(".safetensors.index.json"):
            return (replace(SAFETENSORS, single=name.removesuffix(".index.json"), index=name),)
    raise ModelError(
        f"{folder / CONFIG}: transformers_weights is {name!r}; expected the name of a "
        ".safetensors file or of its index, in the same folder"
    )


def _describe_lack(
    source: str, folder: Path, file_format: CheckpointFormat, needs_torch: bool
) -> str:
    file = file_format.files(folder)[0]
    problem = f"{source} has no {file}"
    if not os.path.isdir(expand_home(source)):  # noqa: PTH112 (Path's may raise)
        problem += " (or offline mode is on, and the cached copy is incomplete)"
    if advice := describe_renaming(folder, file) or describe_renaming(folder, file_format.index):
        return f"{problem}; {advice}"
    without_torch = f"{problem}, and .bin files need PyTorch; run pip install 'multigraft[torch]'"
    if needs_torch and PICKLED.is_in(folder):
        return without_torch
    if file != file_format.single or file_format is not SAFETENSORS:
        namer = file_format.index if file != file_format.single else CONFIG
        return f"{problem}, which {namer} names; download it"
    if any(folder.glob("model-*-of-*.safetensors")):
        return f"{source} has shards and no {file_format.index}; download it too"
    if needs_torch:  # A repository's .bin file has then not been fetched.
        return without_torch
    return (
        f"{problem} or {file_format.index}, and no {PICKLED.files(folder)[0]} or GGUF file; "
        "other formats are not read, so use a release saved by transformers' save_pretrained"
    )
