"""The way from any name, folder, hub id or URL to a version of an adapter."""

import os
import reprlib
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from multigraft.api.lora_request import (
    AdapterChoice,
    HiddenName,
    LoRARequest,
    PinnedName,
    ServedName,
)
from multigraft.core.adapter import Adapter, AdapterRef, UnknownAdapterError
from multigraft.errors import AdapterError, InvalidRequestError, OverloadedError
from multigraft.lora import loader
from multigraft.lora.blend import ResolvedAdapters, blend_of, checked_strength
from multigraft.lora.history.history import History
from multigraft.lora.history.pins import split_pin
from multigraft.lora.name_table import Listed, NameEntry, NameTable, name_taken, unknown_name
from multigraft.lora.remote.mirror import REQUEST_SECONDS, Mirror
from multigraft.lora.remote.url import is_url
from multigraft.lora.source.hub import Locator, may_be_on_hub, pin, source_text
from multigraft.lora.source.in_memory import copy_adapter
from multigraft.lora.source.version import Version
from multigraft.lora.versions import Held, PresentAdapter, Versions
from multigraft.model.files.hub import Hub
from multigraft.text.vocabulary import Vocabulary, blended_vocabulary
from multigraft.utils.deferred import Deferred, wait
from multigraft.utils.pool import WorkerPool
from multigraft.utils.tenant_threads import current_tenant

_MAX_THREADS = 64  # Each adapter that is being saved, or is stuck, occupies one.
_CLASH_SECONDS = 1.0  # for which a request for the base waits for --adapter-dir

T = TypeVar("T")


