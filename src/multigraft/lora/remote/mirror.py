"""Keep the disk cache's copies of adapters up to date with their stores.

The stores are called on threads of their own, so one that stalls holds no other adapter's check.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TypeVar

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import AdapterError, MultigraftError, OverloadedError
from multigraft.lora.events import log_event
from multigraft.lora.remote.cache import DiskCache
from multigraft.lora.remote.naming import naming_urls
from multigraft.lora.remote.refresh import Health, Refresh, run_into
from multigraft.lora.remote.snapshot import Snapshot, take_snapshot
from multigraft.lora.remote.store import StoreError, endpoint, require_library
from multigraft.lora.remote.url import is_url, path_or_url
from multigraft.lora.source.version import CONFIG_FILE
from multigraft.utils.deferred import Deferred, wait
from multigraft.utils.fork import after_fork
from multigraft.utils.pool import WorkerPool

REQUEST_SECONDS = 30.0  # for which a client's request waits for an adapter that is not cached
_MAX_URLS = 2**14  # whose state is remembered
_MAX_ATTEMPTS = 4
_NUM_LISTINGS, _NUM_DOWNLOADS = 16, 8
_logger = logging.getLogger("multigraft")

T = TypeVar("T")


@dataclass
class _State:
    refresh: Refresh = field(default_factory=Refresh)
    snapshot: Snapshot | None = None  # of the copy that the link leads to
    # The store has shown that the copy is out of date, to another replica or by a bad upload.
    is_outdated: bool = False


class Mirror:
    """Safe from any thread."""

    def __init__(self, disk: DiskCache) -> None:
        self.disk, self.health = disk, Health()
        self._listings = WorkerPool("multigraft-loader", _NUM_LISTINGS, _NUM_LISTINGS // 2)
        self._downloads = WorkerPool("multigraft-loader", _NUM_DOWNLOADS, _NUM_DOWNLOADS // 2)
        self._reset()
        after_fork(self._reset)

    def fetch(
        self, url: str, fresh: bool = False, seconds: float | None = None
    ) -> Deferred[Path | None]:
        """The link to the adapter's copy, or None if the store has no adapter at `url`.

        With `fresh`, the copy is of what the store holds now. A caller that can wait gives no
        `seconds`, and takes a copy from an earlier process only if the store fails.
        """
        require_library(url)
        state = self._state(url)
        if fresh:
            return (yield from self._renew(url, state, seconds, joins=False))
        if self._serves(url, state):
            if seconds or state.refresh.has_ended or self.health.is_down(url):
                begin = partial(self._begin, url, state, True)
                yield from state.refresh.revalidate(begin, self.health, url)
            else:
                try:
                    return (yield from self._renew(url, state, None))
                except StoreError as error:
                    _logger.warning("A cached copy is used, because %s", error)
            if self._serves(url, state):
                return self.disk.link(url)
        if failure := state.refresh.recent_error():
            raise failure
        return (yield from self._renew(url, state, seconds))

    def require(self, url: str, fresh: bool = False) -> Deferred[Path]:
        if link := (yield from self.fetch(url, fresh)):
            return link
        raise AdapterError(
            f"{url} has no {CONFIG_FILE} and no weights; "
            "give the URL of a folder that PEFT's save_pretrained wrote, or of a GGUF file"
        )

    def using(
        self, url: str, fetch: Callable[[], Deferred[Path | None]], use: Callable[[], Deferred[T]]
    ) -> Deferred[T]:
        """Run `fetch` and then `use`, and again if the copy was evicted in between."""
        for _ in range(_MAX_ATTEMPTS):
            link = yield from fetch()
            added_ns = self.disk.added_ns(url)
            try:
                with naming_urls():
                    return (yield from use())
            except AdapterError:
                if not link or (added_ns and added_ns == self.disk.added_ns(url)):
                    raise
        raise OverloadedError(f"{url} keeps being evicted; raise adapter_cache_bytes, or try again")

    def pin(self, url: str) -> str:
        """A source for `unpin` in another process. An operator's URL never has a '#'."""
        return f"{url}#{self.disk.version(url)}"

    def unpin(self, source: str) -> str:
        """The URL. A copy of another version than the pinned one is not used unchecked."""
        if not is_url(url := path_or_url(re.sub(r"#\w*$", "", source))):
            return path_or_url(source)
        version = source.partition("#")[2]
        if version and self.disk.version(url) != version:
            state = self._state(url)
            state.refresh, state.is_outdated = Refresh(), True
        return url

    def is_deleted(self, url: str) -> bool:
        """Whether the store had no adapter at `url` when it last answered."""
        snapshot = self._state(url).snapshot
        return snapshot is not None and not snapshot.files

    def _reset(self) -> None:
        self._state: Callable[[str], _State] = lru_cache(_MAX_URLS)(lambda _: _State())

    def _serves(self, url: str, state: _State) -> bool:
        return not state.is_outdated and self.disk.use(url)

    def _renew(
        self, url: str, state: _State, seconds: float | None, joins: bool = True
    ) -> Deferred[Path | None]:
        """A download goes on after `seconds`."""
        deadline = time.monotonic() + (seconds or 0)
        for _ in range(_MAX_ATTEMPTS):  # Another download may evict the copy at once.
            future = state.refresh.start(partial(self._begin, url, state, False), joins)
            try:
                yield from wait(future, seconds and max(deadline - time.monotonic(), 0))
            except TimeoutError:
                break
            except MultigraftError as error:  # Callers share it, and may reword it.
                raise type(error)(*error.args) from error.__cause__
            if self.is_deleted(url):
                return None
            if self._serves(url, state):
                return self.disk.link(url)
        raise OverloadedError(f"{url} is still being fetched; try again")

    def _begin(self, url: str, state: _State, is_patient: bool, done: Future[None]) -> None:
        """With `is_patient`, a cached copy serves meanwhile."""

        def compare() -> None:
            seen_ns = time.time_ns()
            with self._noting_refusal(url, state):
                with self.health.watching(url):
                    snapshot = take_snapshot(url)
                copy = self.disk.copy_of(snapshot.url, snapshot.files) if snapshot.files else None
            if copy and not copy.exists():
                serves = is_patient and not state.is_outdated
                if not (serves and snapshot.seconds_to_settle(state.snapshot, is_patient=True)):
                    state.refresh.note_answer()
                    work = partial(self._download, url, state, snapshot)
                    return run_into(done, self._downloads, work, url)
            else:
                self._point(url, state, snapshot, copy, seen_ns)
            return done.set_result(None)

        run_into(done, self._listings, compare, ends=False)

    def _download(self, url: str, state: _State, snapshot: Snapshot) -> None:
        """The listings before and after a download must agree."""
        started = time.monotonic()
        for _ in range(_MAX_ATTEMPTS):
            with self._noting_refusal(url, state):
                copy = self.disk.copy_of(snapshot.url, snapshot.files) if snapshot.files else None
            time.sleep(snapshot.seconds_to_settle(state.snapshot, is_patient=False))
            with self.disk.partial() as folder:
                is_whole = bool(copy and not copy.exists() and snapshot.download(folder))
                seen_ns, before, snapshot = time.time_ns(), snapshot, take_snapshot(url)
                if snapshot != before:
                    continue
                if copy and is_whole:
                    self.disk.add(folder, copy)
                    size = sum(stamp.size for stamp in snapshot.files.values())
                    seconds = round(time.monotonic() - started, 3)
                    log_event("fetch", url, files=len(snapshot.files), bytes=size, seconds=seconds)
            if not copy or copy.exists():
                return self._point(url, state, snapshot, copy, seen_ns)
        raise OverloadedError(f"{url} keeps changing; upload to a new folder, or try again later")

    def _point(
        self, url: str, state: _State, snapshot: Snapshot, copy: Path | None, seen_ns: int
    ) -> None:
        self.disk.point(url, copy, seen_ns)
        state.snapshot, state.is_outdated = snapshot, False

    @contextmanager
    def _noting_refusal(self, url: str, state: _State) -> Iterator[None]:
        """A version that cannot be served is an error, as on a disk, and hides the one before."""
        try:
            yield
        except AdapterError as error:
            if not state.is_outdated:
                log_event("failure", url, reason=str(error))
            state.is_outdated = True
            raise


def mirror_of(config: EngineConfig) -> Mirror:
    """Engines and commands of one process that share a cache also share its downloads."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.path.expanduser(config.adapter_cache_dir or f"{home}/multigraft/adapters")  # noqa: PTH111
    return _mirror(os.path.realpath(root), config.adapter_cache_bytes, endpoint())


@cache
def _mirror(root: str, max_bytes: int, _endpoint: str) -> Mirror:
    return Mirror(DiskCache(Path(root), max_bytes))
