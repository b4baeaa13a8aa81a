"""Make `int8` and `int4` from floats, by the CPU back end's rule. The device does the search."""

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from multigraft.model.quantized.values import Format, Quantized

# The levels at which a 4-bit group's extreme value is tried.
_REACHES = -8.0, -8.3, -8.6, -9.0, -7.7, -7.4, -7.0, 7.0, 7.4


def rounded(values: Tensor, own: Format) -> Quantized:
    rows, inputs = values.shape
    groups = functional.pad(values.float(), (0, -inputs % own.group)).view(rows, -1, own.group)
    low, high = (-8, 7) if own.bits == 4 else (-127, 127)
    scales = _best_scales(groups) if own.bits == 4 else groups.abs().amax(-1, keepdim=True) / high
    # A value that is not finite makes its scale NaN, and so ends the requests that it reaches.
    scales = (scales + (0 * groups).sum(-1, keepdim=True)).bfloat16()
    levels = _levels(groups / scales, low, high).view(rows, -1)[:, :inputs]
    codes = (levels + 2 ** (own.bits - 1)).to(torch.uint8).cpu().numpy()
    bits = np.asarray(scales[:, :, 0].view(torch.int16).cpu())
    return Quantized(own, codes, bits.view(ml_dtypes.bfloat16))


def _best_scales(groups: Tensor) -> Tensor:
    """For each group, the scale with the least squared error."""
    extremes = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    levels = _levels(groups.new_tensor(_REACHES).view(-1, 1, 1, 1) * (groups / extremes), -8, 7)
    cross = (levels * groups).sum(-1, keepdim=True)
    scales = cross / levels.square().sum(-1, keepdim=True).clamp(min=1)
    return scales.gather(0, (scales * cross).argmax(0, keepdim=True))[0]


def _levels(ratios: Tensor, low: int, high: int) -> Tensor:
    return ratios.nan_to_num(0).round().clamp(low, high)
