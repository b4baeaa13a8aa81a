"""Check and read an adapter's folder, at one version of its files.

A LoRA in GGUF form needs no folder, so here `folder` may also be that file.
"""

import os
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from multigraft.core.adapter import Adapter, AdapterRef, TextFiles
from multigraft.errors import AdapterError
from multigraft.lora.peft.config import PeftConfig, parse_peft_config
from multigraft.lora.peft.plan import AdapterPlan, AdapterReader, WeightsSummary, errors_about
from multigraft.lora.source.classifier import ReadFile
from multigraft.lora.source.gguf import has_gguf_name, lora_files, may_be_lora, read_gguf_config
from multigraft.lora.source.image_settings import with_image_settings
from multigraft.lora.source.pooling import Pooling, pooling_of
from multigraft.lora.source.pooling_files import read_file
from multigraft.lora.source.text_files import joint_digest, text_in, with_text
from multigraft.lora.source.version import (
    CONFIG_FILE,
    Version,
    present_version,
    settled_version,
    stamp_of,
    unless_changed,
)
from multigraft.lora.source.weights import WEIGHTS_FILES, open_weights
from multigraft.lora.trainers.config import as_peft_config
from multigraft.model.files.json_file import read_json
from multigraft.model.pooling.pooler import Pooler

_MAX_CONFIG_BYTES = 2**22


class CheckedAdapter(NamedTuple):
    ref: AdapterRef
    base: str | None  # the model that the adapter records
    revision: str | None = None  # of that model


class Inspection(NamedTuple):
    checked: CheckedAdapter
    plan: AdapterPlan
    summary: WeightsSummary
    num_bytes: int  # of the weights' file
    text_digest: str  # of all that decides generated text, so without its pooler


def is_adapter(folder: Path) -> bool:
    """Whether the folder is meant as an adapter. A missing file is an error on use."""
    if any(os.path.lexists(folder / name) for name in (CONFIG_FILE, *WEIGHTS_FILES)):
        return True
    try:
        return len(lora_files(folder, os.listdir(folder))) == 1  # noqa: PTH208
    except OSError:
        return has_gguf_name(folder.name) and may_be_lora(folder)


def check_folder(
    reader: AdapterReader, folder: Path, known: CheckedAdapter | None
) -> CheckedAdapter:
    """Check the folder once no save is under way. `known` is the version that was there before."""
    version = settled_version(folder, known.ref.version if known else None)
    return unless_changed(folder, version, partial(_check, reader, folder, version))


def inspect_folder(reader: AdapterReader, folder: Path) -> Inspection:
    """Read all of the adapter. The base's weights are read only to compare with them."""

    def inspect() -> Inspection:
        checked, peft_config = _check(reader, folder, version), _peft_config(folder, version)
        with open_weights(folder / version.weights.name, version.is_gguf) as (infos, values):
            summary = reader.inspect(plan := reader.plan(peft_config, infos), values())
        pooling = _pooling(reader, folder, version, plan, checked.ref.text)
        text_digest = joint_digest(summary.digest, text := checked.ref.text)
        summary = summary._replace(digest=joint_digest(pooling.digest(summary.digest), text))
        return Inspection(checked, plan, summary, version.weights.size, text_digest)

    version = settled_version(folder)
    return unless_changed(folder, version, inspect)


def folder_digest(reader: AdapterReader, ref: AdapterRef, version: Version) -> str:
    folder = Path(ref.source)

    def digest() -> str:
        peft_config = _peft_config(folder, version)
        with open_weights(folder / version.weights.name, version.is_gguf) as (infos, values):
            of_weights = reader.digest(plan := reader.plan(peft_config, infos), values())
        pooling = _pooling(reader, folder, version, plan, ref.text)
        return joint_digest(pooling.digest(of_weights), ref.text)

    return unless_changed(folder, version, digest)


def folder_pooler(reader: AdapterReader, folder: Path, version: Version) -> Pooler | None:
    """Without the pad token of the folder's tokenizer, which is not read."""
    with open_weights(folder / version.weights.name, version.is_gguf) as (infos, _):
        plan = reader.plan(_peft_config(folder, version), infos)
    return _pooling(reader, folder, version, plan, None).pooler


def planned_ref(
    source: str, version: Hashable, plan: AdapterPlan, read: Callable[[], Adapter]
) -> AdapterRef:
    return AdapterRef(
        *(source, version, plan.num_values, read, plan.vocab_size, plan.features, plan.blends),
        last_trained_token=plan.last_trained_token,
        invocation=plan.invocation,
        no_images=plan.tower.refusal,
        tower_structure=plan.tower_structure,
        tower_blends=plan.tower.blends,
    )


def read_config(folder: Path) -> dict[str, Any]:
    """The config under PEFT's names, whichever trainer wrote it. GGUF gives only the base."""
    if not os.path.lexists(folder / CONFIG_FILE) and (version := present_version(folder)).is_gguf:
        return {"base_model_name_or_path": _peft_config(folder, version).base_model_name_or_path}
    stamp_of(folder, CONFIG_FILE)  # This call gives the best error for a missing config.
    config = read_json(folder / CONFIG_FILE, AdapterError, _MAX_CONFIG_BYTES)
    with errors_about(folder / CONFIG_FILE):
        return as_peft_config(config)


def _check(reader: AdapterReader, folder: Path, version: Version) -> CheckedAdapter:
    peft_config = _peft_config(folder, version)
    with open_weights(folder / version.weights.name, version.is_gguf) as (infos, _):
        plan = reader.plan(peft_config, infos)
    text = text_in(folder, [stamp.name for stamp in version.text]) if version.weights.name else None
    pooling = _pooling(reader, folder, version, plan, text)
    # A read makes the plan again. That takes a millisecond, and keeps a thousand refs small.
    read = partial(_read, reader, folder, version, text, pooling.pooler)
    ref = planned_ref(str(folder), version, plan, partial(unless_changed, folder, version, read))
    ref = pooling.ref(with_text(ref, text))
    if reader.model.vision:
        ref = with_image_settings(ref, _file_reader(folder, version))
    return CheckedAdapter(ref, peft_config.base_model_name_or_path, peft_config.revision)


def _read(
    reader: AdapterReader,
    folder: Path,
    version: Version,
    text: TextFiles | None,
    checked: Pooler | None,
) -> Adapter:
    peft_config = _peft_config(folder, version)
    with open_weights(folder / version.weights.name, version.is_gguf) as (infos, values):
        adapter = reader.read(plan := reader.plan(peft_config, infos), values())
    if not checked or checked.refusal:
        return adapter
    pooling = _pooling(reader, folder, version, plan, text)
    if pooling.pooler and pooling.pooler.refusal:  # Its requests count on the head.
        raise AdapterError(f"{folder}: {pooling.pooler.refusal}")
    return pooling.adapter(adapter)


def _pooling(
    reader: AdapterReader, folder: Path, version: Version, plan: AdapterPlan, text: TextFiles | None
) -> Pooling:
    with errors_about(folder):
        return pooling_of(reader.model, plan, _file_reader(folder, version), text)


def _file_reader(folder: Path, version: Version) -> ReadFile:
    return partial(read_file, folder, {stamp.name for stamp in version.others})


def _peft_config(folder: Path, version: Version) -> PeftConfig:
    if version.is_gguf:
        return read_gguf_config(folder / version.config.name)
    config = read_config(folder)
    with errors_about(folder / CONFIG_FILE):
        return parse_peft_config(config, folder)
