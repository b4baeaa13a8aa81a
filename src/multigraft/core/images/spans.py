"""The images of a request. A waiting request holds a reference to each, and no patches."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from multigraft.model.vision.tower import Grid, Patches


@dataclass(frozen=True)
class ImageRef:
    """An image that has been decoded once, and so is known to be whole."""

    digest: bytes  # of its content, and of every setting that changes its patches
    # Its crops, in the prompt's order. This is slow, so the engine thread never calls it.
    read: Callable[[], Sequence[Patches]] = field(compare=False, repr=False)
    num_bytes: int = field(default=0, compare=False)  # of the source that `read` holds


class ImageSpan(NamedTuple):
    """The tokens of a prompt that stand for one crop, row by row."""

    start: int
    grid: Grid  # in tokens
    image: ImageRef
    crop: int  # its index in what `image.read` gives

    @property
    def stop(self) -> int:
        return self.start + self.grid.size


def span_around(spans: Sequence[ImageSpan], position: int) -> ImageSpan | None:
    """The span that has tokens both before this position and from it on."""
    index = bisect.bisect_left(spans, position, key=attrgetter("start"))
    return spans[index - 1] if index and position < spans[index - 1].stop else None
