"""The one table of adapter names."""

import os
import reprlib
import threading
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from multigraft.core.adapter import AdapterRef, UnknownAdapterError
from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.events import log_event
from multigraft.lora.history.history import no_such_version, unique_digest
from multigraft.lora.remote.mirror import Mirror
from multigraft.lora.remote.naming import with_urls
from multigraft.lora.source.adapter_dir import AdapterDir
from multigraft.lora.source.hub import Locator
from multigraft.lora.source.presence import file_mode
from multigraft.lora.source.version import Version, has_other_weights
from multigraft.lora.versions import PresentAdapter, Versions
from multigraft.model.files.hub import expand_home
from multigraft.model.pooling.pooler import Pooler
from multigraft.utils.fork import after_fork


class AdapterMemory(Protocol):
    """The engine loop, as far as it holds adapters' weights."""

    @property
    def adapter_refs(self) -> Collection[AdapterRef]: ...

    def preload(self, ref: AdapterRef) -> None:
        """Load the adapter if it fits without evicting another."""

    def retire(self, ref: AdapterRef) -> None:
        """Free the adapter once the requests that use it have ended."""


@dataclass(eq=False)
class NameEntry:
    # A folder with its links unresolved, so that the name follows a swap; or a hub id that has not
    # been fetched; or None for an adapter that was given as tensors.
    source: Path | str | None
    ref: AdapterRef | None = None  # the latest version that the name gave, until that is freed
    real: str = ""  # where the source's links last led
    is_subfolder: bool = False  # of --adapter-dir, as opposed to a name that was loaded
    url: str | None = None  # of a loaded name whose source is a link in the disk cache
    logged: Hashable = None  # the version or the error that the name last gave


class Listed(NamedTuple):
    error: str | None = None  # why its present files were refused, if they have been tried
    digest: str | None = None  # of its present files, if that is known
    is_in_memory: bool = False
    pooler: Pooler | None = None  # None for the base's


