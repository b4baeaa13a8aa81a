"""Lists that stay on the device between steps, such as block tables."""

import itertools
import sys
from array import array
from collections.abc import Callable, Hashable, Sequence
from operator import is_not
from typing import Any

import numpy as np
import torch

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.steps.staging import Staging
from multigraft.backends.cuda.steps.tables import Table, column, integers

Encode = Callable[[Sequence[Any]], "array[int]"]  # checks some items, and gives their integers

_STAGING_SIZE = 2**18
_MOST_UNUSED = 4096  # lists of sequences that have left


class DeviceLists:
    """A cache: each list is compared with what its key held, and only the difference is sent.

    Lists lie one after another in `buffer`, with room to grow. When it is full, all are forgotten
    and those in use are sent again. It is replaced only if those alone do not fit.
    """

    def __init__(self, device: Device, size: int, width: int = 1, longest: int = sys.maxsize):
        """An item is `width` integers. No list is kept past `longest` items."""
        self._device, self._width, self._longest = device, width, longest
        self._staging = Staging(device, _STAGING_SIZE)
        self._allocate(size)

    def clear(self) -> None:
        self._copies: dict[Hashable, Sequence[Any]] = {}
        self._offsets: dict[Hashable, int] = {}
        self._rooms: dict[Hashable, int] = {}
        self._end = 0

    def update(
        self, keys: Sequence[Hashable], lists: Sequence[Sequence[Any]], encode: Encode
    ) -> tuple[Table, list[int]]:
        """Return each list's offset, and the indices of those that did more than grow or shrink.

        The keys must differ. If this raises, the caller must `clear`.
        """
        # Only an immutable list is its own copy, and it needs no comparing.
        changed, replaced, may_differ = [], [], map(is_not, map(self._copies.get, keys), lists)
        for index in itertools.compress(itertools.count(), may_differ):
            if (old := self._copies.get(keys[index])) == lists[index]:
                continue
            items, old = lists[index][: self._longest], old or ()
            known = min(len(items), len(old))
            if not known or items[:known] != old[:known]:
                known = 0
                replaced.append(index)
            changed.append((keys[index], items, known))
        is_littered = len(self._copies) > len(keys) + _MOST_UNUSED
        if is_littered or not self._send(changed, encode):
            whole = [(key, own[: self._longest], 0) for key, own in zip(keys, lists, strict=True)]
            self.clear()
            while not self._send(whole, encode):
                self._allocate(2 * len(self.on_host))
        return column(map(self._offsets.__getitem__, keys)), replaced

    def _send(self, changed: Sequence[tuple[Hashable, Sequence[Any], int]], encode: Encode) -> bool:
        """Each list comes with how much of it is known. Returns whether they fit."""
        places, values, width = array("i"), array("i"), self._width
        for key, items, known in changed:
            if len(items) > self._rooms.get(key, -1):
                known, room = 0, min(2 * len(items) + 16, self._longest)
                self._offsets[key], self._rooms[key] = self._end, room
                self._end += room * width
                if self._end > len(self.on_host):
                    return False
            self._copies[key], offset = items, self._offsets[key]
            places.extend(range(offset + known * width, offset + len(items) * width))
            values += encode(items[known:])
        if places:
            self.on_host[integers(places)] = integers(values)
            views = self._staging.upload({"places": integers(places), "values": integers(values)})
            self.buffer.index_put_((views("places"),), views("values"))
        return True

    def _allocate(self, size: int) -> None:
        self.buffer = self._device.empty(size, dtype=torch.int32)
        self.on_host = np.empty(size, np.int32)
        self.clear()


def checked(name: str, limit: int, values: Sequence[int]) -> "array[int]":
    if values and not 0 <= min(values) <= max(values) < limit:
        raise ValueError(f"{name} run from {min(values)} to {max(values)}, outside [0, {limit})")
    return array("i", values)
