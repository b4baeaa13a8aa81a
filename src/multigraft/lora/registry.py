"""The one table of adapter names, and the way from any name, folder or hub id to a version."""

import os
import reprlib
import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from multigraft.api.lora_request import AdapterChoice, HiddenName, LoRARequest, ServedName
from multigraft.core.adapter import Adapter, AdapterRef, UnknownAdapterError
from multigraft.errors import AdapterError, InvalidRequestError, OverloadedError
from multigraft.lora import loader
from multigraft.lora.blend import ResolvedAdapters, blend_of, checked_strength
from multigraft.lora.source.adapter_dir import adapter_names, find_subfolder
from multigraft.lora.source.folder import Version, has_other_weights, is_adapter
from multigraft.lora.source.hub import Locator, may_be_on_hub, source_text
from multigraft.lora.source.in_memory import copy_adapter
from multigraft.lora.source.presence import file_mode
from multigraft.lora.versions import Held, PresentAdapter, Versions
from multigraft.model.hub import Hub, expand_home
from multigraft.text.vocabulary import Vocabulary, blended_vocabulary
from multigraft.utils.deferred import Deferred, wait
from multigraft.utils.fork import after_fork
from multigraft.utils.pool import WorkerPool
from multigraft.utils.tenant_threads import current_tenant

_MAX_THREADS = 64  # Each adapter that is being saved, or is stuck, occupies one.
_CLASH_SECONDS = 1.0  # for which a request for the base waits for --adapter-dir

T = TypeVar("T")


class AdapterMemory(Protocol):
    """The engine loop, as far as it holds adapters' weights."""

    @property
    def adapter_refs(self) -> Collection[AdapterRef]: ...

    def preload(self, ref: AdapterRef) -> None:
        """Load the adapter if it fits without evicting another."""

    def retire(self, ref: AdapterRef) -> None:
        """Free the adapter once the requests that use it have ended."""


@dataclass(eq=False)
class _Name:
    # A folder with its links unresolved, so that the name follows a swap; or a hub id that has not
    # been fetched; or None for an adapter that was given as tensors.
    source: Path | str | None
    ref: AdapterRef | None = None  # the latest version that the name gave
    real: str = ""  # where the source's links last led
    is_subfolder: bool = False  # of --adapter-dir, as opposed to a name that was loaded