class NameTable:
    """Safe from any thread."""

    def __init__(self, versions: Versions, locator: Locator, mirror: Mirror) -> None:
        self.memory: AdapterMemory  # set when an engine loop starts
        self.adapter_dir: AdapterDir | None = None
        self._versions, self._locator, self._mirror = versions, locator, mirror
        self._names: dict[str, NameEntry] = {}
        self._reset()
        after_fork(self._reset)

    def get(self, name: str) -> NameEntry | None:
        return self._names.get(name)

    def is_loaded(self, name: str) -> bool:
        entry = self._names.get(name)
        return entry is not None and not entry.is_subfolder

    def loaded_names(self) -> list[str]:
        return sorted(name for name, each in self._names.copy().items() if not each.is_subfolder)

    def names_in_memory(self) -> list[str]:
        refs = self.memory.adapter_refs
        return [name for name, each in self._names.copy().items() if each.ref in refs]

    def paths(self, name: str) -> set[str]:
        """The ways in which an error may write the folder of that name."""
        entry = self._names.get(name)
        if not (entry and entry.source):
            return set()
        return {str(entry.source), entry.real, with_urls(entry.real), self.url(name) or entry.real}

    def url(self, name: str) -> str | None:
        """Where the name's files come from, if that is an object store."""
        entry = self._names.get(name)
        if entry and not entry.is_subfolder:
            return entry.url
        return self.adapter_dir.url(name) if self.adapter_dir else None

    def assign(self, name: str, entry: NameEntry | None, replaces: bool = True) -> None:
        with self._lock:
            before = self._names.get(name)
            if before and not before.is_subfolder and not replaces:
                raise name_taken(name)
            if entry:
                self._names[name] = entry
                entry.logged = entry.ref.version if entry.ref else before and before.logged
            else:
                self._names.pop(name, None)
        if before and entry and before.logged not in (None, entry.logged):
            log_event("swap", name, path=entry.real or None)
        if before and before.ref and before.ref != (entry and entry.ref):
            self.memory.retire(before.ref)

    def clear(self) -> None:
        self._names.clear()

    def _reset(self) -> None:
        self._lock = threading.Lock()

    # The rest touches files, and so runs on the loader's threads.

    def check(self, name: str, hashes: bool = False) -> PresentAdapter:
        """The name is looked up again, because it may have moved while the check waited."""
        entry = self._names.get(name)
        if entry and not entry.source and (ref := entry.ref):
            return PresentAdapter(ref, self._versions.vocabulary_of(ref), None, ref.read().digest)
        while True:
            entry, folder = self._locate(name)
            entry.real = real = os.path.realpath(folder)
            try:
                adapter = self._versions.present(folder, hashes=hashes)
                break
            except AdapterError as error:
                # A first push moves the folder that had the name.
                if os.path.realpath(self._locate(name)[1]) == real:
                    self._log_change(name, entry, str(error), "failure", reason=str(error))
                    raise
        with self._lock:
            before, entry.ref = entry.ref, adapter.ref
        if before and before != adapter.ref:
            self.memory.retire(before)
        self._log_change(name, entry, adapter.ref.version, "swap", path=adapter.ref.source)
        return adapter

    def check_pinned(self, name: str, prefix: str, model: str) -> PresentAdapter:
        """A version's own files decide its digest, whatever its folder is called."""
        try:
            current = self.check(name, hashes=True)
        except UnknownAdapterError:
            raise unknown_name(model) from None
        except AdapterError:  # A damaged version must not stop those that are kept.
            current = None
        adapter_dir = None if self.is_loaded(name) else self.adapter_dir
        stored = adapter_dir.storage.known(name, prefix) if adapter_dir else {}
        digests = {version.digest for version in stored} | ({current.digest} if current else set())
        digest = unique_digest(name, prefix, digests)
        if current and current.digest == digest:
            return current
        for version, folder in reversed(stored.items()):
            if version.digest == digest:
                with suppress(AdapterError):
                    adapter = self._versions.present(folder, hashes=True)
                    if adapter.digest == digest:
                        return adapter
        raise no_such_version(name, prefix)

    def has_subfolder(self, name: str) -> bool:
        return bool(self.adapter_dir and self.adapter_dir.has(name))

    def listing(self) -> dict[str, Listed]:
        """Every name that is served. No adapter's weights are read."""
        listed = {}
        if adapter_dir := self.adapter_dir:
            pushed_digest = adapter_dir.storage.pushed_digest
            listed = {name: Listed(digest=pushed_digest(name)) for name in adapter_dir.names()}
        for name, entry in self._names.copy().items():
            if isinstance(entry.source, Path) and _is_gone(entry.source):
                self._folder_is_gone(name, entry)
                if entry.url and not self._mirror.is_deleted(entry.url):  # It is only not cached.
                    listed[name] = Listed()
                elif not entry.is_subfolder:
                    listed.pop(name, None)
            elif not entry.is_subfolder:
                listed[name] = self._listed(entry, None)
            elif name in listed:
                listed[name] = self._listed(entry, listed[name].digest)
        return {name: each._replace(pooler=self._pooler(name)) for name, each in listed.items()}

    def sweep(self) -> None:
        """Begin to free the adapters in memory that no new request could get."""
        refs = self.memory.adapter_refs  # before the names, since a ref gets its name first
        named = {entry.ref: entry for entry in self._names.copy().values()}
        for ref in refs:
            entry = named.get(ref) or NameEntry(ref.source)
            if not isinstance(ref.version, Version):
                if ref not in named:  # A request that began before an unload has loaded it again.
                    self.memory.retire(ref)
            elif has_other_weights(entry.source, ref.version):
                self.memory.retire(ref)
                with self._lock:
                    entry.ref = None if entry.ref == ref else entry.ref

    def _locate(self, name: str) -> tuple[NameEntry, Path]:
        entry = self._names.get(name)
        if entry and not entry.is_subfolder and entry.source:
            if isinstance(entry.source, str):
                entry.source = Path(expand_home(self._locator.cached(entry.source)))
            if file_mode(entry.source):
                return entry, entry.source
            self._folder_is_gone(name, entry)
            raise UnknownAdapterError(
                f"{entry.url or entry.source}: the folder of the model {name!r} is gone; "
                "put it back"
            )
        if self.adapter_dir and (folder := self.adapter_dir.find(name)):
            with self._lock:
                entry = self._names.setdefault(name, NameEntry(folder, is_subfolder=True))
            if not entry.is_subfolder:  # It has been loaded since, and the next request gets that.
                return NameEntry(folder, is_subfolder=True), folder
            entry.source = folder
            return entry, folder
        if entry:
            self._folder_is_gone(name, entry)
        raise unknown_name(name)

    def _listed(self, entry: NameEntry, pushed_digest: str | None) -> Listed:
        ref, versions = entry.ref, self._versions
        is_in_memory = ref in self.memory.adapter_refs
        if ref and not entry.source:
            return Listed(None, ref.read().digest, is_in_memory)
        if not (entry.real and entry.source):
            return Listed(digest=pushed_digest)
        entry.real = os.path.realpath(entry.source)  # A link may have been swapped since the check.
        digest = versions.known_digest(entry.real)
        is_present = bool(digest and ref and ref == versions.known_ref(entry.real))
        error = versions.known_error(entry.real)
        return Listed(error, digest or pushed_digest, is_in_memory and is_present)

    def _pooler(self, name: str) -> Pooler | None:
        """An adapter whose files have not been fetched has none yet."""
        entry, folder = self._names.get(name), None
        if entry and not entry.is_subfolder:
            if not entry.source:
                return entry.ref.pooler if entry.ref else None
            source = entry.source
            folder = source if isinstance(source, Path) else self._locator.local(source)
        elif url := self.url(name):  # `find` would count as a use of the cached copy.
            folder = self._mirror.disk.link(url)
        elif self.adapter_dir:
            with suppress(AdapterError, OverloadedError):
                folder = self.adapter_dir.find(name)
        return self._versions.poolers.of(Path(expand_home(str(folder)))) if folder else None

    def _log_change(
        self, name: str, entry: NameEntry, state: Hashable, event: str, **fields: object
    ) -> None:
        with self._lock:
            before, entry.logged = entry.logged, state
        if before != state and (before is not None or event == "failure"):
            log_event(event, name, **fields)

    def _folder_is_gone(self, name: str, entry: NameEntry) -> None:
        """A loaded name stays in the table, since its folder may come back."""
        with self._lock:
            ref, entry.ref = entry.ref, None
            if entry.is_subfolder and self._names.get(name) is entry:
                del self._names[name]
        if ref:
            self.memory.retire(ref)


def unknown_name(name: str) -> UnknownAdapterError:
    return UnknownAdapterError(
        f"the model {reprlib.repr(name)} does not exist; /v1/models lists those that do"
    )


def name_taken(name: str) -> AdapterError:
    """Programs written for vLLM know this error by the words "already been loaded"."""
    return AdapterError(f"{name!r} has already been loaded; set load_inplace to replace it")


def _is_gone(path: Path) -> bool:
    with suppress(OverloadedError):  # One adapter's failing disk must not fail a whole listing.
        return not file_mode(path)
    return False
