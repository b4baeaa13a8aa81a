"""Read a file of weights for as long as the engine runs, while others may replace the file."""

import os
import sys
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from multigraft.errors import ModelError
from multigraft.model.files.damage import describe_damage

_BLOCK_BYTES = 2**12


class WeightFile:
    """A read gives the bytes that the file held when this object was made, or raises.

    DoRA and saved modules read the base's weights again at each load. Bytes that were read before
    are known by their checksum, so `chmod`, `touch` or an identical download stops nothing.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, _stamp(path.stat())
        self._checksums: dict[tuple[int, int], int] = {}  # by start and size

    def read(self, start: int, size: int, step: int = sys.maxsize) -> NDArray[np.uint8]:
        """Each `step` bytes have their own checksum, so a whole is known from its parts' reads."""
        # A mapped file would count as resident, and would kill the process if it shrank.
        data = np.empty(size, np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                is_whole = file.readinto(data.data) == size
                is_untouched = _stamp(os.fstat(file.fileno())) == self._stamp
        except OSError as error:
            raise self._changed(f"cannot be read: {error.strerror}") from error
        for offset in range(0, size, step):
            part = data[offset : offset + step]
            key, checksum = (start + offset, part.size), _checksum(part)
            if is_whole and is_untouched:
                self._checksums.setdefault(key, checksum)
            if not is_whole or self._checksums.get(key) != checksum:
                raise self._changed(describe_damage(self.path) or "may hold other weights")
        return data

    def _changed(self, state: str) -> ModelError:
        """The message names no folder, since a client may see it."""
        return ModelError(
            f"{self.path.name} has changed since it was opened, and now {state.partition(';')[0]}; "
            "put the old file back, or restart to use the new one"
        )


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _checksum(data: NDArray[np.uint8]) -> int:
    """Summing blocks runs at the speed of memory. A hash of every byte would slow the start."""
    split = data.size - data.size % _BLOCK_BYTES
    sums = data[:split].view(np.uint64).reshape(-1, _BLOCK_BYTES // 8).sum(axis=1)
    return zlib.crc32(data[split:].data, zlib.crc32(sums.data))
