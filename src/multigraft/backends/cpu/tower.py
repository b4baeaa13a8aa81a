"""A vision tower on the CPU. Each piece of an encoding is one native call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.backends.cpu import _native
from multigraft.backends.cpu.binding import Binding
from multigraft.backends.interface import ModuleDelta
from multigraft.model.operands import Buffer, Weight
from multigraft.model.ops import AttendAll, TowerOp
from multigraft.model.vision.tower import Tower

_GetRunner = Callable[[], _native.Runner]  # The decoder's lends its threads. A fork replaces it.


@dataclass(frozen=True)
class CpuEncoding:
    _encoding: _native.Encoding
    _runner: _GetRunner
    _width: int

    def run(self, stage: int, rows: range) -> None:
        self._runner().encode(self._encoding, stage, rows.start, rows.stop)

    def result(self) -> NDArray[Any]:
        return np.frombuffer(self._encoding.result(), np.float32).reshape(-1, self._width)


class CpuTower:
    def __init__(
        self,
        tower: Tower,
        read: Callable[[Weight], NDArray[Any]],
        isa: str,
        bfloat16: bool,
        runner: _GetRunner,
    ) -> None:
        # One thread packs the weights, since steps have the others.
        self._binding = Binding(tower.ops, read, isa, bfloat16, None, 1, is_tower=True)
        self._carried = [self._binding.buffer(each) for each in _carried(tower.ops)]
        self._inputs = [each for each in (tower.pixels, tower.residual, tower.angles) if each]
        self._buffers = [self._binding.buffer(each) for each in self._inputs]
        self._output: Buffer = vars(tower.ops[-1])["dst"]
        self._runner = runner

    def prepare_adapter(self, modules: Mapping[str, ModuleDelta]) -> object:
        return self._binding.adapter(modules)

    def start(
        self, inputs: Mapping[Buffer, NDArray[Any]], adapters: Sequence[tuple[object, float]]
    ) -> CpuEncoding:
        arrays = [np.ascontiguousarray(inputs[each], np.float32) for each in self._inputs]
        encoding = _native.Encoding(
            self._binding.model,
            list(zip(self._buffers, arrays, strict=True)),
            self._carried,
            self._binding.buffer(self._output),
            adapters,
        )
        return CpuEncoding(encoding, self._runner, self._output.width)


def _carried(ops: Sequence[TowerOp]) -> set[Buffer]:
    """The buffers that a stage reads before it writes them, which need all of a crop's rows.

    An attention's own input is not one: the stage before it ends by storing that as its KV.
    """
    carried: set[Buffer] = set()
    written: set[Buffer | None] = set()
    for op in ops:
        carried.update(set(op.reads) - written)
        if isinstance(op, AttendAll):
            written.clear()
        written.add(op.replaces)
    return carried
