"""A vision tower whose embeddings are a hash of all that they should depend on."""

import weakref
from types import SimpleNamespace

import numpy as np

from multigraft.core.images.spans import ImageRef, ImageSpan
from multigraft.engine.images.tower import LazyTower
from multigraft.model.vision.tower import Grid
from tests.simulation.broken import escapes
from tests.simulation.model import IMAGE, embedding


class Patches:
    def __init__(self, picture, crop, grid):
        self.picture, self.crop, self.grid = picture, crop, grid


class Prepared:
    def __init__(self, content):
        self.content = content


class Encoding:
    def __init__(self, tower, patches, towers):
        self._tower, self._patches, self._towers = tower, patches, towers
        self._num_rows = patches.grid.size * tower.config.patches_per_token
        self._next = 0, 0

    def run(self, stage, rows):
        self._check(stage, rows)
        self._tower.pieces.append((self._patches.picture, stage, rows))
        self._tower.maybe_fail("encoding failed", self._patches.picture)

    @escapes
    def _check(self, stage, rows):
        assert (stage, rows.start) == self._next, "a piece is out of order"
        assert rows.start < rows.stop <= self._num_rows, "a piece is empty, or passes its crop"
        assert not len(rows) % self._tower.config.patches_per_token, "a piece splits a token"
        self._next = (stage, rows.stop) if rows.stop < self._num_rows else (stage + 1, 0)

    @escapes
    def result(self):
        assert self._next == (len(self._tower.config.stages), 0), "an encoding is not finished"
        patches = self._patches
        rows = range(patches.grid.size)
        values = [[embedding(patches.picture, patches.crop, row, self._towers)] for row in rows]
        return np.array(values, np.float32)


class Tower:
    """Stands for the back end and its tower, and knows what Python has not yet freed."""

    def __init__(self, config, maybe_fail=lambda fault, picture: None):
        self.config, self.maybe_fail = config, maybe_fail
        self.patches, self.encodings, self.adapters = (weakref.WeakSet() for _ in range(3))
        self.pieces, self.num_loads = [], 0
        outline = SimpleNamespace(table=SimpleNamespace(module=""), inputs=lambda each, _: each)
        self.lazy = LazyTower(self, outline, lambda _: 0)

    def spans(self, picture, grids, start, gap=0):
        """A picture is a number, and always has the same grids."""
        grids, spans = [Grid(*grid) for grid in grids], []

        def read():
            self.maybe_fail("image unreadable", picture)
            self.patches.update(crops := [Patches(picture, *each) for each in enumerate(grids)])
            return crops

        for crop, grid in enumerate(grids):
            spans.append(ImageSpan(start, grid, ImageRef(bytes([picture]), read), crop))
            start += grid.size + gap
        return spans

    def load_tower(self, tower, read):
        self.maybe_fail("tower failed to load", None)
        self.num_loads += 1
        return self

    def prepare_adapter(self, modules):
        self.adapters.add(prepared := Prepared(**modules))
        return prepared

    def start(self, inputs, adapters):
        towers = tuple((each.content, strength) for each, strength in adapters)
        self.encodings.add(encoding := Encoding(self, inputs, towers))
        return encoding


def with_placeholders(prompt, spans):
    prompt = [*prompt]
    for span in spans:
        prompt[span.start : span.stop] = [IMAGE] * span.grid.size
    return tuple(prompt)
