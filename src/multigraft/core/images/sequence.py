"""A sample of a request with images. Sequences of text alone run none of this code."""

import bisect
import hashlib
import itertools
from array import array

import numpy as np
from numpy.typing import NDArray

from multigraft.backends.interface import ImageRows, SequenceInput
from multigraft.core.group import SequenceGroup
from multigraft.core.images.config import ImageConfig
from multigraft.core.images.keys import image_key
from multigraft.core.images.spans import ImageSpan, span_around
from multigraft.core.images.task import Crop
from multigraft.core.sequence import Sequence


class ImageSequence(Sequence):
    def __init__(
        self,
        group: SequenceGroup,
        sample: int,
        block_size: int,
        shares_cache: bool,
        config: ImageConfig,
        max_chunk: int,
    ) -> None:
        """`max_chunk` is at most the rows of a step, for which windowed tables have room."""
        super().__init__(group, sample, block_size, shares_cache)
        self.spans, self._config, self._max_chunk = group.request.images, config, max_chunk
        self.crops: dict[int, Crop] = {}  # while it runs, by the index of each span still to come
        self.image_keys = [image_key(group, span) for span in self.spans]
        # Earlier answers are drafts only for the same pictures.
        self.root_hash = hashlib.sha256(self.root_hash + b"".join(self.image_keys)).digest()
        self.never_drafted = config.image_token
        self._stops = [span.stop for span in self.spans]
        # Under M-RoPE a crop takes as many positions as its longer side has tokens.
        gains = ((max(span.grid) - span.grid.size) * config.has_mrope for span in self.spans)
        self._shifts = [*itertools.accumulate(gains, initial=0)]  # after each count of spans

    @property
    def num_passed(self) -> int:
        """The spans that are wholly computed."""
        return bisect.bisect(self._stops, self.num_computed)

    @property
    def first_missing(self) -> int | None:
        """The index of the first span that waits for its embeddings."""
        return next((index for index, crop in self.crops.items() if crop.embeddings is None), None)

    @property
    def num_ready(self) -> int:
        """A chunk ends before a crop without embeddings, and never in a bidirectional one."""
        start = self.num_computed
        end = start + super().num_ready
        if (missing := self.first_missing) is not None:
            end = min(end, max(self.spans[missing].start, start))
        if self._config.is_bidirectional and end > start:
            end = min(end, start + self._max_chunk)
            if span := span_around(self.spans, end):
                end = span.start if span.start > start else span.stop
        return end - start

    def num_unsplit(self, num_tokens: int) -> int:
        """A chunk's length, once it has the rest of a bidirectional span that it would end in."""
        end = self.num_computed + num_tokens
        span = span_around(self.spans, end) if self._config.is_bidirectional else None
        return span.stop - self.num_computed if span else num_tokens

    def step_input(self, num_tokens: int) -> SequenceInput:
        plain, start, passed = super().step_input(num_tokens), self.num_computed, self.num_passed
        end, images = start + num_tokens, []
        if passed == len(self.spans) or self.spans[passed].start >= end:
            shift = self._shifts[passed]
            return plain._replace(rotary_positions=shift) if shift else plain
        tokens = array("i", plain.tokens)
        positions = np.tile(np.arange(start, start + len(tokens), dtype=np.int32), (3, 1))
        positions += self._shifts[passed]
        for index in range(passed, len(self.spans)):
            span = self.spans[index]
            if span.start >= end:
                break
            first, stop = max(span.start, start), min(span.stop, end)
            rows = slice(first - start, stop - start)
            own = slice(first - span.start, stop - span.start)
            embeddings = self.crops[index].embeddings
            assert embeddings is not None
            images.append(ImageRows(rows.start, embeddings[own]))
            tokens[rows] = array("i", [self._config.input_token]) * (stop - first)
            positions[:, rows] = span.start + self._shifts[index] + _grid_positions(span)[:, own]
            positions[:, rows.stop :] += self._shifts[index + 1] - self._shifts[index]
        rotary = positions if self._config.has_mrope else 0
        return plain._replace(tokens=tokens, images=images, rotary_positions=rotary)


def _grid_positions(span: ImageSpan) -> NDArray[np.int32]:
    """The time, row and column of each token."""
    return np.indices((1, *span.grid), np.int32).reshape(3, -1)
