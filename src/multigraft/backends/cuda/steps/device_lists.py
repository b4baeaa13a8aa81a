"""Lists that stay on the device between steps, such as block tables."""

import sys
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.steps.staging import Staging
from multigraft.backends.cuda.tables import integers
from multigraft.backends.interface import Batch

Encode = Callable[[Sequence[Any]], "array[int]"]  # checks some items, and gives their integers

_STAGING_SIZE = 2**18
_MOST_UNUSED = 4096  # lists of sequences that have left


class KeptList(NamedTuple):
    items: Sequence[Any]  # a copy, which never changes
    offset: int
    room: int  # in items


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
        self.clear()

    def clear(self) -> None:
        self._kept: dict[Hashable, KeptList] = {}
        self._end = 0

    def update(
        self, keys: Sequence[Hashable], lists: Sequence[Sequence[Any]], encode: Encode
    ) -> list[KeptList]:
        """The keys must differ. If this raises, the caller must `clear`."""
        pairs = [*zip(keys, lists, strict=True)]
        changed = [
            (key, items)
            for key, items in pairs
            if (old := self._kept.get(key)) is None or old.items != items
        ]
        is_littered = len(self._kept) > len(pairs) + _MOST_UNUSED
        if is_littered or not self._send(changed, encode):
            self.clear()
            while not self._send(pairs, encode):
                self._allocate(2 * len(self.on_host))
        return [*map(self._kept.__getitem__, keys)]

    def _send(self, changed: Sequence[tuple[Hashable, Sequence[Any]]], encode: Encode) -> bool:
        """Returns False, and changes nothing, if they do not fit."""
        kept, end, width = dict[Hashable, KeptList](), self._end, self._width
        places, values = array("i"), array("i")
        for key, given in changed:
            items, old = given[: self._longest], self._kept.get(key)
            if old and len(items) <= old.room:
                common = min(len(items), len(old.items))
                known = common if items[:common] == old.items[:common] else 0
                _, offset, room = old
            else:
                known, offset, room = 0, end, min(2 * len(items) + 16, self._longest)
                if (end := end + room * width) > len(self.on_host):
                    return False
            kept[key] = KeptList(items, offset, room)
            places.extend(range(offset + known * width, offset + len(items) * width))
            values += encode(items[known:])
        self._kept |= kept
        self._end = end
        if places:
            self.on_host[integers(places)] = integers(values)
            views = self._staging.upload({"places": integers(places), "values": integers(values)})
            self.buffer.index_put_((views("places"),), views("values"))
        return True

    def _allocate(self, size: int) -> None:
        self.buffer = self._device.empty(size, dtype=torch.int32)
        self.on_host = np.empty(size, np.int32)


def keys_of(batch: Batch) -> Sequence[int]:
    """If the inputs' own keys do not tell them apart, their places in the batch do."""
    keys = [seq_input.key for seq_input in batch]
    return keys if len(set(keys)) == len(keys) else range(-len(keys), 0)


def checked(name: str, limit: int, values: Sequence[int]) -> "array[int]":
    if values and not 0 <= min(values) <= max(values) < limit:
        raise ValueError(f"{name} run from {min(values)} to {max(values)}, outside [0, {limit})")
    return array("i", values)
