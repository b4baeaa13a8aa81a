"""Writes the files of a multipart body into a folder as they arrive. Every method may block."""

import os
from contextlib import suppress
from io import BufferedWriter
from pathlib import Path

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException

from multigraft.errors import AdapterError
from multigraft.lora.history.local import disk_errors
from multigraft.lora.history.pushed_files import (
    GGUF_FILE,
    PUSHED_WEIGHTS,
    TORCHTUNE_MARK,
    stored_name,
)
from multigraft.lora.source.version import CONFIG_FILE

MAX_FILES = 64
_MAX_BOUNDARY_BYTES = 70  # by RFC 2046


def boundary_of(content_type: str | None) -> bytes:
    kind, options = parse_options_header(content_type)
    boundary = options.get(b"boundary", b"")
    if kind != b"multipart/form-data" or not 0 < len(boundary) <= _MAX_BOUNDARY_BYTES:
        raise HTTPException(
            415, "a push is multipart/form-data with a part for each file, as curl -F sends it"
        )
    return boundary


class FormWriter:
    def __init__(self, boundary: bytes, folder: Path) -> None:
        self._folder, self._is_whole = folder, False
        self._names: list[str] = []
        self._file: BufferedWriter | None = None
        self._field = self._value = self._disposition = b""
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_field,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._open_file,
                "on_part_data": self._on_data,
                "on_part_end": self._close_file,
                "on_end": self._on_end,
            },
        )

    def write(self, data: bytes) -> None:
        try:
            with disk_errors():
                self._parser.write(data)
        except FormParserError as error:
            raise AdapterError(f"the body is not valid multipart/form-data ({error})") from None

    def finish(self) -> None:
        if not self._is_whole:
            raise AdapterError("the body ends before its closing boundary; send it again")
        if not any(name in PUSHED_WEIGHTS for name in self._names):
            raise AdapterError(f"the push has no weights; add one of {', '.join(PUSHED_WEIGHTS)}")
        if GGUF_FILE not in self._names and CONFIG_FILE not in self._names:
            raise AdapterError(f"the push has no {CONFIG_FILE}; add it")
        if CONFIG_FILE in self._names:
            with disk_errors():  # A config that is older than its weights looks half saved.
                os.utime(self._folder / CONFIG_FILE)

    def abandon(self) -> None:
        with suppress(OSError):
            self._close_file()

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._field += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._field.lower() == b"content-disposition":
            self._disposition = self._value
        elif self._field.lower() == b"content-transfer-encoding" and (
            self._value.strip().lower() not in (b"binary", b"8bit", b"7bit")
        ):
            raise AdapterError("a part has a Content-Transfer-Encoding; send each file as it is")
        self._field = self._value = b""

    def _open_file(self) -> None:
        sent, self._disposition = parse_options_header(self._disposition)[1].get(b"filename"), b""
        if not sent:
            raise AdapterError("a part has no filename; with curl, give each as -F file=@PATH")
        if (name := stored_name(sent.decode(errors="replace"))) in self._names:
            raise AdapterError(f"the push holds {name} twice; send each file once")
        if name in PUSHED_WEIGHTS and (others := {*PUSHED_WEIGHTS} & {*self._names}):
            raise AdapterError(f"the push holds both {min(others)} and {name}; send one of them")
        if len(self._names) == MAX_FILES:
            raise HTTPException(413, f"the push is over the limit of {MAX_FILES} files")
        self._names.append(name)
        if "/" in name:
            (self._folder / name).parent.mkdir(exist_ok=True)
        self._file = (self._folder / name).open("xb")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._names[-1] == TORCHTUNE_MARK and end > start:
            raise AdapterError(f"{TORCHTUNE_MARK} is a pickle; send an empty file of that name")
        assert self._file
        self._file.write(memoryview(data)[start:end])

    def _close_file(self) -> None:
        if self._file:
            self._file.close()

    def _on_end(self) -> None:
        self._is_whole = True
