"""Follows the `--tenants` file as it changes, and keeps the last good version."""

import asyncio
import logging
import stat
import time
from contextlib import suppress
from pathlib import Path

from multigraft.errors import InvalidRequestError
from multigraft.server.tenants.table import TenantTable, parse_tenants
from multigraft.utils.pool import WorkerPool

logger = logging.getLogger("multigraft")

MAX_FILE_BYTES = 1 << 20
PATIENCE_SECONDS = 1.0  # for which requests wait for a check, before they use the old version
_POLL_SECONDS = 1.0
_SETTLE_SECONDS = 0.1  # A file that is being written may be valid YAML, with half of a key.
_TICK_SECONDS = 2.0  # Two writes this close may leave the same times on a file.


def read_tenants(path: Path) -> tuple[bytes, TenantTable]:
    try:
        return (data := _read(path)), parse_tenants(data)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"--tenants {path}: {error}") from None


class TenantsFile:
    """Use it from one event loop, which never touches the disk."""

    def __init__(self, path: Path) -> None:
        self._path, self._pool = path, WorkerPool("multigraft-tenants", 1)
        data, self.table = read_tenants(path)
        self._seen: bytes | str = data  # the last contents, or why there were none
        self._status: tuple[int, ...] | None = None  # of the file, as of `_seen`
        self._status_since = 0.0
        self._is_status_enough = False
        self._is_late = False
        self._warn_of_bare_digests()

    async def current(self) -> TenantTable:
        """The file as it is now, or its last good version."""
        if not self._is_late:
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await self._checked()
            except TimeoutError:
                if not self._is_late:
                    self._is_late = True
                    logger.warning(
                        "--tenants %s is slow to read; the old version holds.", self._path
                    )
        return self.table

    async def poll(self) -> None:
        """Report a bad version without waiting for a request, and end the wait for a slow disk."""
        while True:
            await self._checked()
            self._is_late = False
            await asyncio.sleep(_POLL_SECONDS)

    def _checked(self) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._pool.submit(self._check, "check"))

    # The rest runs on the pool's thread.

    def _check(self) -> None:
        status, now = _status(self._path), time.monotonic()
        if status != self._status:
            self._status, self._status_since = status, now
        elif self._is_status_enough:
            return
        found = self._contents()
        is_same = found == self._seen
        is_old = now > self._status_since + _TICK_SECONDS
        self._is_status_enough = is_same and is_old and isinstance(found, bytes)
        if is_same:
            return
        for _ in range(5):
            time.sleep(_SETTLE_SECONDS)
            if found == (found := self._contents()):
                self._adopt(found)
                break

    def _contents(self) -> bytes | str:
        try:
            return _read(self._path)
        except InvalidRequestError as error:
            return str(error)

    def _adopt(self, found: bytes | str) -> None:
        if found == self._seen:
            return
        self._seen = found
        try:
            if isinstance(found, str):
                raise InvalidRequestError(found)
            self.table = parse_tenants(found)
        except InvalidRequestError as error:
            logger.error("--tenants %s: %s. The old version holds.", self._path, error)
        else:
            logger.info("Read --tenants %s again: %d tenants.", self._path, self.table.num_tenants)
            self._warn_of_bare_digests()

    def _warn_of_bare_digests(self) -> None:
        if line := min(self.table.bare_digests.values(), default=0):
            logger.warning(
                "--tenants %s: line %d: 64 hex digits are read as a key's SHA-256. Write "
                "sha256:HEX to say so, or text:KEY if they are the key itself.",
                *(self._path, line),
            )


def _status(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        found = path.stat()
        return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return None


def _read(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidRequestError("it is a folder or a pipe, and not a file")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(f"it cannot be read ({error.strerror})") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidRequestError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
    return data
