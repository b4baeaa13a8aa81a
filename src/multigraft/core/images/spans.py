"""The images of a request. A waiting request holds a reference to each, and no patches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from multigraft.model.vision.tower import Grid, Patches


@dataclass(frozen=True)
class ImageRef:
    """An image that has been decoded once, and so is known to be whole."""

    digest: bytes  # of its content, and of every setting that changes its patches
    # Its crops, in the prompt's order. This is slow, so the engine thread never calls it.
    read: Callable[[], Sequence[Patches]] = field(compare=False, repr=False)


class ImageSpan(NamedTuple):
    """The tokens of a prompt that stand for one crop, row by row."""

    start: int
    grid: Grid  # in tokens
    image: ImageRef
    crop: int  # its index in what `image.read` gives

    @property
    def stop(self) -> int:
        return self.start + self.grid.size
