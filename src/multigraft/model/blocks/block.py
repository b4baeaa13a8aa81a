"""A layer is a list of blocks, each of which changes the residual stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from multigraft.model.builder import Builder, Output
from multigraft.model.operands import Buffer
from multigraft.model.ops import Gather, Op, Scale


class Block(ABC):
    """Names are those that transformers and PEFT know. `{}` stands for the layer's number."""

    @abstractmethod
    def ops(self, b: Builder, out: Output) -> Iterator[Op]: ...


@dataclass(frozen=True, kw_only=True)
class Branch(Block):
    """out = output_norm(body(norm(residual))), where either norm may be absent."""

    norm: str | None = None
    output_norm: str | None = None

    def ops(self, b: Builder, out: Output) -> Iterator[Op]:
        if self.norm:
            yield b.norm(self.norm, b.residual, b.normed)
        else:
            yield Gather((b.residual.columns(),), b.normed)
        if not self.output_norm:
            yield from self.body(b, out)
            return
        result = Buffer("output", b.hidden_size)
        yield from self.body(b, Output(result, scale=out.scale))
        yield b.norm(self.output_norm, result, out.dst, out.accumulate)

    @abstractmethod
    def body(self, b: Builder, out: Output) -> Iterator[Op]:
        """The ops from `b.normed` to `out`."""


@dataclass(frozen=True)
class Parallel(Block):
    """out = output_norm(the sum of the branches)"""

    branches: tuple[Branch, ...]
    output_norm: str

    def ops(self, b: Builder, out: Output) -> Iterator[Op]:
        total = Buffer("branches", b.hidden_size)
        for index, branch in enumerate(self.branches):
            yield from branch.ops(b, Output(total, accumulate=index > 0))
        yield b.norm(self.output_norm, total, out.dst, out.accumulate)


@dataclass(frozen=True)
class LayerScale(Block):
    """Multiplies the whole residual stream by one stored number."""

    name: str

    def ops(self, b: Builder, out: Output) -> Iterator[Op]:
        yield Scale(b.residual, b.weight(self.name, 1))
