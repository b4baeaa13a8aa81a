"""Make the ops and weights that all kinds of block share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from multigraft.model.operands import Buffer, Projection, Weight
from multigraft.model.ops import Linear, Norm, NormHeads
from multigraft.model.rope import Rotary


@dataclass(frozen=True)
class NormStyle:
    """What all of a model's norms have in common."""

    eps: float
    centred: bool = False  # layer norm, in place of RMS norm
    biased: bool = False
    offset: float = 0.0  # added to the stored weights


class Output(NamedTuple):
    """Where a block puts its result: dst = or += scale * result."""

    dst: Buffer
    accumulate: bool = False
    scale: float = 1.0


class Builder:
    """In a name, the first `{}` stands for `layer`, and a second for an expert's number."""

    def __init__(self, hidden_size: int, norms: NormStyle, transposed: bool) -> None:
        self.hidden_size, self.norms, self._transposed = hidden_size, norms, transposed
        self.residual = Buffer("residual", hidden_size)
        self.normed = Buffer("normed", hidden_size, narrow=True)
        self.layer = 0
        self.rotaries: dict[Rotary, Buffer] = {}

    def angles(self, rotary: Rotary) -> Buffer:
        buffer = Buffer(f"angles{len(self.rotaries)}", 2 * len(rotary.frequencies))
        return self.rotaries.setdefault(rotary, buffer)

    def weight(self, name: str, *shape: int) -> Weight:
        return Weight(name.format(self.layer), shape)

    def projection(
        self, module: str, outputs: int, inputs: int, biased: bool = False, expert: int = 0
    ) -> Projection:
        module = module.format(self.layer, expert)
        weight = Weight(f"{module}.weight", (outputs, inputs), self._transposed)
        return Projection(module, weight, Weight(f"{module}.bias", (outputs,)) if biased else None)

    def linear(
        self,
        src: Buffer,
        name: str,
        modules: Sequence[str],
        widths: Sequence[int],
        biased: bool = False,
    ) -> Linear:
        """Project into a new buffer. One module holds all the widths."""
        parts = tuple(
            self.projection(module, width, src.width, biased)
            for module, width in zip(modules, widths if modules[1:] else [sum(widths)], strict=True)
        )
        return Linear(src, Buffer(name, sum(widths)), parts)

    def linear_to(self, out: Output, src: Buffer, module: str, biased: bool = False) -> Linear:
        part = self.projection(module, out.dst.width, src.width, biased)
        return Linear(src, out.dst, (part,), out.accumulate, out.scale)

    def norm(self, module: str, src: Buffer, dst: Buffer, accumulate: bool = False) -> Norm:
        vectors = self._norm_vectors(module, src.width)
        return Norm(src, dst, *vectors, self.norms.eps, self.norms.centred, accumulate)

    def norm_heads(self, module: str, qkv: Buffer, column: int, count: int, size: int) -> NormHeads:
        vectors = self._norm_vectors(module, size)
        return NormHeads(qkv, column, count, *vectors, self.norms.eps, self.norms.centred)

    def _norm_vectors(self, module: str, size: int) -> tuple[Weight, Weight | None]:
        module = module.format(self.layer)
        weight = Weight(f"{module}.weight", (size,), offset=self.norms.offset)
        return weight, Weight(f"{module}.bias", (size,)) if self.norms.biased else None
