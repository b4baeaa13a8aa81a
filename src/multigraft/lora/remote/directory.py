"""An `--adapter-dir` in an object store. Its names follow the rules of one on a disk."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from multigraft.errors import MultigraftError, OverloadedError
from multigraft.lora.history.storage import VersionStorage
from multigraft.lora.remote import store
from multigraft.lora.remote.mirror import REQUEST_SECONDS, Mirror
from multigraft.lora.remote.pointer import POINTER_FILE
from multigraft.lora.remote.refresh import FRESH_SECONDS, Health, Refresh, run_into
from multigraft.lora.remote.store import StoreError
from multigraft.lora.remote.stored_versions import RemoteVersions
from multigraft.lora.remote.url import is_key, split_bucket
from multigraft.lora.source.adapter_dir import is_valid_name
from multigraft.lora.source.gguf import has_gguf_name
from multigraft.lora.source.version import CONFIG_FILE
from multigraft.lora.source.weights import WEIGHTS_FILES
from multigraft.utils.deferred import Deferred, run, wait
from multigraft.utils.fork import after_fork
from multigraft.utils.pool import WorkerPool

MAX_EXAMPLES = 16  # whose configs are read to choose the base
_LOOKUPS_PER_SECOND = 10  # of names that the listing lacks; the listing answers for the rest
_LISTING_SECONDS = 120.0
_IDLE_SECONDS = 60.0  # between listings that no request waits for
_OBJECTS_PER_SECOND = 1000  # that are listed on average, since parsing them holds the GIL
_MARKS = frozenset({CONFIG_FILE, POINTER_FILE, *WEIGHTS_FILES})


class RemoteDir:
    def __init__(self, url: str, mirror: Mirror) -> None:
        store.require_library(url)
        self._url, self._mirror = url, mirror
        self.storage: VersionStorage = RemoteVersions(url, mirror, partial(self.fetch, fresh=True))
        self._names = set(mirror.disk.saved_names(url))
        self._pool, self._health = WorkerPool("multigraft-loader", 1), Health()
        self._rest, self._next_lookup = 0.0, -math.inf
        self._reset()
        after_fork(self._reset)

    def url(self, name: str) -> str | None:
        url = f"{self._url}/{name}"
        return url if is_valid_name(name) and is_key(split_bucket(url)[1]) else None

    def prepare(self, name: str) -> Deferred[Path | None]:
        if not (url := self.url(name)):
            return None
        if not (self.has(name) or self.find(name) or self._may_look_up()):
            yield from self._require_listing()
            if name not in self._names:
                if self._mirror.health.has_failed_since(url, self._listing.confirmed):
                    raise StoreError(f"{self._url} has just failed; try again")
                return None
        return self._noted(name, (yield from self._mirror.fetch(url, seconds=REQUEST_SECONDS)))

    def prepare_names(self) -> Deferred[None]:
        if self._listing.has_ended or self._names or self._health.is_down(self._url):
            yield from self._listing.revalidate(self._begin, self._health, self._url, self._rest)
        else:
            with suppress(MultigraftError):
                yield from self._require_listing()

    def fetch(self, name: str, fresh: bool = False) -> None:
        if url := self.url(name):
            self._noted(name, run(self._mirror.fetch(url, fresh)))

    def find(self, name: str) -> Path | None:
        url = self.url(name)
        return self._mirror.disk.link(url) if url and self._mirror.disk.use(url) else None

    def has(self, name: str) -> bool:
        """By the last listing, so that no request for the base waits for the store."""
        self._listing.start_if_older(max(_IDLE_SECONDS, self._rest), self._begin)
        return name in self._names

    def names(self) -> list[str]:
        return sorted(self._names.copy())

    def names_under(self, name: str) -> list[str]:
        inner = names_among(f"{name}/{key}" for key in store.list_objects(f"{self._url}/{name}"))
        return sorted(inner - {name})

    def examples(self) -> Iterator[str]:
        try:
            run(self._require_listing())
        except StoreError:
            if not (names := [*filter(self.find, self.names())]):
                raise
            self._mirror.health.note_failure(self._url)
        else:  # A GGUF file would have to be fetched whole.
            names = sorted(self.names(), key=has_gguf_name)
        return (f"{self._url}/{name}" for name in names[:MAX_EXAMPLES])

    def _reset(self) -> None:
        self._listing = Refresh()

    def _noted(self, name: str, link: Path | None) -> Path | None:
        (self._names.add if link else self._names.discard)(name)
        return link

    def _may_look_up(self) -> bool:
        now = time.monotonic()
        if self._next_lookup > now or self._mirror.health.is_down(self._url):
            return False
        self._next_lookup = max(self._next_lookup, now - 1) + 1 / _LOOKUPS_PER_SECOND
        return True

    def _require_listing(self) -> Deferred[None]:
        """Raise unless the listing is recent enough to say that a name does not exist."""
        future = self._listing.start_if_older(max(FRESH_SECONDS, self._rest), self._begin)
        if future:
            try:
                with suppress(MultigraftError):
                    yield from wait(future, store.CALL_SECONDS)
            except TimeoutError:
                self._health.note_failure(self._url)
                raise StoreError(f"{self._url} was not listed in time; try again") from None
        if error := self._listing.last_error():
            raise error

    def _begin(self, done: Future[None]) -> None:
        run_into(done, self._pool, self._list)

    def _list(self) -> None:
        with self._health.watching(self._url):
            objects = store.list_objects(self._url, _LISTING_SECONDS)
        self._rest = len(objects) / _OBJECTS_PER_SECOND
        self._names = set(filter(self.url, names_among(objects)))
        with suppress(OverloadedError):  # A full disk must not fail a listing.
            if self._mirror.disk.saved_names(self._url) != (names := self.names()):
                self._mirror.disk.save_names(self._url, names)


def names_among(keys: Iterable[str]) -> set[str]:
    """The folders that hold an adapter, and the GGUF files outside those."""
    folders, ggufs = set(), defaultdict(list)
    for key in keys:
        folder, _, file = key.rpartition("/")
        if file in _MARKS:
            folders.add(folder)
        elif has_gguf_name(file):
            ggufs[folder].append(key)
    names = folders - {""}
    for folder in ggufs.keys() - names:
        names.update([folder] if folder and len(ggufs[folder]) == 1 else ggufs[folder])
    return set(filter(is_valid_name, names))
