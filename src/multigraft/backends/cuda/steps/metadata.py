"""The tables that the kernels read in one half of a forward pass."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from multigraft.backends.cuda.geometry import AttentionKind, Geometry
from multigraft.backends.cuda.kernels.recurrent import StateTables
from multigraft.backends.cuda.steps.attention_tiles import HostTiles, Spans, Tiles
from multigraft.backends.cuda.steps.buckets import Bucket
from multigraft.backends.cuda.steps.images import cut_at_images
from multigraft.backends.cuda.steps.inputs import Inputs
from multigraft.backends.cuda.steps.lora_mapping import HostLoraMapping, LoraMapping
from multigraft.backends.cuda.steps.tables import Table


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
    rotary_positions: Tensor | None = None  # (rows,) or (3, rows), if not `positions`
    images: tuple[Tensor, Tensor] | None = None  # their rows, and their embeddings


class HalfTables:
    """What both halves of a pass need. With a bucket's rows, each table has a fixed length."""

    def __init__(
        self,
        geometry: Geometry,
        kinds: Iterable[AttentionKind],
        spans: Spans,
        inputs: Inputs,
        bucket: Bucket,
        max_inputs: int,
    ) -> None:
        self.lora = HostLoraMapping(inputs.blends, spans.counts, bucket, max_inputs)
        self.bucket = bucket if self.lora.fits else bucket._replace(rows=0)
        has_reach = geometry.is_bidirectional and inputs.has_images
        by_image = cut_at_images(spans, inputs.batch) if has_reach else spans
        self.attention = HostTiles(geometry, kinds, spans, by_image, self.bucket, max_inputs)
        self.sections: dict[str, Table] = self.attention.sections | self.lora.sections
