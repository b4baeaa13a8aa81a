"""The coarse ops that every back end runs. Each acts on all the rows of a step, a row a token."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from multigraft.model.operands import Buffer, Columns, Projection, Stack, Weight
from multigraft.model.rope import Rotary

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "identity"]
_T = TypeVar("_T")


class _Op:
    """An op declares its operands as fields, so code that lists them can skip none."""

    @property
    def weights(self) -> list[Weight]:
        return list(_find(vars(self).values(), Weight))

    @property
    def projections(self) -> list[Projection]:
        return list(_find(vars(self).values(), Projection))

    @property
    def reads(self) -> list[Buffer]:
        """The buffers whose earlier values matter, which include any that change in place."""
        fields = vars(self)
        operands = [v for k, v in fields.items() if k != "dst" or fields.get("accumulate")]
        return list(_find(operands, Buffer))

    @property
    def replaces(self) -> Buffer | None:
        return None if vars(self).get("accumulate") else vars(self).get("dst")

    @property
    def kv_values(self) -> int:
        """How many values the op stores in the KV cache for each token."""
        return 0

    @property
    def state_values(self) -> int:
        """The size of a sequence's recurrent state, which is float32 and starts as zeros."""
        return 0


def _find(values: Iterable[Any], kind: type[_T]) -> Iterator[_T]:
    for value in values:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, Projection):  # A mixture has thousands, so they are not searched.
            if kind is Weight:
                yield from (each for each in (value.weight, value.bias) if isinstance(each, kind))
        elif isinstance(value, tuple):
            yield from _find(value, kind)
        elif not isinstance(value, Weight) and is_dataclass(value):
            yield from _find(vars(value).values(), kind)


@dataclass(frozen=True)
class Embed(_Op):
    """dst = scale * tokens[token] + positions[position], or else an image's embedding as it is."""

    dst: Buffer
    tokens: Weight
    positions: Weight | None = None
    scale: float = 1.0
    takes_images: bool = False


@dataclass(frozen=True)
class Angles(_Op):
    """dst = magnitude * [cos(position * frequencies), sin(position * frequencies)]"""

    dst: Buffer
    rotary: Rotary


@dataclass(frozen=True)
class Norm(_Op):
    """dst = or += x / sqrt(mean(x^2) + eps) * weight + bias; x is src, less its mean if centred

    Each group of columns has its own means. The weight is as wide as src, or as one group.
    """

    src: Buffer
    dst: Buffer
    weight: Weight
    bias: Weight | None
    eps: float
    centred: bool
    accumulate: bool = False  # then dst is not narrow
    num_groups: int = 1


@dataclass(frozen=True)
class NormHeads(_Op):
    """As `Norm`, in place, on each of `num_heads` heads of the weight's size from `column` on."""

    qkv: Buffer
    column: int
    num_heads: int
    weight: Weight
    bias: Weight | None
    eps: float
    centred: bool


@dataclass(frozen=True)
class Linear(_Op):
    """dst = or += the parts side by side, each src W' + bias as its adapters change it.

    That is then scaled, held within -clip to clip, and made soft_cap * tanh(y / soft_cap).
    """

    src: Buffer
    dst: Buffer
    parts: tuple[Projection, ...]
    accumulate: bool = False
    scale: float = 1.0
    clip: float = 0.0  # 0 for none
    soft_cap: float = 0.0  # 0 for none


@dataclass(frozen=True)
class Gather(_Op):
    """dst = the parts side by side. They are not narrow, and dst may be."""

    parts: tuple[Columns, ...]
    dst: Buffer


@dataclass(frozen=True)
class Activate(_Op):
    """dst = f(src), or f(first half of src) * second half when src is twice as wide.

    No other op reads this value of src, so a back end need not store it.
    """

    src: Buffer
    dst: Buffer
    function: Activation


@dataclass(frozen=True)
class Gate(_Op):
    """dst = or += src * f(gate). Of a narrower gate, each value covers a run of src's columns.

    src and dst may be narrow, unless dst accumulates.
    """

    src: Columns
    gate: Columns
    dst: Buffer
    function: Activation
    accumulate: bool = False


@dataclass(frozen=True)
class Scale(_Op):
    """buffer *= weight, which is one number."""

    buffer: Buffer
    weight: Weight


@dataclass(frozen=True)
class ScaleByPosition(_Op):
    """columns *= 1 + beta * log(1 + position // period)"""

    columns: Columns
    beta: float
    period: int


@dataclass(frozen=True)
class Rope(_Op):
    """Rotate the first `num_heads` heads of `qkv` in place: value i pairs with value i + pairs.

    In a tower a head may have several equal sections. Each is then rotated like a head of its own,
    by its share of the cosines and of the sines.
    """

    qkv: Buffer
    angles: Buffer
    num_heads: int
    head_size: int
    num_sections: int = 1


@dataclass(frozen=True)
class Attend(_Op):
    """Put the keys and values of `qkv` in the cache of `layer`, then attend causally over it.

    If `qkv` holds only queries, an earlier op with the same window has filled that cache.
    A score is scaled, then capped as in `Linear`, then loses its head's slope times the distance.
    A head's sink is one more score in its softmax, as stored, and has a value of zero.
    """

    qkv: Buffer
    dst: Buffer
    layer: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # the positions that a token sees, its own among them; 0 for all
    soft_cap: float = 0.0
    slopes: tuple[float, ...] = ()  # one a head, or none
    sinks: Weight | None = None  # (heads,)
    # Whether a row of an `ImageRows` also sees the later ones. The window limits only the past.
    is_bidirectional: bool = False

    @property
    def kv_values(self) -> int:
        return self.qkv.width - self.dst.width


