"""The disk cache of adapters from object stores, which several processes may share.

`copies/` holds folders that never change, and `links/` a link for each URL to its present copy.
A download lies in `partial/`, and is locked for as long as its process lives.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.remote.naming import remember
from multigraft.lora.remote.store import Objects, endpoint
from multigraft.utils.disk import flush

_GRACE_SECONDS = 2.0  # for which a new copy is kept, so that its requests can read it
_ADDED = ".added"
_COPY = re.compile(r"[0-9a-f]{32}-(?P<version>[0-9a-f]{32})-(?P<size>\d+)")


class DiskCache:
    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root, self._max_bytes = root, max_bytes
        self._endpoint = endpoint()

    def link(self, url: str) -> Path:
        """It leads nowhere unless the adapter is cached."""
        return self._root / "links" / self._hash(url)

    def use(self, url: str) -> bool:
        """Whether the adapter is cached. It becomes the last to be evicted."""
        try:
            os.utime(link := self.link(url))
        except OSError:
            return False
        remember(self._root, link.name, url)
        return True

    def added_ns(self, url: str) -> int | None:
        """When the present copy came into the cache, which tells it from one that was evicted."""
        with suppress(OSError):
            return (self.link(url) / _ADDED).stat().st_mtime_ns
        return None

    def version(self, url: str) -> str | None:
        """A hash of the cached copy's ETags, which is the same on every machine."""
        match = _COPY.fullmatch(self.link(url).resolve().name)
        return match["version"] if match else None

    def require_fit(self, subject: str, size: int) -> None:
        if size > self._max_bytes:
            raise AdapterError(
                f"{subject} has {size:,} bytes to fetch, and the disk cache holds "
                f"{self._max_bytes:,}; raise adapter_cache_bytes (--adapter-cache-bytes)"
            )

    def copy_of(self, url: str, files: Objects) -> Path:
        """Where these files lie once they have been added."""
        self.require_fit(url, size := sum(stamp.size for stamp in files.values()))
        remember(self._root, key := self._hash(url), url)
        version = _hash(sorted((name, stamp.size, stamp.etag) for name, stamp in files.items()))
        return self._root / "copies" / f"{key}-{version}-{size}"

    @contextmanager
    def partial(self) -> Iterator[Path]:
        """An empty folder, which is deleted at the end unless it has been added."""
        folder = self._scratch()
        with _disk_errors(), ExitStack() as stack:
            with self._locked():
                self._delete_abandoned()
                folder.mkdir()
                stack.enter_context(_flock(folder))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder

    def add(self, folder: Path, copy: Path) -> None:
        """Only a finished download evicts, so a store that stalls costs no cached adapter."""
        with _disk_errors():
            flush(*folder.rglob("*"), folder)
            while True:
                with self._locked():
                    if copy.exists():  # Another process was faster.
                        return
                    if self._make_room(_size(copy)):
                        (folder / _ADDED).touch()
                        folder.rename(copy)
                        return
                time.sleep(_GRACE_SECONDS / 20)

    def point(self, url: str, copy: Path | None, seen_ns: int) -> None:
        """Record what the store held at `seen_ns`, unless a later state has been recorded."""
        link = self.link(url)
        if not copy and not link.is_symlink():
            return
        with _disk_errors(), self._locked():
            with suppress(FileNotFoundError):
                if link.exists() and seen_ns < link.lstat().st_mtime_ns <= time.time_ns():
                    return
            if not copy:
                link.unlink(missing_ok=True)
                return
            (new := self._scratch()).symlink_to(f"../copies/{copy.name}")
            os.utime(new, ns=(seen_ns, seen_ns), follow_symlinks=False)
            new.replace(link)

    def save_names(self, url: str, names: list[str]) -> None:
        with self.partial() as folder:
            (file := folder / "names").write_text(json.dumps(names))
            file.replace(self._root / "names" / self._hash(url))

    def saved_names(self, url: str) -> list[str]:
        """The adapters that lay below `url` when it was last listed."""
        with suppress(OSError, ValueError):
            return list(json.loads((self._root / "names" / self._hash(url)).read_text()))
        return []

    def _hash(self, url: str) -> str:
        return _hash([self._endpoint, url])

    def _scratch(self) -> Path:
        return self._root / "partial" / uuid.uuid4().hex

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        for name in ("copies", "links", "names", "partial"):
            (folder := self._root / name).mkdir(0o700, exist_ok=True)
            folder.chmod(0o700)  # This fails for a folder of another user's.
        with _flock(self._root / "copies"):
            yield

    def _make_room(self, size: int) -> bool:
        copies = [path for path in (self._root / "copies").iterdir() if _COPY.fullmatch(path.name)]
        if (excess := size + sum(map(_size, copies)) - self._max_bytes) <= 0:
            return True
        evicted = []
        for copy in sorted(copies, key=lambda path: path.stat().st_mtime_ns):
            if excess > 0 and not _is_new(copy):
                evicted.append(copy)
                excess -= _size(copy)
        if excess > 0:
            return False
        for copy in evicted:  # The rename comes first, so that no request sees half a folder.
            shutil.rmtree(copy.rename(self._scratch()))
        for link in (self._root / "links").iterdir():
            if not link.exists():
                link.unlink()
        return True

    def _delete_abandoned(self) -> None:
        for path in (self._root / "partial").iterdir():
            with suppress(OSError):
                if path.is_symlink():
                    path.unlink()
                with _flock(path, fcntl.LOCK_NB):
                    shutil.rmtree(path)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _size(copy: Path) -> int:
    return int(copy.name.rpartition("-")[2])


def _is_new(copy: Path) -> bool:
    with suppress(FileNotFoundError):
        return abs(time.time() - (copy / _ADDED).stat().st_mtime) < _GRACE_SECONDS
    return False


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _flock(path: Path, flags: int = 0) -> Iterator[None]:
    with _opened(path) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may have the descriptor too.


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OverloadedError(
            f"the disk cache of adapters cannot be written ({error.strerror}); "
            "adapter_cache_dir (--adapter-cache-dir) must be this user's, and have room"
        ) from None
