"""The coarse ops that every back end runs. Each acts on all the rows of a step, a row a token."""

from dataclasses import dataclass

from multigraft.model.spec import Activation, Rotary


@dataclass(frozen=True)
class Buffer:
    """Activations of shape (rows, width)."""

    name: str
    width: int
    narrow: bool = False  # only matrix products read it, so it may be kept at their precision


@dataclass(frozen=True)
class Weight:
    """A checkpoint tensor. A matrix's shape is (outputs, inputs), however it is stored."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False


@dataclass(frozen=True)
class Projection:
    """One module's columns of a `Linear`. Adapters find it by the module's name."""

    module: str
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Embed:
    """dst = tokens[token] + positions[position]"""

    dst: Buffer
    tokens: Weight
    positions: Weight | None = None


@dataclass(frozen=True)
class Angles:
    """dst = magnitude * [cos(position * frequencies), sin(position * frequencies)]"""

    dst: Buffer
    rotary: Rotary


@dataclass(frozen=True)
class Norm:
    """dst = x / sqrt(mean(x^2) + eps) * weight + bias, where x is src, less its mean if centred"""

    src: Buffer
    dst: Buffer
    weight: Weight
    bias: Weight | None
    eps: float
    centred: bool


@dataclass(frozen=True)
class Linear:
    """dst = or += the parts side by side, each src W' + bias + its adapters' scale * src A' B'"""

    src: Buffer
    dst: Buffer
    parts: tuple[Projection, ...]
    accumulate: bool = False


@dataclass(frozen=True)
class Rope:
    """Turn the first `num_heads` heads of `qkv` in place: value i pairs with value i + pairs."""

    qkv: Buffer
    angles: Buffer
    num_heads: int
    head_size: int


@dataclass(frozen=True)
class Attend:
    """Put the keys and values of `qkv` in the cache, then attend causally over the cache."""

    qkv: Buffer
    dst: Buffer
    layer: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float


@dataclass(frozen=True)
class Activate:
    """dst = f(src), or f(first half of src) * second half when src is twice as wide"""

    src: Buffer
    dst: Buffer
    function: Activation


@dataclass(frozen=True)
class Select:
    """Go on with the rows that need logits. A dropped row that is not finite fails its sequence."""

    buffers: tuple[Buffer, ...]


Op = Embed | Angles | Norm | Linear | Rope | Attend | Activate | Select

# One `Select` follows the last `Attend`, and the last op is the `Linear` that gives the logits.
Program = tuple[Op, ...]
