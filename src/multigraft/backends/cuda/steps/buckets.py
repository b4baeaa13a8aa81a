"""The sizes to which steps are padded, so that a bounded set of CUDA graphs serves them."""

from collections.abc import Iterable
from typing import NamedTuple

LONGEST_SHORT = 16  # tokens of an input that takes only short tiles, such as a draft
_SHORT_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Past these a step's GEMMs hide its launches, so padding would cost more than a graph saves.
_LONG_SIZES = (32, *range(64, 512, 64), *range(512, 2048, 128), *range(2048, 4097, 256))
# A T4's GEMMs do so sooner, and to run every larger graph would add minutes to its start.
_MOST_ROWS_BEFORE_AMPERE = 512


class Bucket(NamedTuple):
    """How the tables of one half of a forward pass are laid out."""

    rows: int  # 0 for no padding and no graph
    has_long: bool  # tiles, whose launches a step that only decodes is spared


class Buckets:
    """The body is the ops before the `Select`, and the head those after it."""

    def __init__(self, max_rows: int, max_inputs: int, is_before_ampere: bool) -> None:
        """`max_inputs` bounds a batch's rows of logits too."""
        self.max_inputs, most = max_inputs, min(max_rows, max_inputs)
        longest = min(_LONG_SIZES[-1], _MOST_ROWS_BEFORE_AMPERE if is_before_ampere else max_rows)
        self.body = [
            *_up_to(min(max_rows, _SHORT_SIZES[-1]), _SHORT_SIZES, False),
            *_up_to(min(max_rows, longest), _LONG_SIZES, True),
        ]
        self.head = _up_to(most, (*_SHORT_SIZES, *range(384, most, 128)), False)

    def for_body(self, num_rows: int, longest_input: int) -> Bucket:
        is_long = longest_input > LONGEST_SHORT
        fitting = (each for each in self.body if each.rows >= num_rows and each.has_long >= is_long)
        return next(fitting, Bucket(0, True))

    def for_head(self, num_rows: int) -> Bucket:
        return next((each for each in self.head if each.rows >= num_rows), Bucket(0, False))


def _up_to(most: int, sizes: Iterable[int], has_long: bool) -> list[Bucket]:
    smaller = [Bucket(size, has_long) for size in sizes if size < most]
    return [*smaller, Bucket(most, has_long)] if most else []
