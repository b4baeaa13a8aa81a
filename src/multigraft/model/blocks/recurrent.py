"""Blocks that keep a state of fixed size in place of a KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from multigraft.model.blocks.block import Branch
from multigraft.model.builder import Builder, Output
from multigraft.model.operands import Buffer, Columns
from multigraft.model.ops import (
    Activation,
    Convolve,
    DeltaRule,
    Gate,
    Gather,
    NormHeads,
    Op,
    SelectiveScan,
)


@dataclass(frozen=True, kw_only=True)
class Recurrent(Branch):
    """Each kind begins with a short causal convolution."""

    module: str  # which holds the block's modules and parameters, under fixed names
    taps: int
    conv_bias: bool = False
    activation: Activation = "identity"  # after the convolution

    def _convolve(self, b: Builder, name: str, src: Columns) -> Convolve:
        weight = b.weight(f"{self.module}.{name}.weight", src.width, 1, self.taps)
        bias = b.weight(f"{self.module}.{name}.bias", src.width) if self.conv_bias else None
        return Convolve(src, Buffer("convolved", src.width), weight, bias, self.activation)


@dataclass(frozen=True, kw_only=True)
class ShortConv(Recurrent):
    """LFM2's convolution, with a gate on each side."""

    def body(self, b: Builder, out: Output) -> Iterator[Op]:
        size, biased = b.hidden_size, self.conv_bias
        linear = b.linear(b.normed, "projected", [f"{self.module}.in_proj"], [3 * size], biased)
        before, after, x = linear.dst.split(size, size, size)
        product, gated = Buffer("product", size), Buffer("gated", size, narrow=True)
        yield linear
        yield Gate(x, before, product, "identity")
        yield (conv := self._convolve(b, "conv", product.columns()))
        yield Gate(conv.dst.columns(), after, gated, "identity")
        yield b.linear_to(out, gated, f"{self.module}.out_proj", biased)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Recurrent):
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    fused_by_head: bool = False  # two projections, each laid out one key head after another

    def body(self, b: Builder, out: Output) -> Iterator[Op]:
        module, heads, size = self.module, self.num_value_heads, self.value_size
        keys, values = self.num_key_heads * self.key_size, heads * size
        widths = [2 * keys + values, values, heads, heads]
        projected = Buffer("projected", sum(widths))
        if self.fused_by_head:
            yield from self._project_by_head(b, projected, keys, values)
        else:
            modules = [f"{module}.in_proj_{part}" for part in ("qkv", "z", "b", "a")]
            yield b.linear(b.normed, projected.name, modules, widths)
        qkv, z, beta, a = projected.split(*widths)
        mixed, gated = Buffer("mixed", values), Buffer("gated", values, narrow=True)
        yield (conv := self._convolve(b, "conv1d", qkv))
        a_log, dt_bias = (b.weight(f"{module}.{name}", heads) for name in ("A_log", "dt_bias"))
        shape = self.num_key_heads, heads, self.key_size, size
        yield DeltaRule(conv.dst, beta, a, a_log, dt_bias, mixed, *shape)
        weight = b.weight(f"{module}.norm.weight", size)  # without the other norms' offset
        yield NormHeads(mixed, 0, heads, weight, None, b.norms.eps, b.norms.centred)
        yield Gate(mixed.columns(), z, gated, "silu")
        yield b.linear_to(out, gated, f"{module}.out_proj")

    def _project_by_head(self, b: Builder, dst: Buffer, keys: int, values: int) -> Iterator[Op]:
        groups, heads = self.num_key_heads, self.num_value_heads
        modules = f"{self.module}.in_proj_qkvz", f"{self.module}.in_proj_ba"
        yield (linear := b.linear(b.normed, "fused", modules, [2 * (keys + values), 2 * heads]))
        qkvz = [keys // groups] * 2 + [values // groups] * 2
        parts = linear.dst.split(*qkvz * groups, *[heads // groups] * (2 * groups))
        first, second = parts[: 4 * groups], parts[4 * groups :]
        ordered = (part for start in range(4) for part in first[start::4])
        yield Gather((*ordered, *second[::2], *second[1::2]), dst)


@dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrent):
    num_groups: int
    num_heads: int
    state_size: int
    head_size: int
    dt_limit: tuple[float, float]
    biased: bool  # the two projections

    def body(self, b: Builder, out: Output) -> Iterator[Op]:
        module, heads, inner = self.module, self.num_heads, self.num_heads * self.head_size
        widths = [inner, inner + 2 * self.num_groups * self.state_size, heads]
        linear = b.linear(b.normed, "projected", [f"{module}.in_proj"], widths, self.biased)
        z, xbc, dt = linear.dst.split(*widths)
        mixed, product = Buffer("mixed", inner), Buffer("product", inner)
        gated = Buffer("gated", inner, narrow=True)
        yield linear
        yield (conv := self._convolve(b, "conv1d", xbc))
        a_log, dt_bias, skip = (b.weight(f"{module}.{x}", heads) for x in ("A_log", "dt_bias", "D"))
        shape = self.num_groups, heads, self.state_size, self.head_size
        yield SelectiveScan(conv.dst, dt, a_log, dt_bias, skip, mixed, *shape, self.dt_limit)
        yield Gate(mixed.columns(), z, product, "silu")
        yield replace(b.norm(f"{module}.norm", product, gated), num_groups=self.num_groups)
        yield b.linear_to(out, gated, f"{module}.out_proj", self.biased)