class AdapterRegistry:
    """A request gets the version that is on disk, or an error. Safe from any thread.

    Files are touched only on the loader's threads, and requests for one adapter share a check.
    """

    def __init__(self, versions: Versions, base: Vocabulary, hub: Hub) -> None:
        self.memory: AdapterMemory  # set when an engine loop starts
        self.adapter_dir: Path | None = None
        self._versions, self._base, self._locator = versions, base, Locator(hub)
        self._names: dict[str, _Name] = {}
        self._pool = WorkerPool("multigraft-loader", _MAX_THREADS, _MAX_THREADS // 4)
        self._reset()
        after_fork(self._reset)

    def resolve(self, choice: AdapterChoice, holds: bool = False) -> Deferred[ResolvedAdapters]:
        """With `holds`, each ref carries its weights, outside the budget."""
        strengths = choice if isinstance(choice, Mapping) else None
        wanted = (
            [] if choice is None else [(choice, 1.0)] if strengths is None else strengths.items()
        )
        parts, vocabularies = [], {}
        for source, strength in [(each, checked_strength(each, value)) for each, value in wanted]:
            ref, vocabulary, weights = yield from self._find(source)
            if holds and isinstance(ref.version, Version):
                ref, vocabulary, weights = yield from self._with_weights(Path(ref.source), ref)
            if tenant := current_tenant.get():
                ref = replace(ref, tenant=tenant)
            parts.append((_held(ref, weights) if weights else ref, strength))
            vocabularies[ref.source] = vocabulary
        return ResolvedAdapters(blend_of(parts), blended_vocabulary(vocabularies, self._base))

    def load(
        self, name: str, source: object, tokenizer: object = None, replaces: bool = True
    ) -> Deferred[None]:
        """Point `name` at `source`. A failure changes nothing."""
        if not isinstance(name, str) or not name:
            raise InvalidRequestError(f"name is {reprlib.repr(name)}; expected a non-empty string")
        if not replaces:
            yield from self.require_free(name)
        if not isinstance(source, str | os.PathLike | LoRARequest):
            checked = copy_adapter(self._versions.reader, name, source, tokenizer)
            self._versions.accept(checked)
            return self._assign(name, _Name(None, checked.ref), replaces)
        if tokenizer is not None:
            raise InvalidRequestError(
                "tokenizer goes with a PeftModel or (config, state_dict); "
                "for a folder, save the tokenizer in it"
            )
        folder, (ref, _, weights) = yield from self.read(source, self._is_loaded(name))
        self._assign(name, _Name(folder, ref, ref.source), replaces)
        self.memory.preload(_with_first_read(ref, weights))
        return None

    def read(self, source: object, is_reload: bool) -> Deferred[tuple[Path, PresentAdapter]]:
        """Check all of an adapter's files, at the hub's latest commit if it comes from there."""
        is_reload |= isinstance(source, LoRARequest) and source.load_inplace
        text = yield from self._fetch(source, refreshes=True, is_reload=is_reload)
        folder = yield from self._on_loader(text, "locate", partial(self._locator.folder, text))
        adapter = yield from self._on_loader(text, "check", partial(self._check_path, text))
        return folder, (yield from self._with_weights(folder, adapter.ref))

    def bind(self, name: str, source: str | None) -> None:
        """Point `name` at a folder or a hub id that another replica has checked, or at nothing."""
        self._assign(name, None if source is None else _Name(source))

    def unload(self, name: str) -> None:
        if not isinstance(name, str) or not self._is_loaded(name):
            raise UnknownAdapterError(
                f"no adapter is loaded as {reprlib.repr(name)}; "
                f"the loaded names are {reprlib.repr(self.names())}"
            )
        self._assign(name, None)

    def require_free(self, name: str) -> Deferred[None]:
        if self._is_loaded(name) or (yield from self.is_subfolder(name)):
            raise _taken(name)

    def is_subfolder(self, name: str) -> Deferred[bool]:
        """Whether `--adapter-dir` has an adapter under that name."""
        if not self.adapter_dir:
            return False
        return (yield from self._on_loader(name, "find", partial(self._has_subfolder, name)))

    def shadows_base(self, base_name: str) -> Deferred[bool]:
        """Like `is_subfolder`, but a disk that does not answer cannot stop the base."""
        if self.adapter_dir:
            found = self._pool.submit(partial(self._has_subfolder, base_name), (base_name, "find"))
            with suppress(TimeoutError, OverloadedError):
                return (yield from wait(found, _CLASH_SECONDS))
        return False

    def names(self) -> list[str]:
        """The names that were loaded."""
        return sorted(name for name, each in self._names.copy().items() if not each.is_subfolder)

    def names_in_memory(self) -> list[str]:
        refs = self.memory.adapter_refs
        return [name for name, each in self._names.copy().items() if each.ref in refs]

    def listing(self) -> Deferred[dict[str, str | None]]:
        """Every name that is served, with the reason why its present files were refused, if any."""
        return self._on_loader("the list of adapters", "list", self._list)

    def paths(self, name: str) -> set[str]:
        """The ways in which an error may write the folder of that name."""
        entry = self._names.get(name)
        return {str(entry.source), entry.real} if entry and entry.source else set()

    def sweep(self) -> None:
        """Begin to free the adapters in memory that no new request could get."""
        if self.memory.adapter_refs:
            self._pool.submit(self._sweep, "sweep")

    def close(self) -> None:
        self._pool.close()
        self._names.clear()

    def _reset(self) -> None:
        self._lock = threading.Lock()

    def _is_loaded(self, name: str) -> bool:
        entry = self._names.get(name)
        return entry is not None and not entry.is_subfolder

    def _on_loader(
        self, subject: str, action: Hashable, work: Callable[[], T], seconds: float | None = None
    ) -> Deferred[T]:
        """Callers with one `subject` and `action` share a run of `work`."""
        seconds = seconds or loader.READ_SECONDS
        try:
            return (yield from wait(self._pool.submit(work, (subject, action)), seconds))
        except TimeoutError:
            raise loader.too_slow(subject, seconds) from None

    def _with_weights(self, folder: Path, ref: AdapterRef) -> Deferred[PresentAdapter]:
        read = partial(self._versions.present, folder, reads_weights=True)
        return self._on_loader(str(folder), "read", read, loader.read_seconds(ref))

    def _find(self, source: object) -> Deferred[PresentAdapter]:
        if isinstance(source, HiddenName):
            raise _unknown(str(source))
        entry = self._names.get(source) if isinstance(source, str) else None
        if entry and isinstance(entry.source, str):  # A download must not count as a slow check.
            yield from self._fetch(entry.source)
        if entry or isinstance(source, ServedName):
            check = partial(self._check_name, name := str(source))
            return (yield from self._on_loader(name, "name", check))
        is_reload = isinstance(source, LoRARequest) and source.load_inplace
        text = yield from self._fetch(source, refreshes=is_reload, is_reload=is_reload)
        return (yield from self._on_loader(text, "check", partial(self._check_path, text)))

    def _fetch(
        self, source: object, refreshes: bool = False, is_reload: bool = False
    ) -> Deferred[str]:
        """The source as a local path. A download has the hub's own timeouts, and none of ours."""
        if not may_be_on_hub(text := source_text(source)):
            return text
        path = yield from self._on_loader(text, "local", partial(self._locator.local, text))
        if path and (path == text or not refreshes):
            return path
        locate = partial(self._locator.cached, text)
        if refreshes:
            locate = partial(self._locator.refresh, text, is_reload)
        return (yield from wait(self._pool.submit(locate, (text, refreshes, is_reload))))

    def _assign(self, name: str, entry: _Name | None, replaces: bool = True) -> None:
        with self._lock:
            before = self._names.get(name)
            if before and not before.is_subfolder and not replaces:
                raise _taken(name)
            if entry:
                self._names[name] = entry
            else:
                self._names.pop(name, None)
        if before and before.ref and before.ref != (entry and entry.ref):
            self.memory.retire(before.ref)

    # The rest runs on the loader's threads.

    def _check_path(self, path: str) -> PresentAdapter:
        return self._versions.present(self._locator.folder(path))

    def _check_name(self, name: str) -> PresentAdapter:
        """The name is looked up again, because it may have moved while the check waited."""
        entry = self._names.get(name)
        if entry and not entry.source and (ref := entry.ref):
            return PresentAdapter(ref, self._versions.vocabulary_of(ref))
        if entry and isinstance(entry.source, str):
            entry.source = Path(expand_home(self._locator.cached(entry.source)))
        if not entry and self.adapter_dir and (folder := find_subfolder(self.adapter_dir, name)):
            with self._lock:
                entry = self._names.setdefault(name, _Name(folder, is_subfolder=True))
        if not entry or not entry.source or not file_mode(entry.source):
            if entry:
                self._folder_is_gone(name, entry)
            if entry and not entry.is_subfolder:
                raise UnknownAdapterError(
                    f"{entry.source}: the folder of the model {name!r} is gone; put it back"
                )
            raise _unknown(name)
        entry.real = os.path.realpath(entry.source)
        adapter = self._versions.present(Path(entry.source))
        with self._lock:
            before, entry.ref = entry.ref, adapter.ref
        if before and before != adapter.ref:
            self.memory.retire(before)
        return adapter

    def _has_subfolder(self, name: str) -> bool:
        folder = self.adapter_dir and find_subfolder(self.adapter_dir, name)
        return bool(folder and is_adapter(folder))

    def _list(self) -> dict[str, str | None]:
        errors = dict.fromkeys(adapter_names(self.adapter_dir) if self.adapter_dir else ())
        for name, entry in self._names.copy().items():
            if isinstance(entry.source, Path) and _is_gone(entry.source):
                self._folder_is_gone(name, entry)
                errors.pop(name, None)
            elif name in errors or not entry.is_subfolder:
                if entry.real and entry.source:  # A link may have been swapped since the check.
                    entry.real = os.path.realpath(entry.source)
                errors[name] = self._versions.known_error(entry.real) if entry.real else None
        return errors

    def _sweep(self) -> None:
        refs = self.memory.adapter_refs  # before the names, since a ref gets its name first
        named = {entry.ref: entry for entry in self._names.copy().values()}
        for ref in refs:
            entry = named.get(ref) or _Name(ref.source)
            if not isinstance(ref.version, Version):
                if ref not in named:  # A request that began before an unload has loaded it again.
                    self.memory.retire(ref)
            elif has_other_weights(entry.source, ref.version):
                self.memory.retire(ref)
                with self._lock:
                    entry.ref = None if entry.ref == ref else entry.ref

    def _folder_is_gone(self, name: str, entry: _Name) -> None:
        """A loaded name stays in the table, since its folder may come back."""
        with self._lock:
            ref, entry.ref = entry.ref, None
            if entry.is_subfolder and self._names.get(name) is entry:
                del self._names[name]
        if ref:
            self.memory.retire(ref)


def _is_gone(path: Path) -> bool:
    with suppress(OverloadedError):  # One adapter's failing disk must not fail a whole listing.
        return not file_mode(path)
    return False


def _unknown(name: str) -> UnknownAdapterError:
    return UnknownAdapterError(
        f"the model {reprlib.repr(name)} does not exist; /v1/models lists those that do"
    )


def _taken(name: str) -> AdapterError:
    return AdapterError(f"{name!r} already names an adapter; set load_inplace to replace it")


def _held(ref: AdapterRef, weights: Adapter) -> AdapterRef:
    return replace(ref, version=Held(ref.version), read=lambda: weights)


def _with_first_read(ref: AdapterRef, weights: Adapter | None) -> AdapterRef:
    """The store keeps its refs, so this one lets go of the weights once it has given them."""
    unread = [weights] if weights else []
    return replace(ref, read=lambda: unread.pop() if unread else ref.read())