class AdapterRegistry:
    """A request gets the version that is on disk, or an error. Safe from any thread.

    Files are touched only on the loader's threads, and requests for one adapter share a check.
    """

    def __init__(self, versions: Versions, base: Vocabulary, hub: Hub, mirror: Mirror) -> None:
        self._versions, self._base, self._locator = versions, base, Locator(hub)
        self._mirror, self.table = mirror, NameTable(versions, self._locator, mirror)
        self._pool = WorkerPool("multigraft-loader", _MAX_THREADS, _MAX_THREADS // 4)

    def resolve(self, choice: AdapterChoice, holds: bool = False) -> Deferred[ResolvedAdapters]:
        """With `holds`, each ref carries its weights, outside the budget."""
        strengths = choice if isinstance(choice, Mapping) else None
        wanted = (
            [] if choice is None else [(choice, 1.0)] if strengths is None else strengths.items()
        )
        parts, vocabularies = [], {}
        for source, strength in [(each, checked_strength(each, value)) for each, value in wanted]:
            name, (ref, vocabulary, weights, _) = yield from self._find(source, holds)
            if name or current_tenant.get():
                ref = replace(ref, tenant=current_tenant.get(), name=name)
            parts.append((_held(ref, weights) if weights else ref, strength))
            vocabularies[ref.source] = vocabulary
        return ResolvedAdapters(blend_of(parts), blended_vocabulary(vocabularies, self._base))

    def load(
        self,
        name: str,
        source: object,
        tokenizer: object = None,
        replaces: bool = True,
        fresh: bool = True,
    ) -> Deferred[None]:
        """Point `name` at `source`. A failure changes nothing.

        Without `fresh`, a cached copy stands in for an object store that fails.
        """
        if not isinstance(name, str) or not name:
            raise InvalidRequestError(f"name is {reprlib.repr(name)}; expected a non-empty string")
        if not replaces:
            yield from self.require_free(name)
        if not isinstance(source, str | os.PathLike | LoRARequest):
            checked = copy_adapter(self._versions.reader, name, source, tokenizer)
            self._versions.accept(checked)
            return self.table.assign(name, NameEntry(None, checked.ref), replaces)
        if tokenizer is not None:
            raise InvalidRequestError(
                "tokenizer goes with a PeftModel or (config, state_dict); "
                "for a folder, save the tokenizer in it"
            )
        folder, (ref, _, weights, _) = yield from self._read(
            source, self.table.is_loaded(name), fresh
        )
        url = text if is_url(text := source_text(source)) else None
        self.table.assign(name, NameEntry(folder, ref, ref.source, url=url), replaces)
        self.table.memory.preload(_with_first_read(replace(ref, name=name), weights))
        return None

    def pin(self, source: str, is_reload: bool) -> Deferred[str]:
        """Check all of an adapter's files, and give the source that `bind` takes on any replica."""
        folder, _ = yield from self._read(source, is_reload, fresh=True)
        return self._mirror.pin(text) if is_url(text := source_text(source)) else pin(text, folder)

    def bind(self, name: str, source: str | None) -> None:
        """Point `name` at a source that another replica has checked, or at nothing."""
        if source and is_url(source) and is_url(source := self._mirror.unpin(source)):
            return self.table.assign(name, NameEntry(self._mirror.disk.link(source), url=source))
        return self.table.assign(name, None if source is None else NameEntry(source))

    def unload(self, name: str) -> None:
        if not isinstance(name, str) or not self.table.is_loaded(name):
            raise UnknownAdapterError(
                f"no adapter is loaded as {reprlib.repr(name)}; "
                f"the loaded names are {reprlib.repr(self.table.loaded_names())}"
            )
        self.table.assign(name, None)

    def require_free(self, name: str) -> Deferred[None]:
        if self.table.adapter_dir:
            yield from self.table.adapter_dir.prepare_names()
        if self.table.is_loaded(name) or (yield from self.is_subfolder(name)):
            raise name_taken(name)

    def is_subfolder(self, name: str) -> Deferred[bool]:
        """Whether `--adapter-dir` has an adapter under that name."""
        if not self.table.adapter_dir:
            return False
        return (yield from self._on_loader(name, "find", partial(self.table.has_subfolder, name)))

    def shadows_base(self, base_name: str) -> Deferred[bool]:
        """Like `is_subfolder`, but a disk that does not answer cannot stop the base."""
        if self.table.adapter_dir:
            found = self._pool.submit(
                partial(self.table.has_subfolder, base_name), (base_name, "find")
            )
            with suppress(TimeoutError, OverloadedError):
                return (yield from wait(found, _CLASH_SECONDS))
        return False

    def listing(self) -> Deferred[dict[str, Listed]]:
        if self.table.adapter_dir:
            yield from self.table.adapter_dir.prepare_names()
        return (yield from self._on_loader("the list of adapters", "list", self.table.listing))

    def with_history(self, name: str, work: Callable[[History], T]) -> Deferred[T]:
        """A push goes on if its caller leaves, so it has no time limit."""
        if not (adapter_dir := self.table.adapter_dir):
            raise AdapterError("versions are kept under --adapter-dir; start the server with one")
        if self.table.is_loaded(name):
            raise AdapterError(
                f"{name!r} was loaded by name, which hides that name in --adapter-dir; "
                "unload it, or choose another name"
            )
        history = History(adapter_dir, self._versions)
        return (yield from wait(self._pool.submit(partial(work, history))))

    def sweep(self) -> None:
        """Begin to free the adapters in memory that no new request could get."""
        if self.table.memory.adapter_refs:
            self._pool.submit(self.table.sweep, "sweep")

    def close(self) -> None:
        self._pool.close()
        self.table.clear()

    def _on_loader(
        self, subject: str, action: Hashable, work: Callable[[], T], seconds: float | None = None
    ) -> Deferred[T]:
        """Callers with one `subject` and `action` share a run of `work`."""
        seconds = seconds or loader.READ_SECONDS
        try:
            return (yield from wait(self._pool.submit(work, (subject, action)), seconds))
        except TimeoutError:
            raise loader.too_slow(subject, seconds) from None

    def _read(
        self, source: object, is_reload: bool, fresh: bool
    ) -> Deferred[tuple[Path, PresentAdapter]]:
        """Check all of an adapter's files, at the hub's latest commit if it comes from there."""
        if is_url(url := source_text(source)):
            fetch = partial(self._mirror.require, url, fresh)
            read = partial(self._read, self._mirror.disk.link(url), False, False)
            return (yield from self._mirror.using(url, fetch, read))
        is_reload |= isinstance(source, LoRARequest) and source.load_inplace
        text = yield from self._fetch(source, refreshes=True, is_reload=is_reload)
        folder = yield from self._on_loader(text, "locate", partial(self._locator.folder, text))
        adapter = yield from self._on_loader(text, "check", partial(self._check_path, text))
        return folder, (yield from self._with_weights(folder, adapter.ref))

    def _with_weights(self, folder: Path, ref: AdapterRef) -> Deferred[PresentAdapter]:
        read = partial(self._versions.present, folder, reads_weights=True)
        return self._on_loader(str(folder), "read", read, loader.read_seconds(ref))

    def _as_name(self, source: object) -> tuple[str, str]:
        """A name and the start of a digest. Both are empty for a path or a hub id."""
        if isinstance(source, HiddenName):
            raise unknown_name(str(source))
        if isinstance(source, PinnedName):
            return split_pin(source)
        if isinstance(source, ServedName) or (isinstance(source, str) and self.table.get(source)):
            return str(source), ""
        if isinstance(source, str) and self.table.is_loaded((pin := split_pin(source))[0]):
            return pin
        return "", ""

    def _find(self, source: object, holds: bool) -> Deferred[tuple[str, PresentAdapter]]:
        name, prefix = self._as_name(source)

        def check(local: object) -> Deferred[tuple[str, PresentAdapter]]:
            adapter = yield from self._check(local, name, prefix)
            if holds and isinstance(adapter.ref.version, Version):
                adapter = yield from self._with_weights(Path(adapter.ref.source), adapter.ref)
            return name, adapter

        fetch: Callable[[], Deferred[Path | None]]
        if url := (name and self.table.url(name)) or "":
            seconds = REQUEST_SECONDS if isinstance(source, ServedName) else None
            fetch = partial(self._mirror.fetch, url, seconds=seconds)
            if self.table.adapter_dir and not self.table.is_loaded(name):
                fetch = partial(self.table.adapter_dir.prepare, name)
        elif not name and not isinstance(source, ServedName) and is_url(url := source_text(source)):
            is_reload = isinstance(source, LoRARequest) and source.load_inplace
            fetch, source = (
                partial(self._mirror.require, url, is_reload),
                self._mirror.disk.link(url),
            )
        else:
            return check(source)
        return self._mirror.using(url, fetch, partial(check, source))

    def _check(self, source: object, name: str, prefix: str) -> Deferred[PresentAdapter]:
        entry = self.table.get(name)
        if entry and isinstance(entry.source, str):  # A download must not count as a slow check.
            yield from self._fetch(entry.source)
        if prefix:
            return (yield from self._check_pinned(name, prefix, str(source)))
        if name or isinstance(source, ServedName):
            return (yield from self._on_loader(name, "name", partial(self.table.check, name)))
        is_reload = isinstance(source, LoRARequest) and source.load_inplace
        text = yield from self._fetch(source, refreshes=is_reload, is_reload=is_reload)
        return (yield from self._on_loader(text, "check", partial(self._check_path, text)))

    def _check_pinned(self, name: str, prefix: str, model: str) -> Deferred[PresentAdapter]:
        """A miss is checked again, since a push may have replaced one copy of it by another.

        An object store is asked only for a version that is not on this machine.
        """
        check = partial(self.table.check_pinned, name, prefix, model)
        try:
            return (yield from self._on_loader(name, ("pin", model), check))
        except UnknownAdapterError:
            adapter_dir = self.table.adapter_dir
            if not adapter_dir or not self.table.get(name) or self.table.is_loaded(name):
                raise
        yield from adapter_dir.storage.look_up(name, prefix)
        return (yield from self._on_loader(name, ("pin", model), check))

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

    def _check_path(self, path: str) -> PresentAdapter:
        return self._versions.present(self._locator.folder(path))


def _held(ref: AdapterRef, weights: Adapter) -> AdapterRef:
    return replace(ref, version=Held(ref.version), read=lambda: weights)


def _with_first_read(ref: AdapterRef, weights: Adapter | None) -> AdapterRef:
    """The store keeps its refs, so this one lets go of the weights once it has given them."""
    unread = [weights] if weights else []
    return replace(ref, read=lambda: unread.pop() if unread else ref.read())
