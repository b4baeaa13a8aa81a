"""Parse the header of a safetensors file, for models and adapters alike.

The safetensors library gives out no offsets, and opens a file only by its path.
"""

import json
import math
import os
import re
import reprlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from multigraft.model.files.damage import COPY_AGAIN, HEAD_BYTES, describe_signature

_MAX_HEADER_BYTES = 10**8  # This is the format's own limit.
_MAX_AXES = 8
_DTYPE = re.compile(r"BOOL|(?:[CFIU]|BF)([1-9]\d?)(?:_\w{1,16})?", re.ASCII)  # captures the bits

# Makes the caller's exception from words that follow the file's name, such as "is empty".
MakeError = Callable[[str], Exception]


class Header(NamedTuple):
    text: bytes
    file_bytes: int


class HeaderEntry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # in bytes, from the start of the file


def read_header(file: BinaryIO, error: MakeError, max_bytes: int = _MAX_HEADER_BYTES) -> Header:
    """Read the header unparsed, and leave the file at its first tensor."""
    file_bytes = file.seek(0, os.SEEK_END)
    file.seek(0)
    header_bytes = int.from_bytes(file.read(8), "little")
    if 0 < header_bytes <= min(file_bytes - 8, max_bytes):
        return Header(file.read(header_bytes), file_bytes)
    file.seek(0)
    if substitute := describe_signature(head := file.read(HEAD_BYTES)):
        raise error(substitute)
    if head.startswith(b"PK\3\4"):
        raise error("is a zip archive or a PyTorch .bin file; unpack it, or give it its own name")
    if head[8:9] not in (b"{", b"") or not header_bytes:
        raise error(f"is damaged, since it does not begin with a header; {COPY_AGAIN}")
    if 8 + header_bytes > file_bytes:
        raise error(_describe_size(file_bytes, 8 + header_bytes))
    limit = f"{max_bytes:,}" if max_bytes % 2**20 else f"{max_bytes >> 20} MiB"
    raise error(
        f"has a header of {header_bytes:,} bytes, over the limit of {limit}; "
        "save it with fewer tensors or less metadata"
    )


def parse_header(header: Header, error: MakeError) -> list[HeaderEntry]:
    """The tensors, which are checked to lie end to end in this order and to fill the file."""
    try:
        entries, end = _entries(header.text)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as cause:
        reason = cause if isinstance(cause, _EntryError) else "its header is no table of tensors"
        raise error(f"is damaged, since {reason}; {COPY_AGAIN}") from cause
    if end != header.file_bytes:
        raise error(_describe_size(header.file_bytes, end))
    return entries


class _EntryError(ValueError):
    def __init__(self, name: str, field: str, value: Any) -> None:
        super().__init__(f"{name[:200]!r} has the impossible {field} {reprlib.repr(value)}")


def _entries(text: bytes) -> tuple[list[HeaderEntry], int]:
    """The entries, and the size of the file that they call for."""
    table = json.loads(text)
    table.pop("__metadata__", None)
    entries, first, end = [], 8 + len(text), 0
    for name, item in sorted(table.items(), key=lambda pair: pair[1]["data_offsets"]):
        shape = tuple(item["shape"])
        if len(shape) > _MAX_AXES or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
            raise _EntryError(name, "shape", shape)
        if not (dtype := _DTYPE.fullmatch(item["dtype"])):
            raise _EntryError(name, "dtype", item["dtype"])
        start, end = end, end + math.prod(shape) * int(dtype[1] or 8) // 8
        if item["data_offsets"] != [start, end]:
            raise _EntryError(name, "offsets", item["data_offsets"])
        entries.append(HeaderEntry(name, dtype[0], shape, first + start))
    return entries, first + end


def _describe_size(size: int, expected: int) -> str:
    if size < expected:
        return f"is cut short, with {size:,} of at least {expected:,} bytes; {COPY_AGAIN}"
    return (
        f"has {size:,} bytes where its header calls for {expected:,}, as when line endings are "
        "converted; copy it again as a binary file"
    )
