"""Feed-forward blocks: one MLP, or a mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from multigraft.model.blocks.block import Branch
from multigraft.model.builder import Builder, Output
from multigraft.model.operands import Buffer, Stack, Weight
from multigraft.model.ops import (
    Activate,
    Activation,
    ClampedSwiglu,
    Experts,
    Gate,
    Gather,
    Norm,
    Op,
    Routing,
)


@dataclass(frozen=True, kw_only=True)
class Mlp(Branch):
    up: tuple[str, ...]  # gate and up, or one module
    down: str
    inner_size: int
    activation: Activation
    gated: bool = True
    biased: bool = False

    def body(self, b: Builder, out: Output) -> Iterator[Op]:
        widths = [self.inner_size] * (1 + self.gated)
        activated = Buffer("activated", self.inner_size, narrow=True)
        yield (up := b.linear(b.normed, "inner", self.up, widths, self.biased))
        yield Activate(up.dst, activated, self.activation)
        yield b.linear_to(out, activated, self.down, self.biased)


@dataclass(frozen=True)
class Latent:
    """The projections into and out of the smaller space in which experts work."""

    down: str
    up: str
    size: int
    biased: bool = False


@dataclass(frozen=True, kw_only=True)
class Mixture(Branch):
    router: str
    experts: str  # the module that holds them
    parts: tuple[str, ...]  # of an expert: its gate if it has one, up and down
    num_experts: int
    inner_size: int
    activation: Activation | ClampedSwiglu
    routing: Routing
    choice_bias: str | None = None  # as in `Routing`, as is the next
    expert_scales: str | None = None
    router_norm: str | None = None  # the weight of a norm that gives the router its own input
    biased: bool = False  # the router and the experts
    transposed: bool = False  # as in `Stack`, as is the next
    interleaved: bool = False
    latent: Latent | None = None
    shared: Mlp | None = None  # an expert that every token takes
    shared_gate: str | None = None

    def body(self, b: Builder, out: Output) -> Iterator[Op]:
        src = b.normed
        if self.router_norm:
            src, size = Buffer("routed", b.hidden_size, narrow=True), b.hidden_size
            weight = Weight(self.router_norm.format(b.layer), (size,), factor=size**-0.5)
            yield Norm(b.residual, src, weight, None, b.norms.eps, b.norms.centred)
        yield (router := b.linear(src, "router", [self.router], [self.num_experts], self.biased))
        if latent := self.latent:
            narrow = Buffer("narrow latent", latent.size, narrow=True)
            yield (
                down := b.linear(b.normed, "latent", [latent.down], [latent.size], latent.biased)
            )
            yield Gather((down.dst.columns(),), narrow)
            yield self._experts(b, narrow, router.dst, Output(down.dst))
            yield Gather((down.dst.columns(),), narrow)
            yield b.linear_to(out, narrow, latent.up, latent.biased)
        else:
            yield self._experts(b, b.normed, router.dst, out)
        if self.shared and self.shared_gate:
            result = Buffer("shared", b.hidden_size)
            yield from self.shared.body(b, Output(result, scale=out.scale))
            yield (gate := b.linear(b.normed, "gate", [self.shared_gate], [1]))
            yield Gate(result.columns(), gate.dst.columns(), out.dst, "sigmoid", accumulate=True)
        elif self.shared:
            yield from self.shared.body(b, out._replace(accumulate=True))

    def _experts(self, b: Builder, src: Buffer, router: Buffer, out: Output) -> Experts:
        *ups, down = (f"{self.experts}.{{}}.{part}" for part in self.parts)
        experts = tuple(
            (
                *(b.projection(up, self.inner_size, src.width, self.biased, index) for up in ups),
                b.projection(down, src.width, self.inner_size, self.biased, index),
            )
            for index in range(self.num_experts)
        )
        bias, scales = (
            b.weight(name, self.num_experts) if name else None
            for name in (self.choice_bias, self.expert_scales)
        )
        scale = self.routing.scale * out.scale
        routing = replace(self.routing, choice_bias=bias, expert_scales=scales, scale=scale)
        module, first = self.experts.format(b.layer), "gate_up_proj" if ups[1:] else "up_proj"
        stacks = (
            Stack(f"{module}.{first}", tuple(range(len(ups))), self.transposed, self.interleaved),
            Stack(f"{module}.down_proj", (len(ups),), self.transposed),
        )
        return Experts(
            src, router, out.dst, experts, routing, self.activation, out.accumulate, stacks
        )
