"""What a decoder-only model is, apart from its weights."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Rotary:
    """Rotary positions, with any scaling already applied."""

    frequencies: tuple[float, ...]  # radians a position, one for each rotated pair
    magnitude: float = 1.0


@dataclass(frozen=True)
class Names:
    """Module names as transformers and PEFT know them. `{}` stands for the layer's number."""

    embed: str
    attention_norm: str
    qkv: tuple[str, ...]  # three modules, or one that holds all three
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # gate and up, or one module
    mlp_out: str
    final_norm: str
    positions: str | None = None
    head: str = "lm_head"
    trunk: str = "model."  # a prefix that checkpoints of the bare trunk leave out


@dataclass(frozen=True, kw_only=True)
class Spec:
    names: Names
    vocab_size: int
    max_positions: int
    num_layers: int
    hidden_size: int
    inner_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    attention_scales: tuple[float, ...]  # one a layer
    activation: Activation
    norm_eps: float
    tied_head: bool
    gated: bool = True
    layer_norm: bool = False  # centred and with a bias, in place of RMS norm
    rotary: Rotary | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    transposed: bool = False  # the layers' matrices are stored as (inputs, outputs)
