"""What the scheduler knows of a model's images, and what encoding them costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from multigraft.model.model import Model
from multigraft.model.ops import AttendAll, Linear, Merge
from multigraft.model.program import token_products
from multigraft.model.vision.tower import stages

_GEMM_ROWS = 96  # a multiple of the rows of every kernel's tile


class StageCost(NamedTuple):
    """The work of one patch in one stage of a tower, in the decoder's tokens at position zero."""

    fixed: float
    attention: float = 0.0  # for each patch of its crop

    def of_patch(self, num_patches: int) -> float:
        return self.fixed + self.attention * num_patches


@dataclass(frozen=True, kw_only=True)
class ImageConfig:
    """The first four fields are as in `Vision`. The default suits a model without images."""

    image_token: int = -1
    input_token: int = -1
    is_bidirectional: bool = False
    has_mrope: bool = False
    patches_per_token: int = 1
    stages: tuple[StageCost, ...] = ()
    cache_bytes: int = 0
    substitutes: Mapping[int, int] = field(default_factory=dict)  # as in `Spec`

    @property
    def piece_rows(self) -> int:
        """A piece is a multiple of these patches, unless so many cost too much."""
        return math.lcm(self.patches_per_token, _GEMM_ROWS)


def image_config(model: Model, cache_bytes: int) -> ImageConfig:
    substitutes = dict(model.spec.substitutes)
    if not (vision := model.vision):
        return ImageConfig(substitutes=substitutes)
    costs, patches_per_row, (token, _) = [], 1, token_products(model.program)
    for ops in stages(vision.tower.ops):
        fixed, attention = 1.0, 0
        for op in ops:
            if isinstance(op, Merge):
                patches_per_row = op.count
            elif isinstance(op, Linear):
                fixed += op.src.width * op.dst.width / patches_per_row
            elif isinstance(op, AttendAll):
                attention += 2 * op.dst.width
        costs.append(StageCost(fixed / token, attention / token))
    return ImageConfig(
        image_token=vision.image_token,
        input_token=vision.input_token,
        is_bidirectional=vision.is_bidirectional,
        has_mrope=vision.has_mrope,
        patches_per_token=vision.tower.merge_size**2,
        stages=tuple(costs),
        cache_bytes=cache_bytes,
        substitutes=substitutes,
    )
