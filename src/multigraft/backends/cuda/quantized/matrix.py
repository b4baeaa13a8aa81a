"""A quantized matrix on the device, and the choice of a GEMM for it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import fp8
from multigraft.backends.cuda.kernels import quantized as kernels
from multigraft.backends.cuda.kernels.experts import Routes
from multigraft.backends.cuda.quantized.packing import PLANE, WHOLE_ROW, Piece, stack

_SCRATCH_VALUES = 2**25  # dequantized at a time
_SCRATCH_ROWS_MULTIPLE = 64


class QuantizedMatrix:
    """`experts` holds the pieces of each expert, which share one order of inputs."""

    def __init__(self, device: Device, experts: Sequence[Sequence[Piece]], inputs: int) -> None:
        self._device, self._inputs = device, inputs
        self._packed = packed = stack([piece for pieces in experts for piece in pieces], device)
        self._orders = self._columns = self._fp8_scales = None
        if any(pieces[0].order is not None for pieces in experts):
            # A column that is padding names the input after the last.
            orders = np.full((len(experts), packed.num_blocks * 2 * PLANE), inputs)
            for row, (first, *_) in zip(orders, experts, strict=True):
                order = np.arange(inputs) if first.order is None else first.order
                row[: len(order)] = order
            self._orders = device.tensor(orders, torch.int32)
            self._columns = device.tensor(orders[0].argsort()[:inputs], torch.int32)
        elif experts[0][0].format.has_fp8_inputs and self._suits_scaled_mm():
            is_bfloat16 = packed.scales.dtype == torch.int16
            scales = packed.scales.view(torch.bfloat16) if is_bfloat16 else packed.scales
            self._fp8_scales = scales[:, :, 0].float().contiguous()

    def __len__(self) -> int:
        return self._packed.height

    def __getitem__(self, ids: Tensor) -> Tensor:
        """Rows, in float32."""
        width = self._inputs if self._orders is None else self._orders.shape[1]
        rows = self._device.empty(len(ids), width, dtype=torch.float32)
        kernels.dequantize(self._packed, ids.contiguous(), rows)
        return rows if self._columns is None else rows.index_select(1, self._columns)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._fp8_scales is None:
            return self.multiply(x, bias, self._device.empty(len(x), len(self)))
        weight = self._packed.codes.view(torch.float8_e4m3fn)
        codes, scales = fp8.quantize_rows(x.contiguous(), weight.shape[1])
        y = torch._scaled_mm(codes, weight.T, scales, self._fp8_scales, out_dtype=x.dtype)
        return y if bias is None else y.add_(bias)

    def multiply(self, x: Tensor, bias: Tensor | None, y: Tensor) -> Tensor:
        """`y` may be in float32, and may be some columns of a wider tensor."""
        if self._orders is not None:
            is_padded = self._orders.shape[1] > self._inputs
            x = (functional.pad(x, (0, 1)) if is_padded else x).index_select(1, self._orders[0])
        if len(x) <= kernels.most_rows(x.device):
            kernels.gemm(x.contiguous(), self._packed, bias, y, self._device.num_cores)
            return y
        count = _SCRATCH_ROWS_MULTIPLE * max(
            _SCRATCH_VALUES // (_SCRATCH_ROWS_MULTIPLE * x.shape[1]), 1
        )
        scratch = self._device.empty(min(count, len(self)), x.shape[1])
        for first in range(0, len(self), count):
            weight = kernels.dequantize(self._packed, first, scratch[: len(self) - first])
            if y.dtype == torch.float32:
                self._device.gemm_float32(x, weight, y[:, first : first + count])
            else:
                torch.mm(x, weight.T, out=y[:, first : first + count])
        return y if bias is None else y.add_(bias)

    def grouped_gemm(self, x: Tensor, biases: Tensor | None, routes: Routes) -> Tensor:
        return kernels.grouped_gemm(x, self._packed, self._orders, biases, routes)

    def _suits_scaled_mm(self) -> bool:
        """Scales of blocks would need a card of 9.0 and CUDA 12.9, so those stay weight-only."""
        is_by_row = self._packed.group == WHOLE_ROW
        return is_by_row and len(self) % 16 == 0 and self._device.capability >= (8, 9)
