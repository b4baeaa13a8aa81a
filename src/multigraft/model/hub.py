"""Find a model's or an adapter's files, in a local folder or on the Hugging Face hub."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from multigraft.errors import ModelError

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
_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def is_hub_id(source: str) -> bool:
    """Whether the hub may be asked for `source`. A mistyped path must not fetch a stranger's."""
    owner, slash, _ = source.partition("/")
    return bool(_HUB_ID.fullmatch(source)) and not (slash and Path(owner).is_dir())


@dataclass(frozen=True)
class Hub:
    download_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    def folder(self, source: str, revision: str | None, patterns: Iterable[str]) -> Path:
        """A local folder as it is, or a folder with the hub repository's files that match."""
        path = os.path.expanduser(source)  # noqa: PTH111 (Path's raises for an unknown user)
        if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a long name)
            return Path(path).absolute()
        if os.path.exists(path):  # noqa: PTH110
            raise ModelError(f"{source!r} is a file; pass the folder that holds it")
        if not is_hub_id(source):
            raise ModelError(f"{source!r} is not a folder; pass a folder or a hub id (owner/name)")
        if os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true"):
            raise ModelError(
                f"VLLM_USE_MODELSCOPE is set, and ModelScope is not supported; download {source!r} "
                "and pass its folder, or unset the variable to use the Hugging Face hub"
            )
        return self._download(source, revision, list(patterns))

    def tokenizer_folder(self, source: str, revision: str | None) -> Path:
        extras = ("config.json", "additional_chat_templates/*.jinja")
        return self.folder(source, revision, TOKENIZER_FILES + extras)

    def _download(self, source: str, revision: str | None, patterns: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(
                snapshot_download(
                    source,
                    revision=revision,
                    allow_patterns=patterns,
                    cache_dir=self.download_dir,
                    token=self.token,
                    tqdm_class=_LateBar,
                )
            )
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{source!r} is gated; accept its terms at https://huggingface.co/{source}, "
                "then set HF_TOKEN or pass hf_token"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(
                f"{source!r} has no revision {revision!r}; pass a branch, a tag or a commit"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelError(
                f"{source!r} is not a folder and was not found on the Hugging Face hub; "
                "check the name, or set HF_TOKEN if it is private"
            ) from error
        except Exception as error:  # the HTTP clients' errors have no common root
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ModelError(
                f"{source!r} is not a folder and could not be fetched from the Hugging Face hub "
                f"({cause}); check the name and the connection, or pass a folder"
            ) from error


class _LateBar(tqdm):  # type: ignore[type-arg]
    """Shows only on a terminal and after a second, so that cached files print nothing."""

    monitor_interval = 0  # tqdm's monitor is a thread that never ends

    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(delay=1, disable=None, leave=False)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.format_dict["elapsed"] >= 1:
            super().display(msg, pos)
