"""Gemma 4's per-layer embeddings: a second, small embedding of the token for each layer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from multigraft.model.blocks.block import Block, Branch
from multigraft.model.builder import Builder, Output
from multigraft.model.operands import Buffer, Weight
from multigraft.model.ops import Activation, Embed, Gate, Gather, Norm, Op


@dataclass(frozen=True, kw_only=True)
class LayerInputs(Block):
    """Makes all the layers' inputs, from their table and the token's main embedding."""

    table: str
    projection: str
    norm: str
    vocab_size: int
    num_layers: int
    size: int

    @property
    def buffer(self) -> Buffer:
        return Buffer("layer inputs", self.num_layers * self.size)

    def ops(self, b: Builder, out: Output) -> Iterator[Op]:
        dst, half = self.buffer, 0.5**0.5  # The two parts are summed and divided by sqrt(2).
        table = b.weight(f"{self.table}.weight", self.vocab_size, dst.width)
        yield Embed(dst, table, scale=half * self.size**0.5)
        yield Gather((b.residual.columns(),), b.normed)
        linear = b.linear(b.normed, "projected", [self.projection], [dst.width])
        yield replace(linear, scale=b.hidden_size**-0.5)
        weight = Weight(f"{self.norm}.weight", (self.size,), factor=half)
        yield Norm(linear.dst, dst, weight, None, b.norms.eps, False, True, self.num_layers)


@dataclass(frozen=True, kw_only=True)
class LayerInputGate(Branch):
    """Adds this layer's input, gated by the residual stream."""

    inputs: LayerInputs
    gate: str
    out: str
    activation: Activation

    def body(self, b: Builder, out: Output) -> Iterator[Op]:
        size = self.inputs.size
        own, gated = self.inputs.buffer.columns(b.layer * size, size), Buffer("gated", size, True)
        yield (gate := b.linear(b.normed, "gate", [self.gate], [size]))
        yield Gate(own, gate.dst.columns(), gated, self.activation)
        yield b.linear_to(out, gated, self.out)
