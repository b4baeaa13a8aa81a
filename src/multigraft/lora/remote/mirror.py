"""Keep the disk cache's copies of adapters up to date with their stores.

The stores are called on threads of their own, so one that stalls holds no other adapter's check.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path

from multigraft.api.engine_config import EngineConfig
from multigraft.errors import AdapterError, MultigraftError, OverloadedError
from multigraft.lora.events import log_event
from multigraft.lora.remote.cache import DiskCache
from multigraft.lora.remote.refresh import Health, Refresh, run_into
from multigraft.lora.remote.snapshot import Snapshot, take_snapshot
from multigraft.lora.remote.store import endpoint, require_library
from multigraft.utils.deferred import Deferred, wait
from multigraft.utils.fork import after_fork
from multigraft.utils.pool import WorkerPool

REQUEST_SECONDS = 30.0  # for which a client's request waits for an adapter that is not cached
_MAX_URLS = 2**14  # whose state is remembered
_MAX_ATTEMPTS = 4
_NUM_LISTINGS, _NUM_DOWNLOADS = 16, 8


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

        With `fresh`, the copy is of what the store holds now. A download outlasts `seconds`.
        """
        state = self._state(url)
        refresh, begin = state.refresh, partial(self._begin, url, state)
        if not fresh and not state.is_outdated and self.disk.use(url):
            yield from refresh.revalidate(partial(begin, True), self.health, url)
            if not state.is_outdated and self.disk.use(url):
                return self.disk.link(url)
        elif not fresh and (error := refresh.recent_error()):
            raise error
        require_library(url)
        deadline = time.monotonic() + (seconds or math.inf)
        for _ in range(_MAX_ATTEMPTS):  # Another download may evict the copy at once.
            future = refresh.start(partial(begin, False), joins=not fresh)
            try:
                yield from wait(future, seconds and max(deadline - time.monotonic(), 0))
            except TimeoutError:
                break
            except MultigraftError as error:  # Callers share it, and may reword it.
                raise type(error)(*error.args) from error.__cause__
            if self.is_deleted(url):
                return None
            if self.disk.use(url):
                return self.disk.link(url)
        raise OverloadedError(f"{url} is still being fetched; try again")

    def is_deleted(self, url: str) -> bool:
        """Whether the store had no adapter at `url` when it last answered."""
        snapshot = self._state(url).snapshot
        return snapshot is not None and not snapshot.files

    def expect(self, url: str, version: str) -> None:
        """Another replica has seen that version, so a copy of any other must be checked first."""
        if self.disk.version(url) != version:
            state = self._state(url)
            state.refresh, state.is_outdated = Refresh(), True

    @contextmanager
    def naming_urls(self) -> Iterator[None]:
        """Errors inside this block name an adapter's URL, in place of its folder in the cache."""
        try:
            yield
        except MultigraftError as error:
            if (message := self.disk.with_urls(str(error))) != str(error):
                error.args = (message,)
            raise

    def _reset(self) -> None:
        self._state: Callable[[str], _State] = lru_cache(_MAX_URLS)(lambda _: _State())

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
