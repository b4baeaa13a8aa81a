"""Make the ops that all towers share. Names are those of transformers 5, and so of PEFT."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from multigraft.errors import ModelError
from multigraft.model.builder import Builder, NormStyle, Output
from multigraft.model.families import fields
from multigraft.model.operands import Buffer, Projection, Weight
from multigraft.model.ops import Activate, Activation, AttendAll, Gather, Linear, Rope, TowerOp
from multigraft.model.rope import rotary


class TowerBuilder(Builder):
    def __init__(self, hidden_size: int, norms: NormStyle, patch_values: int) -> None:
        super().__init__(hidden_size, norms, transposed=False)
        self.pixels = Buffer("pixels", patch_values)
        self.added = Output(self.residual, accumulate=True)

    def qkv(self, width: int) -> Buffer:
        """A stage writes the next layer's while it reads all rows of its own, so two take turns."""
        return Buffer(f"qkv{self.layer % 2}", width)

    def embed_patches(self, module: str, *kernel: int) -> Iterator[TowerOp]:
        """A conv whose stride is its `kernel` is a linear layer on patches. It has a bias."""
        patches = Buffer("patches", self.pixels.width, narrow=True)
        part = self.projection(module, self.hidden_size, patches.width, biased=bool(kernel))
        stored_shape = (self.hidden_size, *kernel) if kernel else None
        part = replace(part, weight=replace(part.weight, stored_shape=stored_shape))
        yield Gather((self.pixels.columns(),), patches)
        yield Linear(patches, self.residual, (part,), accumulate=True)

    def mlp(
        self, src: Buffer, modules: Sequence[str], size: int, function: Activation, out: Output
    ) -> Iterator[TowerOp]:
        activated = Buffer("activated", size, narrow=True)
        yield (up := self.linear(src, "inner", modules[:1], [size], biased=True))
        yield Activate(up.dst, activated, function)
        yield self.linear_to(out, activated, modules[1], biased=True)


@dataclass(frozen=True, kw_only=True)
class EncoderLayers:
    """The layers of a vision transformer with biases, and a layer norm before each block."""

    layer: str  # `{}` stands for its number, and the other names are inside it
    norms: tuple[str, str]
    qkv: tuple[str, ...]  # three modules, or one that holds all three
    out: str
    mlp: tuple[str, str]
    num_layers: int
    num_heads: int
    inner_size: int
    activation: Activation
    angles: Buffer | None = None

    def ops(self, b: TowerBuilder) -> Iterator[TowerOp]:
        heads, width = self.num_heads, b.hidden_size
        size, attended = width // heads, Buffer("attended", width, narrow=True)
        qkv_modules, mlp = ([self.layer + name for name in each] for each in (self.qkv, self.mlp))
        for b.layer in range(self.num_layers):
            qkv = b.qkv(3 * width)
            yield b.norm(self.layer + self.norms[0], b.residual, b.normed)
            yield b.linear(b.normed, qkv.name, qkv_modules, [width] * 3, biased=True)
            if self.angles:
                yield Rope(qkv, self.angles, 2 * heads, size)
            yield AttendAll(qkv, attended, heads, heads, size, size**-0.5)
            yield b.linear_to(b.added, attended, self.layer + self.out, biased=True)
            yield b.norm(self.layer + self.norms[1], b.residual, b.normed)
            yield from b.mlp(b.normed, mlp, self.inner_size, self.activation, b.added)


def to_embeddings(src: Buffer, part: Projection) -> Linear:
    return Linear(src, embeddings(part.weight.shape[0]), (part,))


def embeddings(width: int) -> Buffer:
    return Buffer("embeddings", width)


def ones(name: str, size: int) -> Weight:
    """The weight of a norm that has none."""
    return Weight(name, (size,), offset=1.0, is_stored=False)


def square_side(config: Any, name: str) -> int:
    if (side := math.isqrt(size := fields.size(config, name))) ** 2 != size:
        raise ModelError(f"{name} is {size}; expected a square number")
    return side


def axial_frequencies(config: Any, head_size: int) -> tuple[float, ...]:
    """Those of each of a patch's two axes."""
    rope = config.rope_parameters
    if rope["rope_type"] != "axial":
        raise ModelError(f"rope_type is {rope['rope_type']!r}; only 'axial' is supported")
    if head_size % 4:
        raise ModelError(f"the head size is {head_size}; only multiples of 4 are supported")
    plain = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    return rotary(plain, head_size // 2, 1, None)[0].frequencies
