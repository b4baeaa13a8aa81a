"""An image on its way through the tower, one crop after another."""

from collections import abc
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING

from multigraft.backends.interface import Encoding
from multigraft.core.group import Call
from multigraft.core.images.cache import CropKey
from multigraft.core.images.config import ImageConfig
from multigraft.core.images.keys import TowerBlend
from multigraft.core.images.spans import ImageRef
from multigraft.model.vision.tower import Floats

if TYPE_CHECKING:
    from multigraft.core.images.sequence import ImageSequence

EncodingFactories = abc.Sequence[abc.Callable[[], Encoding]]  # one a crop, with its patches


@dataclass(eq=False, slots=True)
class Crop:
    """A crop that running sequences have yet to compute."""

    key: CropKey
    num_patches: int
    embeddings: Floats | None
    users: dict["ImageSequence", None] = field(default_factory=dict)
    encoding: Encoding | None = None
    # Where the pieces that have been planned end.
    stage: int = 0
    row: int = 0
    pieces: list[tuple[int, range]] = field(default_factory=list)  # of this step, one a stage

    def plan(self, config: ImageConfig, most_work: float, max_piece_work: float) -> float:
        """Add patches to this step, and return their work, which may pass the limit by a little.

        `max_piece_work` is the most that is paid for a count of rows that suits a GEMM.
        """
        cost = config.stages[self.stage].of_patch(self.num_patches)
        is_affordable = config.piece_rows * cost <= max_piece_work
        unit = config.piece_rows if is_affordable else config.patches_per_token
        first = start = self.row
        stop = min(start + unit * max(int(most_work / cost / unit), 1), self.num_patches)
        if self.pieces and self.pieces[-1][0] == self.stage:
            first = self.pieces.pop()[1].start
        self.pieces.append((self.stage, range(first, stop)))
        self.stage, self.row = (
            (self.stage, stop) if stop < self.num_patches else (self.stage + 1, 0)
        )
        return (stop - start) * cost


@dataclass(eq=False, slots=True)
class EncodeTask:
    """The crops of one image that are wanted under one blend of changes to the tower."""

    image: ImageRef
    blend: TowerBlend
    tenant: str
    crops: list[Crop] = field(default_factory=list)  # without embeddings; never empty
    num_patches: int = 0  # of all crops that it has had
    is_open: bool = False  # whether its patches are being read, or are in memory
    factories: EncodingFactories = ()  # once they are in memory
    cancel_read: abc.Callable[[], object] | None = None

    @property
    def users(self) -> list["ImageSequence"]:
        return [*{user: None for crop in self.crops for user in crop.users}]

    @property
    def call(self) -> Call:
        """The most urgent that wants it, and then the oldest."""
        return min((user.group.call for user in self.users), key=attrgetter("priority", "number"))
