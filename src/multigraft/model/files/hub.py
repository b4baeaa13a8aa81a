"""Find a model's or an adapter's files, in a local folder or on the Hugging Face hub."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from multigraft.errors import ModelError

if TYPE_CHECKING:
    from multigraft.model.files.repository import Repository

TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "qwen.tiktoken",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
_VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "qwen.tiktoken"
_TEKKEN = "tekken.json"  # Mistral's is large, and most releases also have a tokenizer.json.
_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def expand_home(source: str) -> str:
    try:
        return os.path.expanduser(source)  # noqa: PTH111 (Path's raises for an unknown user)
    except ValueError:  # No user can have that name.
        return source


def is_hub_id(source: str) -> bool:
    """Whether the hub may be asked for `source`. A mistyped path must not fetch a stranger's."""
    owner, slash, _ = source.partition("/")
    return bool(_HUB_ID.fullmatch(source)) and not (slash and Path(owner).is_dir())


@dataclass(frozen=True)
class Hub:
    """Pins each repository to the first commit found, so a model and its tokenizer match."""

    download_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    fresh: bool = False  # If the hub fails, a cached copy that may be stale is not used.
    _repositories: "dict[tuple[str, str | None], Repository]" = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def folder(
        self,
        source: str,
        revision: str | None,
        patterns: Sequence[str],
        suffices: Callable[[Path], bool] | None = None,
    ) -> Path:
        """A local folder as it is, or a folder with the hub repository's files that match.

        If the hub fails, a cached folder that `suffices` is used: by default, one that has the
        first pattern's file.
        """
        path = expand_home(source)
        if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a long name)
            return Path(path).absolute()
        if os.path.exists(path):  # noqa: PTH110
            is_archive = path.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz"))
            advice = (
                "unpack it and pass the folder" if is_archive else "pass the folder that holds it"
            )
            raise ModelError(f"{source!r} is a file; {advice}")
        if not is_hub_id(source):
            raise ModelError(f"{source!r} is not a folder; pass a folder or a hub id (owner/name)")
        suffices = suffices or holds_any(patterns[:1])
        return self._repository(source, revision).fetch(patterns, suffices)

    def fetcher(self, source: str, revision: str | None) -> Callable[[Sequence[str]], Path]:
        """`folder` for later, when a relative path might name another folder, or a repository."""
        if os.path.isdir(expand_home(source)):  # noqa: PTH112
            return partial(_same_folder, self.folder(source, revision, []))
        return partial(self.folder, source, revision)

    def names(
        self, repository: str, revision: str | None, suffice: Callable[[list[str]], bool]
    ) -> list[str]:
        """The paths of a repository's files. If the hub fails, cached ones that `suffice`."""
        return self._repository(repository, revision).names(suffice)

    def has(self, source: str, revision: str | None, name: str) -> bool | None:
        """Whether `source` has a file that `folder` did not give. None if the hub cannot say."""
        repository = self._repositories.get((source, revision))
        return repository.has(name) if repository else False

    def tokenizer_folder(self, source: str, revision: str | None) -> Path:
        # The template for tools is also named, since a wildcard needs the hub's listing.
        templates = (f"additional_chat_templates/{name}.jinja" for name in ("tool_use", "*"))
        configs = "config.json", "processor_config.json"  # The latter may hold the chat template.
        patterns = (*_VOCABULARY_FILES, *TOKENIZER_FILES, *configs, *templates)
        suffices = holds_any([*_VOCABULARY_FILES, _TEKKEN])
        folder = self.folder(source, revision, [*dict.fromkeys(patterns)], suffices)
        return folder if suffices(folder) else self.folder(source, revision, [_TEKKEN])

    def _repository(self, source: str, revision: str | None) -> "Repository":
        if os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true"):
            raise ModelError(
                f"VLLM_USE_MODELSCOPE is set, and ModelScope is not supported; download {source!r} "
                "and pass its folder, or unset the variable to use the Hugging Face hub"
            )
        from multigraft.model.files.repository import (
            Repository,  # huggingface_hub is slow to import.
        )

        if (key := (source, revision)) not in self._repositories:
            self._repositories[key] = Repository(*key, self.download_dir, self.token, self.fresh)
        return self._repositories[key]


def _same_folder(folder: Path, _: Sequence[str]) -> Path:
    return folder


def holds_any(names: Sequence[str]) -> Callable[[Path], bool]:
    return lambda folder: any((folder / name).exists() for name in names)