@dataclass(frozen=True)
class AttendAll(_Op):
    """A tower's attention, in which each row of a crop sees all of them and nothing is cached."""

    qkv: Buffer
    dst: Buffer
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float


@dataclass(frozen=True)
class Clamp(_Op):
    """dst = src held within low to high, which are one number each. Only dst may be narrow."""

    src: Buffer
    dst: Buffer
    low: Weight
    high: Weight


@dataclass(frozen=True)
class Standardize(_Op):
    """buffer = (buffer * factor - mean) * scale, by column. The buffer is not narrow."""

    buffer: Buffer
    factor: float
    mean: Weight
    scale: Weight


@dataclass(frozen=True)
class Merge(_Op):
    """Each `count` rows of src become one of dst: side by side, or their mean if as wide as src.

    A tower has one, after its last attention. Later ops act on these rows. Only dst may be narrow.
    """

    src: Buffer
    dst: Buffer
    count: int


@dataclass(frozen=True)
class Convolve(_Op):
    """dst[t] = f(bias + the sum over i of weight[:, 0, i] * src[t - taps + 1 + i]), by column.

    The state is the last taps - 1 rows of src.
    """

    src: Columns
    dst: Buffer
    weight: Weight  # (columns, 1, taps)
    bias: Weight | None
    function: Activation

    @property
    def state_values(self) -> int:
        return (self.weight.shape[2] - 1) * self.src.width


@dataclass(frozen=True)
class DeltaRule(_Op):
    """Gated DeltaNet. Each value head has a state S of (key_size, value_size), and for each token:

        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k S))
        dst = q S / sqrt(key_size)

    q and k are first divided by sqrt(sum(x^2) + 1e-6). Neighbouring value heads share them.
    """

    qkv: Buffer
    b: Columns  # one for each value head, as are the next three
    a: Columns
    a_log: Weight
    dt_bias: Weight
    dst: Buffer
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int

    @property
    def state_values(self) -> int:
        return self.key_size * self.dst.width


@dataclass(frozen=True)
class SelectiveScan(_Op):
    """Mamba-2. Each head has a state S of (state_size, head_size), and for each token:

        step = softplus(dt + dt_bias), held within dt_limit
        S = exp(-exp(a_log) * step) * S + outer(B, step * x)
        dst = C S + skip * x

    `xbc` holds each head's x, then each group's B, then its C. Neighbouring heads form a group.
    """

    xbc: Buffer
    dt: Columns  # one for each head, as are the next three
    a_log: Weight
    dt_bias: Weight
    skip: Weight
    dst: Buffer
    num_groups: int
    num_heads: int
    state_size: int
    head_size: int
    dt_limit: tuple[float, float] = (0.0, math.inf)

    @property
    def state_values(self) -> int:
        return self.state_size * self.dst.width


@dataclass(frozen=True)
class Routing:
    """How a router's logits become the shares of `top_k` experts, in the order of the fields.

    Among equal experts or groups, the lower index is chosen.
    """

    top_k: int
    sigmoid: bool = False  # whether scores are the logits' sigmoids, and not their softmax
    choice_bias: Weight | None = None  # (experts,): added to the scores for choosing only
    num_groups: int = 1  # of neighbouring experts; a group counts as the sum of its best two
    top_groups: int = 1  # the best groups, from which the experts are chosen
    normalize: bool = True  # whether the chosen scores are divided by their sum plus `eps`
    eps: float = 0.0
    scale: float = 1.0
    expert_scales: Weight | None = None  # (experts,)


class ClampedSwiglu(NamedTuple):
    """g * sigmoid(alpha * g) * (1 + u), with g at most `limit` and u within -limit to limit."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Experts(_Op):
    """dst = or += share * down(f(gate(src)) * up(src)), for each of a row's experts in turn.

    An expert without a gate gives down(f(up(src))).
    """

    src: Buffer
    router: Buffer
    dst: Buffer
    experts: tuple[tuple[Projection, ...], ...]  # each one's gate if it has one, up and down
    routing: Routing
    function: Activation | ClampedSwiglu
    accumulate: bool = True
    stacks: tuple[Stack, ...] = ()  # for checkpoints and adapters


@dataclass(frozen=True)
class Select(_Op):
    """Keep only the rows that need logits. A dropped row that is not finite fails its sequence."""

    buffers: tuple[Buffer, ...]  # all that later ops read


Op = (
    Embed
    | Angles
    | Norm
    | NormHeads
    | Linear
    | Gather
    | Activate
    | Gate
    | Scale
    | ScaleByPosition
    | Rope
    | Attend
    | Convolve
    | DeltaRule
    | SelectiveScan
    | Experts
    | Select
)

TowerOp = (
    Norm
    | NormHeads
    | Linear
    | Gather
    | Activate
    | Gate
    | Rope
    | AttendAll
    | Clamp
    | Standardize
    | Merge
)

# One `Select` follows the last op that stores KV or state, and the last op is the `Linear` that
# gives the logits.
Program = tuple[Op, ...]
