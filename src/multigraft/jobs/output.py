"""The output file, which is also the only record of what is done."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from multigraft.errors import InvalidRequestError
from multigraft.jobs.records import OPENING, Record, decode

Span = tuple[int, int]  # an offset and a size


class Output:
    """It is locked until it is closed. It grows by appending, and is otherwise replaced whole."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        if path.exists() and not path.is_file():
            raise InvalidRequestError(f"{path} is not a regular file; name one as the output")
        self._path = Path(os.path.realpath(path))
        self._draft = self._path.with_name(f".{self._path.name}.rewrite")
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            self._lock(self._fd)
            self.check_in_place()  # Another run may have replaced it before the lock was taken.
            self._remove_draft()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._fd)

    @property
    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def records(self) -> Iterator[tuple[int, Span, Record]]:
        """Each whole line, after its number. A last one that was cut short is left out."""
        with os.fdopen(self._fd, "rb", closefd=False) as file:
            number = start = file.seek(0)
            while data := file.readline(len(OPENING)):
                number += 1
                try:
                    if data == OPENING:
                        data += file.readline()
                        if data.endswith(b"\n"):
                            yield number, (start, len(data)), decode(data)
                    elif not OPENING.startswith(data) and (start == 0 or data.strip()):
                        raise ValueError("was not written by multigraft batch")
                except ValueError as error:
                    raise InvalidRequestError(
                        f"line {number} of {self.name} {error}, so the file is left as it is; "
                        f"name another output, or delete {'that line' if start else 'this one'}"
                    ) from None
                start += len(data)

    def read(self, span: Span) -> bytes:
        return os.pread(self._fd, span[1], span[0])

    def append(self, data: bytes) -> Span:
        start, rest = self.size, memoryview(data)
        while rest:
            rest = rest[os.write(self._fd, rest) :]
        return start, len(data)

    def cut(self, size: int) -> None:
        if size < self.size:
            os.ftruncate(self._fd, size)

    def sync(self) -> None:
        os.fsync(self._fd)

    def rewrite(self, spans: Iterable[Span]) -> None:
        """Keep these alone, in this order. A kill leaves either the old file or the new one."""
        fd = os.open(self._draft, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            self._lock(fd)
            with os.fdopen(fd, "ab", closefd=False) as draft:
                draft.writelines(map(self.read, spans))
            os.fsync(fd)
            self.check_in_place()
            shutil.copymode(self._path, self._draft)
            self._draft.replace(self._path)
            self._fd, fd = fd, self._fd
        except BaseException:
            self._draft.unlink(missing_ok=True)
            raise
        finally:
            os.close(fd)

    def check_in_place(self) -> None:
        if not (self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._fd))):
            raise InvalidRequestError(
                f"another program has moved or replaced {self.name}; run the command again"
            )

    def _lock(self, fd: int) -> None:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequestError(
                f"another run is writing {self.name}; wait for it, or name another output"
            ) from None

    def _remove_draft(self) -> None:
        """One that a killed rewrite has left."""
        if self._draft.is_file() and not self._draft.is_symlink():
            with self._draft.open("rb") as file:
                if OPENING.startswith(file.read(len(OPENING))):
                    self._draft.unlink()
        if os.path.lexists(self._draft):
            raise InvalidRequestError(
                f"{self._draft} was not written by multigraft batch, which needs that name; "
                "move it, or name another output"
            )
