"""What a decoder-only model is, apart from its weights."""

from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from multigraft.model.blocks.block import Block
from multigraft.model.builder import NormStyle
from multigraft.model.vision.tower import NO_TOWER, Vision

Layer = tuple[Block, ...]
_B = TypeVar("_B", bound=Block)


@dataclass(frozen=True)
class Names:
    """The modules outside the layers, as transformers and PEFT know them."""

    embed: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    positions: str | None = None
    head: str = "lm_head"
    trunk: str = "model."  # a prefix that checkpoints of the bare trunk leave out
    respellings: tuple[tuple[str, str], ...] = ()  # a part of a stored name, and its replacement
    unused: tuple[str, ...] = ()  # modules that a release may store, and transformers drops


@dataclass(frozen=True, kw_only=True)
class Spec:
    names: Names
    vocab_size: int
    max_positions: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norms: NormStyle
    tied_head: bool
    has_head_copy: bool = False  # Adapters take the head as tied, but it has its own rounding.
    model_type: str = field(default="", compare=False)  # as in config.json
    before_layers: Layer = ()
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    transposed: bool = False  # the layers' matrices are stored as (inputs, outputs)
    # Pairs of a placeholder and the token that the embeddings read for it, wherever it stands.
    substitutes: tuple[tuple[int, int], ...] = ()
    # As the config describes it. Only `Model.vision` says whether the files and options allow it.
    vision: Vision | None = field(default=None, repr=False)
    no_vision: str = field(default=NO_TOWER, compare=False)  # as in `Model`

    def blocks(self, kind: type[_B]) -> list[_B]:
        return [block for layer in self.layers for block in layer if isinstance(block, kind)]

    def with_blocks(self, kind: type[Any], **changes: Any) -> Self:
        """Change fields in every block of one kind."""

        def changed(block: Any) -> Any:
            return replace(block, **changes) if isinstance(block, kind) else block

        return replace(self, layers=tuple(tuple(map(changed, layer)) for layer in self.layers))
