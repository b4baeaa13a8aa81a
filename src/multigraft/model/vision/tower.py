"""A vision tower with its connector: a program from an image's patches to token embeddings."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from multigraft.model.operands import Buffer, Weight
from multigraft.model.ops import AttendAll, TowerOp

Floats = NDArray[np.float32]

NO_TOWER = "it has no vision tower"
# SigLIP's pooling head, and buffers that are computed from the config.
_UNUSED = re.compile(r"\Amodel\.vision_(tower|model)\.head(\.|\Z)|\.(position_ids|inv_freq)\Z")


class Grid(NamedTuple):
    height: int
    width: int

    @property
    def size(self) -> int:
        return self.height * self.width


class Patches(NamedTuple):
    """One crop of an image, as its processor gives it. Attention stays within a crop.

    The patches that `Merge` joins are neighbours: blocks of `merge_size` squared come row by row,
    and so do the patches in a block.
    """

    values: Floats  # (grid.size, the inputs of the patch projection)
    grid: Grid


class TableRows(NamedTuple):
    """Each patch's position embedding is a weighted sum of rows of a table."""

    indices: NDArray[np.intp]  # (patches, terms)
    weights: Floats  # (patches, terms)


@dataclass(frozen=True, kw_only=True)
class Tower:
    """The last op's `dst` has the embeddings, with a row for each token."""

    ops: tuple[TowerOp, ...] = field(repr=False)
    patch_size: int
    merge_size: int  # patches along each side of a token
    # The ops begin with these three buffers, which the host fills. None of them is narrow.
    pixels: Buffer
    residual: Buffer  # the position embeddings
    angles: Buffer | None  # as `Angles` would write it
    table: Weight  # (positions, residual.width)
    # This raises `ModelError` for a grid that the tower cannot take.
    table_rows: Callable[[Grid], TableRows] = field(compare=False)
    rotation: Callable[[Grid], Floats] | None = field(compare=False)  # fills `angles`
    centres_pixels: bool = False  # whether its processor gives 0 to 1, and its ops take -1 to 1

    def inputs(self, patches: Patches, table: Floats) -> dict[Buffer, Floats]:
        """`table` has the values of `self.table`, as the request's adapters change them."""
        indices, weights = self.table_rows(patches.grid)
        positions = np.zeros((patches.grid.size, self.residual.width), np.float32)
        for term in range(indices.shape[1]):
            positions += table[indices[:, term]] * weights[:, term, None]
        pixels = 2 * (patches.values - 0.5) if self.centres_pixels else patches.values
        inputs = {self.pixels: pixels, self.residual: positions}
        if self.angles and self.rotation:
            inputs[self.angles] = self.rotation(patches.grid)
        return inputs


@dataclass(frozen=True, kw_only=True)
class Vision:
    """How a model reads images."""

    family: Literal["gemma3", "gemma4", "idefics3", "qwen3_5"]
    tower: Tower
    modules: tuple[str, ...]  # those in transformers 5's `model` that hold the tower's weights
    image_token: int  # holds the place of each embedding in a prompt
    input_token: int  # what the decoder's tables read in those rows
    # Whether the decoder has an `Attend` in which a crop's tokens all see each other.
    is_bidirectional: bool = False
    has_mrope: bool = False  # whether a crop's tokens take rotary positions by row and column
    usual_crop_tokens: int = 0  # of a bidirectional model: the most under its default settings

    def own_name(self, name: str) -> str | None:
        """transformers 5's name for a module or tensor of the tower, or None for any other."""
        # Some versions of transformers saved Qwen 3.5's tower inside its language model.
        bare = name.replace("language_model.", "").removeprefix("model.")
        if bare.partition(".")[0] not in self.modules:
            return None
        return "model." + bare.replace("vision_tower.vision_model", "vision_tower")

    def is_unused(self, own_name: str) -> bool:
        """Whether it is one that a checkpoint may hold, and that changes no embedding."""
        return bool(_UNUSED.search(own_name))


def stages(ops: tuple[TowerOp, ...]) -> list[tuple[TowerOp, ...]]:
    """Cut before each attention. Within a stage a row then needs no other row's new values."""
    starts = [0, *(index for index, op in enumerate(ops) if isinstance(op, AttendAll))]
    return [ops[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
