"""Find the GGUF file that a model's name stands for, as llama.cpp and vLLM spell such names."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from multigraft.errors import ModelError
from multigraft.model.files.choose import ADAPTER_CONFIG, CONFIG
from multigraft.model.files.hub import Hub, expand_home, is_hub_id
from multigraft.model.gguf.container import SHARD, describe_non_model, shard_names
from multigraft.model.gguf.header import MAGIC, read_general

_TAGGED = re.compile(r"(.+):(\w[\w.+/-]{0,254})", re.ASCII | re.DOTALL)
_HUB_FILE = re.compile(r"([^/]+/[^/]+)/((?:[^/.][^/]*/)*[^/*]+\.gguf)", re.IGNORECASE)
_OTHER_WEIGHTS = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin")
_DRAFTER = re.compile(r"(^|/)(mtp|eagle3|dflash|dspark)-")
# A model's name may have these words too, so they only break a tie.
_COMPANION = re.compile(r"(?i)(?<![a-z])(lora|adapter)(?![a-z])|^(?!.*q\d).*imatrix")
_DEFAULT_TAGS = "Q4_K_M", "Q8_0"  # llama.cpp's
_MAX_SHOWN = 40


def find_gguf(source: str, hub: Hub, revision: str | None) -> Path | None:
    """The file, or any one of its shards. None means that `source` is no GGUF model.

    Files on the hub are fetched. Links are kept, since in the hub's cache only they have names.
    """
    name, tag = split_tag(source)
    path = Path(expand_home(name))
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a long name)
        return _in_folder(path.absolute(), tag)
    if os.path.lexists(path):
        if tag:
            raise ModelError(f"{name!r} is a file; pass it without {f':{tag}'!r}")
        return path.absolute() if is_gguf(path) else None
    if (match := _HUB_FILE.fullmatch(source)) and is_hub_id(match[1]):
        return _fetch(match[1], match[2], hub, revision)
    if is_hub_id(name) and ("/" in name or not _has_suffix(name)):
        return _on_hub(name, tag, hub, revision)
    return path.absolute() if _has_suffix(name) else None  # Opening it says that it is missing.


def split_tag(source: str) -> tuple[str, str]:
    """The parts of `name:Q4_K_M`. A path that exists is whole, whatever colons it has."""
    match = _TAGGED.fullmatch(source)
    return (
        (match[1], match[2]) if match and not os.path.lexists(expand_home(source)) else (source, "")
    )


def is_gguf(path: Path) -> bool:
    """Ollama's files are named by their digests, so a file without the suffix is looked into."""
    with suppress(OSError, ValueError):
        if not _has_suffix(path.name) and path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return _has_suffix(path.name)


def looks_like_gguf(word: str) -> bool:
    """Whether a word of a command line may name a GGUF model. The hub is not asked."""
    name, tag = split_tag(word)
    if os.path.isdir(name):  # noqa: PTH112 (Path's raises for a long name)
        return bool(tag) or any(_has_suffix(path.name) for path in Path(name).glob("*"))
    return is_gguf(Path(name)) or (bool(tag) and "/" in name and is_hub_id(name))


def _in_folder(folder: Path, tag: str) -> Path | None:
    try:
        names = [path.name for path in folder.iterdir()]
        if not tag and _has_other_format(names):
            return None
        if tag or not _models(names):  # A large release has a subfolder for each quantization.
            names += [path.relative_to(folder).as_posix() for path in folder.glob("*/*")]
    except OSError:
        return None  # Reading config.json then names the cause.
    if not (models := _models(names)) and not tag:
        return None
    models = _prefer(models, lambda name: _may_be_model(folder / name))
    models = _tagged(models, tag) if tag else _prefer(models, lambda n: not _DRAFTER.search(n))
    return folder / _only(str(folder), tag, models, names)


def _on_hub(repository: str, tag: str, hub: Hub, revision: str | None) -> Path | None:
    names = hub.names(repository, revision, lambda cached: not tag or bool(_choose(cached, tag)))
    if not tag and (_has_other_format(names) or not _choose(names, tag)):
        return None
    return _fetch(repository, _only(repository, tag, _choose(names, tag), names), hub, revision)


def _choose(names: Sequence[str], tag: str) -> list[str]:
    """Headers on the hub are not at hand, so the names must tell what each file is."""
    models = [name for name in _models(names) if "mmproj" not in name.lower()]
    if tag not in ("", "latest"):
        return _prefer(_tagged(models, tag), _is_plain)
    models = _prefer(models, _is_plain)
    return next(filter(None, (_tagged(models, each) for each in _DEFAULT_TAGS)), models)[:1]


def _is_plain(name: str) -> bool:
    return not _COMPANION.search(name) and not _DRAFTER.search(name)


def _fetch(repository: str, name: str, hub: Hub, revision: str | None) -> Path:
    shards = shard_names(name)
    folder = hub.folder(
        repository, revision, shards, lambda at: all((at / n).exists() for n in shards)
    )
    if not any((folder / shard).exists() for shard in shards):
        names = hub.names(repository, revision, lambda cached: False)
        raise ModelError(f"{repository} has no {name!r}; {_offer(_models(names))}")
    return folder / name


def _has_other_format(names: Sequence[str]) -> bool:
    """A config.json alone does not count, since many GGUF releases have one."""
    has_weights = any(map(_OTHER_WEIGHTS.fullmatch, names))
    return ADAPTER_CONFIG in names or (CONFIG in names and has_weights)


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _models(names: Sequence[str]) -> list[str]:
    """One name for each model: its whole file if there is one, or else its first shard."""
    found: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (bool(SHARD.search(name)), name)):
        if _has_suffix(name) and "/." not in f"/{name}":
            found.setdefault(SHARD.sub("", name), name)
    return sorted(found.values())


def _tagged(models: list[str], tag: str) -> list[str]:
    """The models that `tag` names, as a whole word of the path."""

    def stem(name: str) -> str:
        return SHARD.sub("", name).lower().removesuffix(".gguf")

    word = re.escape(stem(tag))
    models = [n for n in models if re.search(rf"(?<![a-z\d]){word}(?!\w)", stem(n))]
    models = _prefer(models, lambda name: not _DRAFTER.search(name))
    # In llama-f16.Q8_0.gguf only the last tag is the file's, and UD-Q4_K_M is not Q4_K_M.
    models = _prefer(models, lambda name: stem(name).endswith(stem(tag)))
    return _prefer(models, lambda name: f"ud-{stem(tag)}" not in stem(name))


def _prefer(names: list[str], is_better: Callable[[str], bool]) -> list[str]:
    return [*filter(is_better, names)] or names


def _may_be_model(path: Path) -> bool:
    """A damaged file counts, so that it is reported and no other is served in its place."""
    with suppress(OSError, ModelError):
        if path.is_file():
            with path.open("rb") as file:
                return not describe_non_model(read_general(file, ModelError))
    return True


def _only(where: str, tag: str, chosen: list[str], names: Sequence[str]) -> str:
    if len(chosen) == 1:
        return chosen[0]
    which = f" for {tag!r}" if tag else ""
    if chosen:
        raise ModelError(f"{where} has {len(chosen)} GGUF models{which}; {_offer(chosen)}")
    raise ModelError(f"{where} has no GGUF model{which}; {_offer(_models(names))}")


def _offer(models: list[str]) -> str:
    if not models:
        return "it has no .gguf file"
    shown = ", ".join(map(repr, models[:_MAX_SHOWN])) + (" and more" if models[_MAX_SHOWN:] else "")
    return f"add a colon and a quantization, or a slash and one of these: {shown}"
