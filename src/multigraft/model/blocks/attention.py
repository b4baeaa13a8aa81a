"""Softmax attention over the KV cache."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

from multigraft.model.blocks.block import Branch
from multigraft.model.builder import Builder, Output
from multigraft.model.operands import Buffer, Weight
from multigraft.model.ops import Attend, Gate, Gather, NormHeads, Op, Rope, ScaleByPosition
from multigraft.model.rope import Rotary


@dataclass(frozen=True, kw_only=True)
class Attention(Branch):
    qkv: tuple[str, ...]  # three modules, or one that holds all three
    out: str
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None = None
    window: int = 0
    qkv_bias: bool = False
    out_bias: bool = False
    qkv_clip: float = 0.0
    soft_cap: float = 0.0
    slopes: tuple[float, ...] = ()  # of ALiBi
    sinks: str | None = None
    query_key_norms: tuple[str, str] | None = None
    whole_norms: bool = False  # whether those norms span all heads at once
    value_norm: str | None = None  # which has no weight
    query_growth: tuple[float, int] | None = None  # as in `ScaleByPosition`
    values_from_keys: bool = False  # both start from the key's projection
    kv_layer: int | None = None  # an earlier layer whose KV this one reads, having none of its own
    gate_in_query: bool = False  # each head of the query's projection is followed by its gate
    head_gate: str | None = None  # a projection that gives each head one gate
    is_bidirectional: bool = False  # as in `Attend`

    def body(self, b: Builder, out: Output) -> Iterator[Op]:
        heads, size = self.num_heads, self.head_size
        kv_heads = self.num_kv_heads if self.kv_layer is None else 0
        qkv = Buffer("qkv", (heads + 2 * kv_heads) * size)
        attended = Buffer("attended", heads * size, narrow=True)

        gate = yield from self._project(b, qkv, heads * size, kv_heads * size)
        yield from self._norm_heads(b, qkv, kv_heads)
        if self.query_growth:
            yield ScaleByPosition(qkv.columns(0, heads * size), *self.query_growth)
        if self.rotary:
            yield Rope(qkv, b.angles(self.rotary), heads + kv_heads, size)
        layer = b.layer if self.kv_layer is None else self.kv_layer
        sinks = b.weight(self.sinks, heads) if self.sinks else None
        scoring = self.scale, self.window, self.soft_cap, self.slopes, sinks
        attend = Attend(qkv, attended, layer, heads, self.num_kv_heads, size, *scoring)
        yield replace(attend, is_bidirectional=self.is_bidirectional)
        if gate:
            gated = Buffer("gated", heads * size, narrow=True)
            yield Gate(attended.columns(), gate.columns(), gated, "sigmoid")
        yield b.linear_to(out, gated if gate else attended, self.out, self.out_bias)

    def _project(
        self, b: Builder, qkv: Buffer, queries: int, keys: int
    ) -> Generator[Op, None, Buffer | None]:
        """Fill `qkv`, and return the gates' buffer if there is one."""
        count = 1 if not keys else 2 if self.values_from_keys else 3
        widths = [2 * queries if self.gate_in_query else queries, keys, keys][:count]
        linear = b.linear(b.normed, "projected", self.qkv[:count], widths, self.qkv_bias)
        projected = linear.dst
        yield replace(
            linear, dst=qkv if sum(widths) == qkv.width else projected, clip=self.qkv_clip
        )
        if self.gate_in_query:
            halves = projected.split(*[self.head_size] * (2 * self.num_heads))
            yield Gather((*halves[::2], projected.columns(2 * queries)), qkv)
            yield Gather(tuple(halves[1::2]), gate := Buffer("gate", queries))
            return gate
        if count == 2:
            yield Gather((projected.columns(), projected.columns(queries)), qkv)
        if not self.head_gate:
            return None
        yield (linear := b.linear(b.normed, "gate", [self.head_gate], [self.num_heads]))
        return linear.dst

    def _norm_heads(self, b: Builder, qkv: Buffer, kv_heads: int) -> Iterator[Op]:
        size = self.head_size
        queries, keys, values = qkv.split(self.num_heads * size, kv_heads * size, kv_heads * size)
        for module, part in zip(self.query_key_norms or (), (queries, keys), strict=False):
            if part.width:
                each = part.width if self.whole_norms else size
                yield b.norm_heads(module, qkv, part.start, part.width // each, each)
        if self.value_norm and kv_heads:
            ones = Weight(self.value_norm.format(b.layer), (size,), offset=1.0, is_stored=False)
            yield NormHeads(qkv, values.start, kv_heads, ones, None, b.norms.eps, b.norms.centred)
