"""The pass that is launched before the scheduler has asked for it."""

import itertools

import numpy as np

from multigraft.backends.cuda.steps.forward import Launched
from multigraft.backends.cuda.steps.inputs import Inputs
from multigraft.backends.cuda.steps.tables import Table, column, spread


class Ahead:
    """Remembers what each input's output depends on, besides its block tables."""

    def __init__(self, inputs: Inputs, sampled: Table, launched: Launched) -> None:
        """The first inputs were launched with the `sampled` tokens for their own."""
        self.launched, self._starts, self._num_hidden = launched, inputs.starts, inputs.num_hidden
        self._indices = dict(zip(inputs.keys.tolist(), itertools.count()))
        self._tokens = np.concatenate([sampled, inputs.tokens[len(sampled) :]])
        self._of_inputs, self._shifts = inputs.blends.of_inputs, inputs.shifts
        self._blends = dict(zip(inputs.blends.numbers, itertools.count()))

    def find(self, inputs: Inputs) -> Table:
        """The index that each input had in this pass, or -1 if it was not computed in it."""
        found = column(map(self._indices.get, inputs.keys.tolist(), itertools.repeat(-1)))
        blends = column([self._blends.get(each, -1) for each in inputs.blends.numbers])
        is_same = (
            (inputs.starts == self._starts[found])
            & (inputs.counts == self.launched.num_rows[found])
            & (inputs.num_hidden == self._num_hidden[found])
            & (inputs.shifts == self._shifts[found])
            & (blends[inputs.blends.of_inputs] == self._of_inputs[found])
        )
        owners, places = spread(inputs.counts)
        tokens = self._tokens.take(self.launched.first_rows[found][owners] + places, mode="clip")
        is_same[owners[tokens != inputs.tokens]] = False
        return np.where(is_same, found, -1)
