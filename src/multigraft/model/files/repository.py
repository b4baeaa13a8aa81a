"""Files of one commit of a hub repository. huggingface_hub does the caching and the retries."""

import fnmatch
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from tqdm.auto import tqdm

from multigraft.errors import ModelError

_MAX_LISTED = 1000  # The hub may shorten a longer listing.
_NUM_THREADS = 8


class Repository:
    """The hub is asked once what `revision` holds, so a stalled hub costs one timeout."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        cache_dir: str | None,
        token: str | bool | None,
        fresh: bool,
    ) -> None:
        """With `fresh`, the cache does not stand in for a hub that fails, except offline."""
        self._name, self._revision = name, revision
        self._cache_dir, self._token, self._fresh = cache_dir, token, fresh
        self._commit: str | None = None  # as the hub gave it
        self._listing: list[str] = []
        self._is_settled = False  # whether later fetches must keep to the commit in `_folder`
        with self._explaining():
            self._folder = self._cached(revision, [])  # Even a partial copy may do.
            try:
                self._list(revision)
            except errors.RevisionNotFoundError:
                raise
            except Exception:  # The HTTP clients' errors have no common root.
                may_be_stale = self._folder and self._folder.name != revision
                if fresh and may_be_stale and not constants.HF_HUB_OFFLINE:
                    raise

    def fetch(self, patterns: Sequence[str], suffices: Callable[[Path], bool]) -> Path:
        """The commit's folder, with the files that match.

        If the hub is silent or denies access, a cached folder that `suffices` is taken as it is.
        """
        folder = self._folder
        if folder and not self._commit and (constants.HF_HUB_OFFLINE or suffices(folder)):
            self._is_settled = True
            return folder
        with self._explaining():
            try:
                return self._complete(patterns)
            except errors.GatedRepoError:  # The hub lists such a repository, and refuses its files.
                if self._fresh or not (folder and suffices(folder)):
                    raise
                self._folder, self._commit, self._is_settled = folder, None, True
                return folder

    def names(self, suffice: Callable[[list[str]], bool]) -> list[str]:
        """The paths of the commit's files. If the hub is silent, cached ones that `suffice`."""
        if not self._commit:
            folder = self._folder
            cached = [p.relative_to(folder).as_posix() for p in folder.rglob("*")] if folder else []
            if suffice(cached):
                return cached
            with self._explaining():
                self._list(folder.name if folder and self._is_settled else self._revision)
        return self._listing

    def has(self, name: str) -> bool | None:
        """Whether the commit has a file that is not cached. None if nothing at hand says so."""
        if self._listing:
            return name in self._listing
        commit = self._folder.name if self._folder else self._revision
        if not self._cached(commit, [name]):  # A snapshot's download records the commit's files.
            return True
        return False if try_to_load_from_cache(self._name, name, self._cache_dir, commit) else None

    def _complete(self, patterns: Sequence[str]) -> Path:
        folder = self._folder
        if not folder or not (self._is_settled or folder.name == self._commit):
            folder = self._folder = self._resolve(patterns)
            self._is_settled = True
        if not self._commit:
            with suppress(Exception):  # As in transformers, only wildcards need the listing.
                self._list(folder.name)
        with ThreadPoolExecutor(_NUM_THREADS) as pool:
            list(pool.map(partial(self._download, folder.name), self._names(patterns)))
        return folder

    def _resolve(self, patterns: Sequence[str]) -> Path:
        """A download by a branch's name records its commit in the cache, for use offline."""
        for name in self._names(patterns):
            if folder := self._download(self._revision, name):
                return folder.with_name(self._commit or folder.name)
        raise ModelError(
            f"{self._name!r} is not a folder, and that repository on the hub has no {patterns[0]}; "
            "check the name, the revision and any subfolder"
        )

    def _list(self, revision: str | None) -> None:
        info = HfApi(token=self._token).model_info(
            self._name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
        self._commit, self._listing = info.sha, [file.rfilename for file in info.siblings or ()]

    def _names(self, patterns: Sequence[str]) -> Iterator[str]:
        for pattern in patterns:
            if "*" in pattern:
                yield from fnmatch.filter(self._listing, pattern)
            elif pattern in self._listing or not 0 < len(self._listing) < _MAX_LISTED:
                yield pattern

    def _cached(self, revision: str | None, needed: list[str]) -> Path | None:
        with suppress(errors.LocalEntryNotFoundError):
            return Path(
                snapshot_download(
                    self._name,
                    revision=revision,
                    cache_dir=self._cache_dir,
                    local_files_only=True,
                    allow_patterns=needed,
                )
            )
        return None

    def _download(self, revision: str | None, file: str) -> Path | None:
        """The commit's folder, or None if the commit has no such file."""
        try:
            path = hf_hub_download(
                self._name,
                file,
                revision=revision,
                cache_dir=self._cache_dir,
                token=self._token,
                tqdm_class=_LateBar,
            )
        except errors.RemoteEntryNotFoundError:
            return None
        return Path(path).parents[file.count("/")]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(f"{self._name!r} {self._explain(error)}") from error

    def _explain(self, error: Exception) -> str:
        if isinstance(error, errors.GatedRepoError):
            return (
                f"is gated; accept its terms at https://huggingface.co/{self._name}, "
                "then set HF_TOKEN or pass hf_token"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"has no revision {self._revision!r}; pass a branch, a tag or a commit"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                "is not a folder and was not found on the Hugging Face hub; "
                "check the name, or set HF_TOKEN if it is private"
            )
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        cause = cause or error
        detail = str(cause).strip().partition("\n")[0]
        advice = "check the name and the connection, or pass a folder"
        if constants.HF_HUB_OFFLINE:
            detail, advice = "offline mode is on", "unset HF_HUB_OFFLINE, or pass a folder"
        elif isinstance(cause, errors.HfHubHTTPError):
            status = cause.response.status_code
            detail, advice = f"HTTP {status} {cause.response.reason_phrase}", "try again later"
            if status in (401, 403):
                advice = "check the token in HF_TOKEN or hf_token, or run `hf auth login`"
            elif status < 500 and status != 429:
                advice = "check the name and HF_ENDPOINT, or pass a folder"
        elif isinstance(cause, OSError) and cause.strerror:  # such as a full or read-only disk
            detail = f"the cache cannot be written: {cause.strerror}"
            advice = "set download_dir or HF_HOME to a folder with room"
        return (
            f"is not a folder and could not be fetched from the Hugging Face hub ({detail}); "
            f"{advice}"
        )


class _LateBar(tqdm):  # type: ignore[type-arg]
    """A bar that shows only on a terminal and after a second, so cached files print nothing."""

    monitor_interval = 0  # tqdm's monitor is a thread that never ends

    def __init__(self, *args: Any, **options: Any) -> None:
        # Files are fetched side by side, and at the position that each asks for they would overlap.
        options.update(delay=1, disable=None, leave=False, position=None)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.format_dict["elapsed"] >= 1:
            super().display(msg, pos)
