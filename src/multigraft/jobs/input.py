"""The input file, which is read once to index it and then a line at a time."""

import codecs
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Protocol

from multigraft.errors import InvalidRequestError
from multigraft.jobs.lines import MAX_LINE_BYTES, Line, parse

_CHUNK_BYTES = 1 << 16
_NUM_FIRST_LINES = 100


class Source(Protocol):
    """What a job needs of its input."""

    name: str

    def scan(self) -> Iterator[tuple[int, int, Line]]: ...

    def read(self, number: int, start: int, size: int) -> Line | None: ...

    def check_unchanged(self, trusts_times: bool = False) -> None: ...

    def changed(self) -> InvalidRequestError: ...


class InputFile:
    def __init__(self, path: Path) -> None:
        if not path.is_file():  # It is read twice, and again by a later run.
            raise InvalidRequestError(f"{path} is not a regular file; name one as the input")
        self.name, self._path = str(path), path.absolute()
        self._hash = hashlib.sha256()  # of what `scan` has read
        self._file = path.open("rb")
        self._version = _version(os.fstat(self._file.fileno()))

    def close(self) -> None:
        self._file.close()

    def scan(self) -> Iterator[tuple[int, int, Line]]:
        """Yield the offset, the size and the content of each line that is not empty."""
        check_encoding(self._file, self.name)
        self._check_layout()
        number = start = self._file.seek(0)
        first, has_request = None, False
        while data := self._next_line(MAX_LINE_BYTES + 1):
            number, last = number + 1, data
            while last and not last.endswith(b"\n"):
                last = self._next_line(_CHUNK_BYTES)
            end = self._file.tell()
            if line := parse(number, data):
                first, has_request = first or line, has_request or line.custom_id is not None
                yield start, end - start, line
            start = end
        if first is None:
            raise InvalidRequestError(f"{self.name} is empty; expected a request on each line")
        if not has_request:
            raise InvalidRequestError(
                f"no line of {self.name} is a request. See line {first.number}: {first.problem}"
            )

    def read(self, number: int, start: int, size: int) -> Line | None:
        return parse(number, os.pread(self._file.fileno(), min(size, MAX_LINE_BYTES + 1), start))

    def check_unchanged(self, trusts_times: bool = False) -> None:
        """A file that was only touched, or saved again as it was, has not changed."""
        try:
            version = _version(self._path.stat())
            if trusts_times and version == self._version:
                return
            with self._path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").digest() != self._hash.digest():
                    raise self.changed()
        except FileNotFoundError:
            raise self.changed() from None
        self._version = version

    def changed(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"{self.name} changed during the run; finish editing it, and the same command then "
            "goes on"
        )

    def _next_line(self, max_bytes: int) -> bytes:
        self._hash.update(data := self._file.readline(max_bytes))
        return data

    def _check_layout(self) -> None:
        """Refuse a JSON array or indented JSON once, in place of an error for each line."""
        head = self._file.read(_CHUNK_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
        self._file.seek(max(self._file.seek(0, os.SEEK_END) - _CHUNK_BYTES, 0))
        tail = self._file.read().rstrip()
        if head.startswith(b"[") and tail.endswith(b"]"):
            layout, selection = "is a JSON array", ".[]"
        elif head.partition(b"\n")[0].strip() == b"{" and tail.endswith(b"\n}"):
            layout, selection = "is indented JSON", "."
        else:
            return
        raise InvalidRequestError(
            f"{self.name} {layout}; expected JSON Lines, with one whole request on each line, "
            f"as jq -c '{selection}' writes it"
        )


def has_requests(path: Path) -> bool:
    """Whether one of the file's first lines is a request."""
    with suppress(InvalidRequestError, OSError), closing(InputFile(path)) as file:
        return any(not line.problem for *_, line in islice(file.scan(), _NUM_FIRST_LINES))
    return False


def check_encoding(file: BinaryIO, name: str) -> None:
    if not (encoding := json.detect_encoding(file.read(4))).startswith("utf-8"):
        raise InvalidRequestError(f"{name} is in {encoding}; save it in UTF-8")
    file.seek(0)


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
