"""Parse the header of a GGUF file, for models and adapters alike.

The gguf package's reader makes two mapped arrays for every string, so 150,000 tokens cost it about
9 seconds and 500 MB. It also believes any count, and opens a file only by its path.
"""

import math
import os
import struct
from typing import Any, BinaryIO, NamedTuple

from multigraft.model.files.damage import COPY_AGAIN, HEAD_BYTES, describe_signature
from multigraft.model.files.safetensors_header import MakeError
from multigraft.model.gguf.blocks import TensorType, find_type

MAGIC = b"GGUF"
_MAX_HEADER_BYTES = 2**27
_MAX_VALUES = 2**22  # A vocabulary of 260,000 tokens, with its merges, has about a million.
_MAX_ENTRIES = 2**16  # of keys, and of tensors
_MAX_AXES = 4
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class Entry(NamedTuple):
    name: str
    type: TensorType
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of ggml's
    start: int  # in bytes, from the start of the file

    @property
    def size(self) -> int:
        return self.type.size(self.shape)


class Header(NamedTuple):
    metadata: dict[str, Any]  # numbers, booleans, strings, and lists of one of those
    entries: list[Entry]  # in the order of their bytes, which are all in the file
    size: int  # in bytes


def read_header(file: BinaryIO, error: MakeError, max_bytes: int = _MAX_HEADER_BYTES) -> Header:
    reader = _Reader(file, error, max_bytes)
    reader.check_version()
    num_tensors, num_keys = reader.numbers("Q", 2)
    if max(num_tensors, num_keys) > _MAX_ENTRIES:
        raise reader.damaged(f"it claims {num_tensors:,} tensors and {num_keys:,} keys")
    metadata: dict[str, Any] = {}
    for _ in range(num_keys):
        if (key := reader.string()) in metadata:
            raise reader.damaged(f"it has the key {key[:200]!r} twice")
        metadata[key] = reader.value(key)
    entries = sorted((reader.entry() for _ in range(num_tensors)), key=lambda entry: entry.start)
    alignment, size = metadata.get("general.alignment", 32), file.tell()
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise reader.damaged("its general.alignment is no power of two")
    first = size + -size % alignment
    _check_layout(entries, alignment, first, reader)
    return Header(metadata, [e._replace(start=first + e.start) for e in entries], size)


def read_general(file: BinaryIO, error: MakeError) -> dict[str, Any]:
    """The leading `general.` keys, which say what a file is, without the cost of its vocabulary."""
    reader, general = _Reader(file, error, _MAX_HEADER_BYTES), {}
    reader.check_version()
    for _ in range(min(reader.numbers("Q", 2)[1], _MAX_ENTRIES)):
        if not (key := reader.string()).startswith("general."):
            break
        general[key] = reader.value(key)
    return general


def _check_layout(entries: list[Entry], alignment: int, first: int, reader: "_Reader") -> None:
    """As llama.cpp demands, the tensors lie end to end but for their padding."""
    end, names = 0, set()
    for entry in entries:
        if entry.name in names:
            raise reader.damaged(f"it has the tensor {entry.name[:200]!r} twice")
        if entry.start != end + -end % alignment:
            fault = "overlaps another" if entry.start < end else "is out of its place"
            raise reader.damaged(f"the tensor {entry.name[:200]!r} {fault}")
        names.add(entry.name)
        end = entry.start + entry.size
    if entries and first + end > reader.file_bytes:
        raise reader.cut_short(first + end)


class _Reader:
    """Each size is checked against the file and the limits before anything is allocated."""

    def __init__(self, file: BinaryIO, error: MakeError, max_bytes: int) -> None:
        self._file, self._error, self._max_bytes = file, error, max_bytes
        self.file_bytes = file.seek(0, os.SEEK_END)
        self._position, self._num_values = file.seek(0), 0

    def damaged(self, reason: str) -> Exception:
        return self._error(f"is damaged, since {reason}; {COPY_AGAIN}")

    def cut_short(self, expected: int) -> Exception:
        sizes = f"{self.file_bytes:,} of at least {expected:,} bytes"
        return self._error(f"is cut short or damaged, with {sizes}; {COPY_AGAIN}")

    def check_version(self) -> None:
        head = self._file.read(HEAD_BYTES)
        if head[:4] in (b"lmgg", b"fmgg", b"tjgg", b"algg"):
            raise self._error("is in the GGML format that came before GGUF; use a newer release")
        if not head.startswith(MAGIC):
            unknown = f"is not a GGUF file, since it does not begin with 'GGUF'; {COPY_AGAIN}"
            raise self._error(describe_signature(head) or unknown)
        self._position = self._file.seek(len(MAGIC))
        (version,) = self.numbers("I")
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise self._error("is a big-endian GGUF file; use the little-endian release")
        if version not in (2, 3):
            advice = "use a newer release" if version == 1 else COPY_AGAIN
            raise self._error(f"has GGUF version {version}, and only 2 and 3 are read; {advice}")

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(f"<{code}")))

    def string(self) -> str:
        # Some vocabularies have tokens that are not UTF-8.
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def value(self, key: str) -> Any:
        (kind,), count = self.numbers("I"), 1
        if is_list := kind == _ARRAY:
            (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind != _STRING and kind not in _NUMBERS:
            raise self.damaged(f"the key {key[:200]!r} has the impossible type {kind}")
        self._num_values += count
        if self._num_values > _MAX_VALUES:
            raise self.damaged(f"{key[:200]!r} takes its metadata over {_MAX_VALUES:,} values")
        if kind == _STRING:
            values = [self.string() for _ in range(count)]
        else:
            values = list(self.numbers(_NUMBERS[kind], count))
        return values if is_list else values[0]

    def entry(self) -> Entry:
        name, (num_axes,) = self.string(), self.numbers("I")
        tensor = f"the tensor {name[:200]!r}"
        if num_axes > _MAX_AXES:
            raise self.damaged(f"{tensor} has {num_axes:,} axes")
        shape = self.numbers("Q", num_axes)[::-1] or (1,)
        (number,), (start,) = self.numbers("I"), self.numbers("Q")
        if isinstance(kind := find_type(number), str):
            raise self._error(
                f"has {tensor} in ggml's type {kind}, which is not supported; use another "
                "quantization, such as Q4_K_M"
            )
        if shape[-1] % kind.block_values or not 0 < math.prod(shape) < 2**63:
            raise self.damaged(f"{tensor} has the shape {shape}, which {kind.name} cannot hold")
        return Entry(name, kind, shape, start)

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > self.file_bytes:
            raise self.cut_short(self._position)
        if self._position > self._max_bytes:
            raise self.damaged(f"its header is over the limit of {self._max_bytes:,} bytes")
        if len(data := self._file.read(size)) < size:
            raise self._error(f"was cut short while it was read; {COPY_AGAIN}")
        return data
