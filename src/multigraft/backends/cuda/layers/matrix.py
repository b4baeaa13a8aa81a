"""The matrix of a fused projection, whose parts may each have their own format."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import experts
from multigraft.backends.cuda.quantized.matrix import QuantizedMatrix

Table = Tensor | QuantizedMatrix  # Either has a length, and gives the rows that it is indexed with.


class Matrix:
    """Each segment takes one GEMM. In a mixture, it has the rows of each expert in turn."""

    def __init__(self, device: Device, segments: Sequence[Table], num_experts: int) -> None:
        self._device, self.segments, self._num_experts = device, segments, num_experts
        self._widths = [len(each) // num_experts for each in segments]
        self.width = sum(self._widths)

    def split_biases(self, biases: Tensor | None) -> Sequence[Tensor | None]:
        if biases is None:
            return [None] * len(self.segments)
        by_expert = biases.view(self._num_experts, -1)
        return [each.flatten().clone() for each in by_expert.split(self._widths, 1)]

    def linear(self, x: Tensor, biases: Sequence[Tensor | None]) -> Tensor:
        return _joined(
            [
                functional.linear(x, each, bias)
                if isinstance(each, Tensor)
                else each.linear(x, bias)
                for each, bias in zip(self.segments, biases, strict=True)
            ]
        )

    def linear_float32(self, x: Tensor, biases: Sequence[Tensor | None], y: Tensor) -> None:
        for each, bias, own in zip(self.segments, biases, y.split(self._widths, 1), strict=True):
            if isinstance(each, Tensor):
                self._device.gemm_float32(x, each, own)
                if bias is not None:
                    own += bias
            else:
                each.multiply(x, bias, own)

    def grouped_gemm(
        self, x: Tensor, biases: Sequence[Tensor | None], routes: experts.Routes
    ) -> Tensor:
        shape = self._num_experts, -1, x.shape[1]
        return _joined(
            [
                experts.grouped_gemm(x, each.view(shape), bias, routes)
                if isinstance(each, Tensor)
                else each.grouped_gemm(x, bias, routes)
                for each, bias in zip(self.segments, biases, strict=True)
            ]
        )


def _joined(columns: list[Tensor]) -> Tensor:
    return torch.cat(columns, 1) if columns[1:] else columns[0]
