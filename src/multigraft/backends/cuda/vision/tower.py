"""A vision tower on one device, in the memory that the decoder has left."""

import math
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from multigraft.backends.cuda.adapters import AdapterPool, DeviceAdapter
from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import lora
from multigraft.backends.cuda.steps.lora_mapping import blends_of
from multigraft.backends.cuda.vision.encoding import CudaEncoding
from multigraft.backends.cuda.vision.memory import ADVICE, on_device
from multigraft.backends.cuda.vision.stages import Stage, bind_stages
from multigraft.backends.cuda.weights import Read, Weights
from multigraft.backends.formats import NONE_QUANTIZED
from multigraft.backends.interface import ModuleDelta
from multigraft.errors import ModelError
from multigraft.model.operands import Buffer
from multigraft.model.vision.tower import Tower


class CudaTower:
    def __init__(self, tower: Tower, read: Read, device: Device, spare_bytes: int) -> None:
        """`spare_bytes` is the memory that neither steps, adapters nor the cache count on."""
        shapes = [weight.shape for op in tower.ops for weight in op.weights]
        if (size := sum(map(math.prod, shapes)) * device.dtype.itemsize) > spare_bytes:
            raise ModelError(
                f"the vision tower takes {size:,} bytes of GPU memory, and "
                f"{max(spare_bytes, 0):,} are left; {ADVICE}"
            )
        self._device, self._merge_count = device, tower.merge_size**2
        self._inputs = [*filter(None, (tower.pixels, tower.residual, tower.angles))]
        weakref.finalize(self, _release, device, vars(self), os.getpid()).atexit = False
        self._stages, self._pool = on_device(device, partial(_load, tower, read, device))
        if device.is_gpu:  # Triton's interpreter compiles nothing, and serves one thread at a time.
            self.warm_up()

    def prepare_adapter(self, modules: Mapping[str, ModuleDelta]) -> DeviceAdapter:
        return on_device(self._device, partial(self._pool.prepare, modules))

    def start(
        self, inputs: Mapping[Buffer, NDArray[Any]], adapters: Sequence[tuple[object, float]]
    ) -> CudaEncoding:
        given = self._merge_count, {each: inputs[each] for each in self._inputs}
        new = partial(CudaEncoding, self._device, self._stages, *given, blends_of([adapters]))
        return on_device(self._device, new)

    def warm_up(self) -> None:
        """Compile the kernels on the loading thread, so that no running request waits for that."""
        # So many rows take both shapes of LoRA tile, before the merge and after it.
        rows = range((lora.SHAPES[-1].rows + 1) * self._merge_count)
        inputs = {each: np.zeros((len(rows), each.width), np.float32) for each in self._inputs}
        encoding = self.start(inputs, [(self.prepare_adapter(self._pool.dummy()), 1.0)])
        for stage in range(len(self._stages)):
            encoding.run(stage, rows)
        encoding.result()


def _load(tower: Tower, read: Read, device: Device) -> tuple[list[Stage], AdapterPool]:
    weights = Weights(device, read, {}, NONE_QUANTIZED)
    return bind_stages(tower, weights), AdapterPool(device, weights.slots)


def _release(device: Device, attributes: dict[str, object], owner: int) -> None:
    """Free a dropped tower's memory, which PyTorch would keep from other programs."""
    if os.getpid() == owner:
        with suppress(RuntimeError), device.current():  # A lost device has nothing to free.
            attributes.clear()
            device.empty_cache()
