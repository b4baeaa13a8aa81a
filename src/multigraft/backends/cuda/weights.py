"""Puts a model's weights on the device, and numbers the modules that adapters can change."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multigraft.backends.cuda.adapters import ModuleSlot
from multigraft.backends.cuda.device import Device, host_tensor
from multigraft.backends.cuda.kernels import lora
from multigraft.model.operands import Projection, Weight

Read = Callable[[Weight], NDArray[Any]]


class Weights:
    def __init__(self, device: Device, read: Read) -> None:
        self.device, self.read = device, read
        self.slots: dict[str, ModuleSlot] = {}
        self._matrices: dict[tuple[Weight, ...], Tensor] = {}  # so that a tied head is held once

    def matrix(self, parts: tuple[Weight, ...]) -> Tensor:
        """Stack the parts of a fused projection into one matrix."""
        if parts not in self._matrices:
            heights = [part.shape[0] for part in parts]
            matrix = self.device.empty(sum(heights), parts[0].shape[1])
            for part, rows in zip(parts, matrix.split(heights), strict=True):
                rows.copy_(host_tensor(self.read(part)))
            self._matrices[parts] = matrix
        return self._matrices[parts]

    def vector(self, weight: Weight) -> Tensor:
        return self.device.tensor(self.read(weight), torch.float32)

    def biases(self, parts: Sequence[Projection], dtype: torch.dtype | None) -> Tensor | None:
        """The parts' biases side by side, if any has one."""
        if not any(part.bias for part in parts):
            return None
        values = [
            self.read(p.bias).astype(np.float32) if p.bias else np.zeros(p.weight.shape[0])
            for p in parts
        ]
        return self.device.tensor(np.hstack(values), dtype)

    def add_modules(self, experts: Sequence[Sequence[Projection]]) -> lora.LoraModules:
        first = len(self.slots)
        for part in (part for parts in experts for part in parts):
            bias = self.read(part.bias).astype(np.float32) if part.bias else None
            self.slots[part.module] = ModuleSlot(len(self.slots), part.weight.shape, bias)
        return lora.LoraModules(first, tuple(part.weight.shape[0] for part in experts[0]))
