"""Adapters on the device. Each is one allocation: a header for each linear module, then arrays."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multigraft.backends.cuda.device import Device, host_tensor
from multigraft.backends.cuda.kernels import lora
from multigraft.backends.cuda.overflow import copy_checked
from multigraft.backends.interface import ModuleDelta
from multigraft.errors import AdapterError

_ALIGNMENT: int = lora.ALIGNMENT.value
_HEADER_FIELDS: int = lora.HEADER_FIELDS.value
_RANK_BLOCK: int = lora.RANK_BLOCK.value


class ModuleSlot(NamedTuple):
    """A linear module of the model, and the index of its header in each adapter."""

    header: int
    shape: tuple[int, ...]
    bias: NDArray[np.float32] | None


class FallbackDelta(NamedTuple):
    """A `ModuleDelta` on the device that the LoRA kernels cannot apply."""

    scale: float
    a: Tensor | None = None
    b: Tensor | None = None  # transposed
    gain: Tensor | None = None
    bias: Tensor | None = None
    input_gain: Tensor | None = None
    indices: Tensor | None = None
    values: Tensor | None = None


@dataclass(frozen=True, eq=False)
class DeviceAdapter:
    number: int  # never used again, unlike an address
    memory: Tensor
    address: int  # of `memory`
    width: int  # the highest rank that the LoRA kernels apply, padded; 0 if they apply nothing
    fallback: Mapping[str, FallbackDelta]


class _Array(NamedTuple):
    start: int
    values: Tensor
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.start + self.values.numel() * self.dtype.itemsize

    def within(self, memory: Tensor) -> Tensor:
        return memory[self.start : self.end].view(self.dtype).view(self.values.shape)


class AdapterPool:
    """Copies adapters to the device. `AdapterStore` keeps them within the adapter budget."""

    def __init__(self, device: Device, slots: Mapping[str, ModuleSlot]) -> None:
        self._device, self._slots, self._numbers = device, slots, itertools.count()

    def prepare(self, modules: Mapping[str, ModuleDelta]) -> DeviceAdapter:
        headers = np.zeros((len(self._slots), _HEADER_FIELDS), np.int32)
        end, placed = headers.nbytes, dict[str, dict[str, _Array]]()
        for name, delta in modules.items():
            placed[name] = {}
            for field, (values, dtype) in self._arrays(name, delta).items():
                start = -(-end // _ALIGNMENT) * _ALIGNMENT
                placed[name][field] = _Array(start, values, dtype)
                end = placed[name][field].end
        in_kernels = {name for name, delta in modules.items() if self._fits_kernels(name, delta)}
        for name in in_kernels:
            header, arrays = headers[self._slots[name].header], placed[name]
            header[0] = len(arrays["a"].values) if "a" in arrays else 0
            header[1] = np.float32(modules[name].scale).view(np.int32)
            for index, field in enumerate(("a", "b", "gain", "bias"), 2):
                header[index] = arrays[field].start // _ALIGNMENT if field in arrays else 0

        def fill(host: Tensor) -> None:
            host.numpy()[: headers.nbytes] = headers.view(np.uint8).ravel()
            for name, arrays in placed.items():
                for array in arrays.values():
                    copy_checked(array.within(host), array.values, name, AdapterError)

        memory = self._device.load(end, fill)
        fallback = {
            name: FallbackDelta(
                modules[name].scale, **{f: a.within(memory) for f, a in own.items()}
            )
            for name, own in placed.items()
            if name not in in_kernels
        }
        rank = int(headers[:, 0].max(initial=1)) if in_kernels else 0
        width = -(-rank // _RANK_BLOCK) * _RANK_BLOCK
        return DeviceAdapter(next(self._numbers), memory, memory.data_ptr(), width, fallback)

    def dummy(self) -> dict[str, ModuleDelta]:
        """An adapter that changes nothing, and makes every linear layer launch the LoRA kernels."""
        name, slot = next(iter(self._slots.items()))
        outputs, inputs = slot.shape
        return {name: ModuleDelta(np.zeros((64, inputs)), np.zeros((outputs, 64)))}

    def _fits_kernels(self, name: str, delta: ModuleDelta) -> bool:
        slot = self._slots.get(name)
        if slot is None or delta.rows is not None or delta.input_gain is not None:
            return False
        if delta.a is not None and delta.a.shape[1] != slot.shape[1]:
            raise ValueError(f"{name} has {slot.shape[1]} inputs, and A has {delta.a.shape[1]}")
        outputs = (delta.b, delta.gain, delta.bias)
        return all(each is None or len(each) == slot.shape[0] for each in outputs)

    def _arrays(self, name: str, delta: ModuleDelta) -> dict[str, tuple[Tensor, torch.dtype]]:
        bias, slot = delta.bias, self._slots.get(name)
        if delta.gain is not None and slot and slot.bias is not None:
            # The kernels multiply the module's own bias by the gain too, so cancel that here.
            size = len(slot.bias)
            restored = np.pad(slot.bias * (1 - delta.gain[:size]), (0, len(delta.gain) - size))
            bias = (
                restored
                if bias is None
                else restored + np.pad(bias, (0, len(restored) - len(bias)))
            )
        indices, values = delta.rows or (None, None)
        given: dict[str, tuple[NDArray[Any] | None, torch.dtype]] = {
            "a": (delta.a, self._device.dtype),
            "b": (delta.b, self._device.dtype),
            "gain": (delta.gain, torch.float32),
            "bias": (bias, torch.float32),
            "input_gain": (delta.input_gain, torch.float32),
            "indices": (indices, torch.int32),
            "values": (values, self._device.dtype),
        }
        return {
            field: (host_tensor(array).T if field == "b" else host_tensor(array), dtype)
            for field, (array, dtype) in given.items()
            if array is not None
        }
