"""Adapter features that the LoRA kernels lack, in PyTorch. A step that needs them runs eagerly."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from multigraft.backends.cuda.adapters import DeviceAdapter, FallbackDelta
from multigraft.backends.cuda.layers.matrix import Table

Blend = tuple[tuple[DeviceAdapter, float], ...]


class BlendRows(NamedTuple):
    """The rows that have one blend of adapters."""

    blend: Blend
    rows: Tensor

    def deltas(self, module: str) -> list[tuple[FallbackDelta, float]]:
        return [(each.fallback[module], s) for each, s in self.blend if module in each.fallback]


class PlacedDelta(NamedTuple):
    """A delta, and the rows and columns of a GEMM that it applies to."""

    delta: FallbackDelta
    strength: float
    rows: Tensor
    columns: slice


def place_deltas(
    groups: Iterable[BlendRows], modules: Sequence[str], widths: Sequence[int]
) -> Iterator[PlacedDelta]:
    for group in groups:
        for part, module in enumerate(modules):
            # The last part takes the columns of any added tokens.
            end = sum(widths[: part + 1]) if part + 1 < len(widths) else None
            for delta, strength in group.deltas(module):
                yield PlacedDelta(delta, strength, group.rows, slice(sum(widths[:part]), end))


def scale_inputs(x: Tensor, deltas: Iterable[PlacedDelta]) -> Tensor:
    gains = [(each.rows, gain) for each in deltas if (gain := each.delta.input_gain) is not None]
    scaled = x.clone() if gains else x
    for rows, gain in gains:
        scaled[rows] = (x[rows] * gain).to(x.dtype)
    return scaled


def apply_deltas(x: Tensor, y: Tensor, deltas: Iterable[PlacedDelta]) -> None:
    for delta, strength, rows, columns in deltas:
        if all(each is None for each in (delta.a, delta.values, delta.gain, delta.bias)):
            continue  # It only scales the inputs.
        own, out = x[rows], y[rows, columns].float()
        width = out.shape[1]
        if delta.a is not None and delta.b is not None:
            out += strength * delta.scale * _sized(own @ delta.a.T @ delta.b, width).float()
        if delta.indices is not None and delta.values is not None:
            added = strength * (own @ delta.values.T).float() * (delta.indices < width)
            out.index_add_(1, delta.indices.clamp(max=width - 1), added)
        if delta.gain is not None:
            out *= _sized(delta.gain, width)
        if delta.bias is not None:
            out += strength * _sized(delta.bias, width)
        y[rows, columns] = out.to(y.dtype)


def embed(groups: Sequence[BlendRows], module: str, table: Table, ids: Tensor) -> Tensor:
    """Embed in float32. An id past the table gives zeros, unless an adapter defines it."""
    x = _lookup(table, ids)
    for group in groups:
        for delta, strength in group.deltas(module):
            own, out = ids[group.rows], x[group.rows]
            if delta.a is not None and delta.b is not None:
                out += strength * delta.scale * _lookup(delta.a.T, own) @ delta.b.float()
            if delta.indices is not None and delta.values is not None and len(delta.indices):
                place = torch.searchsorted(delta.indices, own).clamp(max=len(delta.indices) - 1)
                found = (delta.indices[place] == own)[:, None]
                out += strength * torch.where(found, delta.values[place].float(), 0)
            x[group.rows] = out if delta.gain is None else out * delta.gain
    return x


def norm_vectors(
    groups: Iterable[BlendRows], module: str, weight: Tensor, bias: Tensor | None
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Yield the rows whose norm an adapter changes, with their weight and bias."""
    for group in groups:
        own_weight, own_bias = weight, bias
        for delta, strength in (deltas := group.deltas(module)):
            own_weight = own_weight if delta.gain is None else delta.gain
            if delta.bias is not None:
                own_bias = strength * delta.bias + (0 if own_bias is None else own_bias)
        if deltas:
            yield group.rows, own_weight, own_bias


def _lookup(table: Table, ids: Tensor) -> Tensor:
    rows = table[ids.clamp(max=len(table) - 1)].float()
    return torch.where((ids < len(table))[:, None], rows, 0)


def _sized(values: Tensor, width: int) -> Tensor:
    return functional.pad(values, (0, width - values.shape[-1]))
