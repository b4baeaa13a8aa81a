"""Loads a vision tower at the first image, and makes each image ready for it."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from multigraft.backends.interface import Backend, Encoding, ModuleDelta, TowerBackend
from multigraft.core.adapter import TowerDeltas
from multigraft.core.images.keys import TowerBlend
from multigraft.core.images.spans import ImageRef
from multigraft.core.images.task import EncodingFactories
from multigraft.errors import AdapterError
from multigraft.model.operands import Buffer, Weight
from multigraft.model.vision.tower import Floats, Tower

logger = logging.getLogger("multigraft")


@dataclass(frozen=True, eq=False)
class _Prepared:
    weights: object  # from the tower's back end


class LazyTower:
    """Worker threads call this while steps run. After a load that fails, the next call tries."""

    def __init__(
        self, backend: Backend, tower: Tower, read: Callable[[Weight], NDArray[Any]]
    ) -> None:
        self._backend, self._tower, self._read = backend, tower, read
        self._loaded: tuple[TowerBackend, Floats] | None = None  # with the position table
        self._adapters = WeakValueDictionary[str, _Prepared]()  # Only open tasks keep them.
        self._lock = threading.Lock()

    def prepare(self, image: ImageRef, blend: TowerBlend) -> EncodingFactories:
        if refusal := next((deltas.refusal for deltas, _ in blend if deltas.refusal), ""):
            raise AdapterError(refusal)
        backend, table = self._load()
        adapters = []
        for deltas, strength in blend:
            if delta := deltas.modules.get(self._tower.table.module):
                table = _changed_table(table, delta, strength)
            if deltas.modules.keys() - {self._tower.table.module}:
                adapters.append((self._adapter(backend, deltas), strength))
        inputs = (self._tower.inputs(patches, table) for patches in image.read())
        return [partial(_start, backend, each, adapters) for each in inputs]

    def _load(self) -> tuple[TowerBackend, Floats]:
        with self._lock:
            if not self._loaded:
                started = time.monotonic()
                table = np.array(self._read(self._tower.table), np.float32)
                self._loaded = self._backend.load_tower(self._tower, self._read), table
                logger.info("Loaded the vision tower in %.1f s.", time.monotonic() - started)
            return self._loaded

    def _adapter(self, backend: TowerBackend, deltas: TowerDeltas) -> _Prepared:
        """Two threads may both prepare an adapter, so that none waits for another tenant's."""
        if prepared := self._adapters.get(deltas.digest):
            return prepared
        table = self._tower.table.module
        modules = {name: delta for name, delta in deltas.modules.items() if name != table}
        prepared = _Prepared(backend.prepare_adapter(modules))
        with self._lock:
            return self._adapters.setdefault(deltas.digest, prepared)


def _start(
    backend: TowerBackend, inputs: dict[Buffer, Floats], adapters: list[tuple[_Prepared, float]]
) -> Encoding:
    return backend.start(inputs, [(each.weights, strength) for each, strength in adapters])


def _changed_table(table: Floats, delta: ModuleDelta, strength: float) -> Floats:
    """As `ModuleDelta` defines it for an embedding."""
    table = table.copy()
    if delta.rows:
        table[delta.rows.indices] += strength * delta.rows.values.astype(np.float32)
    if delta.a is not None and delta.b is not None:
        a, b = delta.a.astype(np.float32), delta.b.astype(np.float32)
        # BLAS would start threads of its own, and its sums depend on their number.
        table += strength * delta.scale * np.einsum("rp,or->po", a, b)
    if delta.gain is not None:
        table *= delta.gain
    return table
