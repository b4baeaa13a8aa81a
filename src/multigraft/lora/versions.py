"""Find the version of an adapter that is on disk now. All of this runs on the loader's threads."""

import logging
import os
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, cast
from weakref import WeakValueDictionary

from multigraft.core.adapter import Adapter, AdapterRef, StaleAdapterError
from multigraft.errors import AdapterError
from multigraft.lora.base_model.check import BaseCheck, base_of
from multigraft.lora.inspect import Report, fill_report
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.remote.naming import naming_urls, with_urls
from multigraft.lora.source.folder import (
    CheckedAdapter,
    check_folder,
    folder_digest,
    inspect_folder,
)
from multigraft.lora.source.poolers import Poolers
from multigraft.lora.source.version import Version, present_version
from multigraft.text.vocabulary import Vocabularies, Vocabulary

MAX_FOLDERS = 4096  # whose checks are remembered
_MAX_ATTEMPTS = 6
_RETRY_SECONDS = 10.0  # Files that failed are tried again, since the fault may be the disk's.
_logger = logging.getLogger("multigraft")


class PresentAdapter(NamedTuple):
    ref: AdapterRef
    vocabulary: Vocabulary
    weights: Adapter | None = None  # if the caller asked for them
    digest: str = ""  # likewise


class Held(NamedTuple):
    """The version of a ref that carries its weights, so that no rewrite can make it stale."""

    version: Hashable


class _Failure(NamedTuple):
    version: Version | None  # None if a file is missing
    message: str
    time: float


@dataclass
class _Folder:
    checked: CheckedAdapter | None = None
    failure: _Failure | None = None
    digest: tuple[Hashable, str] | None = None  # with the version that it is of


class Versions:
    """Remembers each folder's last check, so that an unchanged folder costs only its `stat`s."""

    def __init__(
        self, reader: AdapterReader, base_check: BaseCheck, vocabularies: Vocabularies
    ) -> None:
        self.reader, self.vocabulary_of, self._base_check = reader, vocabularies.of, base_check
        self._vocabularies, self.poolers = vocabularies, Poolers(reader)
        self._folder: Callable[[str], _Folder] = lru_cache(MAX_FOLDERS)(lambda _: _Folder())
        self._warnings: Callable[[str], list[str]] = lru_cache(MAX_FOLDERS)(lambda _: [])
        self._weights = WeakValueDictionary[AdapterRef, Adapter]()

    @naming_urls()
    def present(
        self, folder: Path, reads_weights: bool = False, hashes: bool = False
    ) -> PresentAdapter:
        """This is the only retry loop: it starts again whenever a save or a push overtakes it."""
        for _ in range(_MAX_ATTEMPTS):
            real = os.path.realpath(folder)
            try:
                adapter = self._check(real)
                if reads_weights:
                    return adapter._replace(weights=self._read_once(adapter.ref))
                return adapter._replace(digest=self._digest(adapter.ref)) if hashes else adapter
            except StaleAdapterError:
                pass
            except AdapterError:
                if os.path.realpath(folder) == real:
                    raise
        raise AdapterError(f"{folder} keeps changing; save to a new folder, or try again later")

    def accept(self, checked: CheckedAdapter) -> Vocabulary:
        """Raise if a new version is for another base, or if its tokenizer cannot be used."""
        ref = checked.ref
        doubt = self._base_check.confirm(ref.source, base_of(checked.base, checked.revision))
        vocabulary = self.vocabulary_of(ref)
        if doubt and not (warned := self._warnings(doubt)):
            warned.append(ref.source)
            _logger.warning("adapter %s %s", with_urls(ref.source), doubt)
        return vocabulary

    def report(self, name: str, folder: Path) -> tuple[Report, AdapterRef]:
        """What `multigraft check` would say of the folder, against this engine's base."""
        found = inspect_folder(self.reader, folder)
        report, base = Report(name), base_of(found.checked.base, found.checked.revision)
        if doubt := self._base_check.confirm(name, base):
            report.warnings.append(f"it {doubt}")
        fill_report(report, found, self.reader.model, self._vocabularies)
        return report, found.checked.ref

    def known_error(self, real: str) -> str | None:
        """Why the folder's present files were refused, if they have been tried."""
        failure = self._folder(real).failure
        return failure.message if failure and failure.version == _version(real) else None

    def known_ref(self, real: str) -> AdapterRef | None:
        checked = self._folder(real).checked
        return checked.ref if checked else None

    def known_digest(self, real: str) -> str | None:
        """The digest of the folder's present files, if they have been read."""
        known = self._folder(real).digest
        return known[1] if known and known[0] == _version(real) else None

    def _digest(self, ref: AdapterRef) -> str:
        state, version = self._folder(ref.source), cast(Version, ref.version)
        if not (known := state.digest) or known[0] != version:
            known = state.digest = version, folder_digest(self.reader, ref, version)
        return known[1]

    def _check(self, real: str) -> PresentAdapter:
        state, version = self._folder(real), _version(real)
        known, failure = state.checked, state.failure
        if known and known.ref.version == version:
            # A read that just failed is not repeated, since it would evict a good adapter first.
            is_recent = failure and time.monotonic() < failure.time + _RETRY_SECONDS
            if failure and is_recent and failure.version == version:
                raise AdapterError(failure.message)
            return PresentAdapter(known.ref, self.vocabulary_of(known.ref))
        try:
            checked = check_folder(self.reader, Path(real), known)
            vocabulary = self.accept(checked)
        except AdapterError as error:
            _note(state, version, error)
            raise
        ref = replace(checked.ref, read=partial(_read, state, checked.ref))
        state.checked, state.failure = checked._replace(ref=ref), None
        return PresentAdapter(ref, vocabulary)

    def _read_once(self, ref: AdapterRef) -> Adapter:
        """Requests that hold one version share its weights."""
        return self._weights.get(ref) or self._weights.setdefault(ref, ref.read())


def _version(real: str) -> Version | None:
    with suppress(AdapterError):
        return present_version(Path(real))
    return None


@naming_urls()
def _read(state: _Folder, ref: AdapterRef) -> Adapter:
    try:
        adapter = ref.read()
    except AdapterError as error:
        _note(state, ref.version if isinstance(ref.version, Version) else None, error)
        raise
    state.failure, state.digest = None, (ref.version, adapter.digest)
    return adapter


def _note(state: _Folder, version: Version | None, error: AdapterError) -> None:
    if not isinstance(error, StaleAdapterError):
        state.failure = _Failure(version, with_urls(str(error)), time.monotonic())
