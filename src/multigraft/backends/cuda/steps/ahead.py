"""The pass that is launched before the scheduler has asked for it."""

from collections.abc import Sequence

from multigraft.backends.cuda.geometry import Geometry
from multigraft.backends.cuda.steps.device_lists import keys_of
from multigraft.backends.cuda.steps.forward import Launched
from multigraft.backends.interface import Batch, SequenceInput


class Ahead:
    """Remembers all that each input's logits depend on, and keeps no adapter alive."""

    def __init__(
        self, geometry: Geometry, batch: Batch, sampled: Sequence[int], launched: Launched
    ) -> None:
        """The batch's first inputs were launched with the `sampled` tokens for their own."""
        self._geometry, self.launched = geometry, launched
        self._indices = dict(zip(keys_of(batch), range(len(batch)), strict=True))
        self._tokens = [[token] for token in sampled]
        self._tokens += [[*each.tokens] for each in batch[len(sampled) :]]
        self._starts, self._blends = [each.start for each in batch], _blend_numbers(batch)

    def find(self, batch: Batch) -> list[int]:
        """The index that each input had in this pass, or -1 if it was not computed in it."""
        found, size, blocks = [], self._geometry.vocab_size, self.launched.blocks
        for key, each, blend in zip(keys_of(batch), batch, _blend_numbers(batch), strict=True):
            index = self._indices.get(key, -1)
            is_same = (
                index >= 0
                and each.start == self._starts[index]
                and [*each.tokens] == self._tokens[index]
                and blend == self._blends[index]
                and samples_once(each, size)
                and (tuple(each.blocks) == blocks[index] or self._sees(each, blocks[index]))
            )
            found.append(index if is_same else -1)
        return found

    def _sees(self, seq_input: SequenceInput, blocks: Sequence[Sequence[int]]) -> bool:
        """Whether its tables differ from these only past its last token."""
        count = self._geometry.num_blocks(seq_input)
        return [table[:count] for table in seq_input.blocks] == [table[:count] for table in blocks]


def samples_once(seq_input: SequenceInput, vocab_size: int) -> bool:
    """Whether it needs one row of logits, without added tokens."""
    specs = seq_input.sample_specs
    return len(specs) == 1 and not seq_input.targets and specs[0].vocab_size <= vocab_size


def _blend_numbers(batch: Batch) -> list[object]:
    return [[(getattr(a, "number", None), s) for a, s in each.adapters] for each in batch]
