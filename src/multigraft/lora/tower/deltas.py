"""Turn an adapter's tensors for the vision tower into `TowerDeltas`."""

import hashlib
import json
from collections.abc import Mapping, Sequence

import numpy as np

from multigraft.backends.interface import ModuleDelta
from multigraft.core.adapter import TowerDeltas
from multigraft.errors import AdapterError, ModelError
from multigraft.lora.peft.deltas import module_deltas
from multigraft.lora.peft.modules import ModuleTensors
from multigraft.lora.peft.rows import Array, Read, floats


def tower_deltas(
    modules: Sequence[ModuleTensors], arrays: Mapping[str, Array], read: Read
) -> TowerDeltas | None:
    """None if nothing changes the tower. A fault here must not keep the adapter from text."""
    deltas: dict[str, ModuleDelta] = {}
    try:
        for module in modules:
            for name, whole in module_deltas([module], arrays, read):
                delta = _changes(whole, module, read)
                if any(part is not None for part in _arrays(delta)):
                    deltas[name] = delta
    except AdapterError as error:
        return _refused(str(error))
    except ModelError as error:
        return _refused(f"it needs the weights of the base's vision tower, and {error}")
    return TowerDeltas(_digest(deltas), deltas) if deltas else None


def _changes(delta: ModuleDelta, module: ModuleTensors, read: Read) -> ModuleDelta:
    """The parts that change anything. They are copies, since a view would hold the whole file."""

    def unless(array: Array | None, neutral: Array | float) -> Array | None:
        return None if array is None or (array == neutral).all() else array.copy()

    a, b = unless(delta.a, 0), unless(delta.b, 0)
    lora = ModuleDelta(a, b, delta.scale)
    is_norm = module.target.kind == "norm" and delta.gain is not None
    return (ModuleDelta() if a is None or b is None or not delta.scale else lora)._replace(
        rows=delta.rows,
        gain=unless(delta.gain, floats(read(module.target.weight)) if is_norm else 1),
        bias=unless(delta.bias, 0),
        input_gain=unless(delta.input_gain, 1),
    )


def _arrays(delta: ModuleDelta) -> list[Array | None]:
    rows = delta.rows or (None, None)
    return [delta.a, delta.b, *rows, delta.gain, delta.bias, delta.input_gain]


def _digest(deltas: Mapping[str, ModuleDelta]) -> str:
    digest = hashlib.sha256()
    for name, delta in deltas.items():
        arrays = _arrays(delta)
        layout = [None if x is None else (x.dtype.char, x.shape) for x in arrays]
        digest.update(json.dumps([name, delta.scale, layout]).encode())
        for array in arrays:
            if array is not None:
                digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()


def _refused(reason: str) -> TowerDeltas:
    reason = f"the adapter cannot be used with images: {reason}"
    return TowerDeltas(hashlib.sha256(ascii(reason).encode()).hexdigest(), {}, reason)
