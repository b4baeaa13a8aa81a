"""Turn a batch into the tables of integers that the kernels read."""

import itertools
from array import array
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from multigraft.backends.cuda.geometry import AttentionKind, Geometry
from multigraft.backends.cuda.kernels.recurrent import StateTables
from multigraft.backends.cuda.steps.attention_tiles import HostTiles, Spans, Tiles
from multigraft.backends.cuda.steps.buckets import Bucket
from multigraft.backends.cuda.steps.lora_mapping import Blends, HostLoraMapping, LoraMapping
from multigraft.backends.cuda.tables import Table, column, integers, starts_of
from multigraft.backends.interface import MAX_ADDED_TOKENS, Batch, SequenceInput


class DeviceMetadata(NamedTuple):
    """The tables on the device for one half of a forward pass."""

    tokens: Tensor
    positions: Tensor
    slots: Mapping[int, Tensor]  # where each row's KV goes, by window
    blocks: Mapping[int, Tensor]  # all the block tables, by window
    attention: Tiles
    state: StateTables | None
    lora: LoraMapping
    vocab_size: int


def num_logits(seq_input: SequenceInput) -> int:
    return len(seq_input.targets) + len(seq_input.sample_specs)


class Inputs:
    """A batch as checked columns, with a value for each input."""

    def __init__(self, batch: Batch, geometry: Geometry) -> None:
        tokens, starts, blocks, adapters, specs, targets, _, sizes, *_ = zip(*batch, strict=True)
        self.starts, self.counts = column(starts), column(map(len, tokens))
        self.ends = self.starts + self.counts
        self.num_logits = column(map(len, specs)) + column(map(len, targets))
        self.blends = Blends(batch)
        own_sizes = [spec.vocab_size for own in specs for spec in own]
        self.vocab_size: int = max(geometry.vocab_size, *sizes, *own_sizes)
        self.tokens = integers(array("i", [*itertools.chain.from_iterable(tokens)]))
        if (bad := (self.starts < 0) | (self.counts < 1) | (self.ends > geometry.max_length)).any():
            start, end = self.starts[bad][0], self.ends[bad][0]
            raise ValueError(f"positions {start} to {end} are outside the model")
        if (bad := self.num_logits > self.counts).any():
            raise ValueError(f"{self.counts[bad][0]} tokens have too few rows for their logits")
        check_vocab_size(self.vocab_size, geometry.vocab_size)
        if self.tokens.min() < 0 or self.tokens.max() >= geometry.num_embeddings:
            for own, blend in zip(tokens, adapters, strict=True):
                limit = geometry.num_embeddings + MAX_ADDED_TOKENS * bool(blend)
                if not 0 <= min(own) <= max(own) < limit:
                    raise ValueError(f"a token is outside the vocabulary of {limit}")
        if set(map(len, blocks)) != {len(geometry.windows)}:
            raise ValueError(f"a sequence needs {len(geometry.windows)} block tables")
        self.tables = dict(zip(geometry.windows, zip(*blocks, strict=True), strict=True))
        needed = (self.ends - 1) // geometry.block_size + 1
        for tables in self.tables.values():
            if (bad := needed > (held := column(map(len, tables)))).any():
                raise ValueError(
                    f"a sequence needs {needed[bad][0]} blocks, and has {held[bad][0]}"
                )

    def rows(self) -> list[range]:
        firsts = starts_of(self.counts)
        return [*map(range, firsts.tolist(), (firsts + self.counts).tolist())]


class HalfTables:
    """What both halves of a pass need. With a bucket's rows, each table has a fixed length."""

    def __init__(
        self,
        geometry: Geometry,
        kinds: Iterable[AttentionKind],
        spans: Spans,
        blends: Blends,
        bucket: Bucket,
        max_inputs: int,
    ) -> None:
        self.lora = HostLoraMapping(blends, spans.counts, bucket, max_inputs)
        self.bucket = bucket if self.lora.fits else bucket._replace(rows=0)
        self.attention = HostTiles(geometry, kinds, spans, self.bucket, max_inputs)
        self.sections: dict[str, Table] = self.attention.sections | self.lora.sections


def check_vocab_size(size: int, own: int) -> None:
    if not 0 < size <= own + MAX_ADDED_TOKENS:
        raise ValueError(f"a vocabulary of {size} is not near {own}")
