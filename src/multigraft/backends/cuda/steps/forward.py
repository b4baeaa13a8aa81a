"""Launch a forward pass as two CUDA graphs: the body, up to the `Select`, and then the head.

Each half is padded to a bucket of its own, so the head runs for little more than the sampled rows.
A half that no graph suits runs the same code eagerly. Rows that want hidden states take a head of
their own, which is eager and stops before the LM head.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from multigraft.backends.cache_size import CacheSize
from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.geometry import Geometry
from multigraft.backends.cuda.kernels import prompts
from multigraft.backends.cuda.kernels.recurrent import StateTables
from multigraft.backends.cuda.model import CudaModel, Values
from multigraft.backends.cuda.steps import images, state_tables
from multigraft.backends.cuda.steps.attention_tiles import Spans
from multigraft.backends.cuda.steps.buckets import Bucket, Buckets
from multigraft.backends.cuda.steps.inputs import InputReader, Inputs
from multigraft.backends.cuda.steps.metadata import DeviceMetadata, HalfTables
from multigraft.backends.cuda.steps.staging import Staging, Views
from multigraft.backends.cuda.steps.tables import Table, padded, spread, starts_of

# A graph cannot read a table that did not fit. A body's are bounded, and a head's grow by the row.
_STAGING_SIZE, _STAGING_A_ROW = 2**19, 64


class Launched(NamedTuple):
    """A pass that the device may still be running. The next one overwrites its tensors."""

    logits: Tensor
    finite: Tensor  # nonzero for each row of the body that was finite
    hidden: Tensor | None  # if any input wants it
    first_logits: Table  # this and the rest have a value for each input
    first_hidden: Table
    first_rows: Table
    num_rows: Table

    def take(self, inputs: Table) -> "Launched":
        tables = self.first_logits, self.first_hidden, self.first_rows, self.num_rows
        return Launched(self.logits, self.finite, self.hidden, *(each[inputs] for each in tables))


class Forward:
    def __init__(
        self,
        device: Device,
        model: CudaModel,
        geometry: Geometry,
        buckets: Buckets,
        max_rows: int,
        cache_size: CacheSize,
        uses_graphs: bool,
    ) -> None:
        self._device, self._model, self._geometry, self._buckets = device, model, geometry, buckets
        self._uses_graphs = uses_graphs
        self._cache = model.new_cache(cache_size, geometry.block_size)
        most = buckets.max_inputs
        self.reader = InputReader(device, geometry, cache_size.num_blocks, most)
        self._body = Staging(device, _STAGING_SIZE)
        self._head = Staging(device, _STAGING_SIZE + _STAGING_A_ROW * most)
        self._results: dict[Hashable, Tensor] = {}  # all of the body's rows, for the heads
        self._finite = device.empty(max_rows, dtype=torch.int32)
        self._logits = device.empty(min(most, max_rows), geometry.vocab_size, dtype=torch.float32)
        self._replays: dict[tuple[Staging, Bucket, bool], Callable[[], object]] = {}

    def launch(
        self,
        inputs: Inputs,
        sampled: tuple[Tensor, Table] | None = None,
        buckets: tuple[Bucket, Bucket] | None = None,
    ) -> Launched:
        """`sampled` has tokens on the device, and which of them replace the first inputs' own.

        With `buckets`, the two halves are padded to those, even where they then run eagerly.
        """
        body, head = buckets or self._choose(inputs)
        causal = np.zeros_like(inputs.counts)
        spans = Spans(inputs.counts, inputs.starts + inputs.counts, inputs.offsets, causal)
        self._launch_body(inputs, spans, body, sampled)
        logits = self._launch_head(inputs, spans._replace(counts=inputs.num_logits), head)
        hidden = self._launch_hidden(inputs, spans._replace(counts=inputs.num_hidden))
        finite, counts = self._finite[: len(inputs.tokens)], inputs.counts
        firsts = starts_of(inputs.num_logits), starts_of(inputs.num_hidden), starts_of(counts)
        return Launched(logits, finite, hidden, *firsts, counts)

    def _choose(self, inputs: Inputs) -> tuple[Bucket, Bucket]:
        body, head = Bucket(0, True), Bucket(0, False)
        if self._uses_graphs:
            longest = int(inputs.counts.max())
            bucket = self._buckets.for_body(len(inputs.tokens), longest)
            takes_sdpa = self._geometry.sdpa_kinds and longest >= prompts.LEAST_TOKENS
            has_state = self._geometry.has_state
            fits = not has_state or state_tables.fits_graph(inputs.batch, bucket.rows)
            if fits and not (takes_sdpa or inputs.has_images):
                body = bucket
            if inputs.vocab_size == self._geometry.vocab_size:
                head = self._buckets.for_head(int(inputs.num_logits.sum()))
        return body, head

    def _launch_body(
        self, inputs: Inputs, spans: Spans, bucket: Bucket, sampled: tuple[Tensor, Table] | None
    ) -> None:
        geometry, most = self._geometry, self._buckets.max_inputs
        tables = HalfTables(geometry, geometry.body_kinds, spans, inputs, bucket, most)
        size, block_size = tables.bucket.rows, geometry.block_size
        owners, places = spread(inputs.counts)
        positions = inputs.starts[owners] + places
        sections = tables.sections | {
            "tokens": padded(inputs.tokens, size),
            "positions": padded(positions, size),
        }
        for window, offsets in spans.offsets.items():
            blocks = self.reader.tables[window].on_host[offsets[owners] + positions // block_size]
            slots = blocks * block_size + positions % block_size
            sections[f"slots{window}"] = padded(slots, size, -1)
        rotary, pictures = None, None
        if inputs.has_images:
            pictures = images.upload_images(inputs.batch, inputs.counts, self._device)
            shifted = positions + inputs.shifts[owners]
            by_axis = images.by_axis(shifted, inputs.batch, inputs.counts)
            rotary = self._device.tensor(by_axis, torch.int32)
        elif geometry.has_mrope:
            sections["shifted"] = padded(positions + inputs.shifts[owners], size)
        if geometry.has_state:
            sections |= state_tables.state_sections(inputs.batch, inputs.rows(), size, most)
        if sampled:
            sections["sources"] = sampled[1]  # last, because its length varies
        views = self._body.upload(sections)
        if sampled:
            tokens = sampled[0].clamp(0, geometry.num_embeddings - 1)
            torch.index_select(tokens, 0, views("sources"), out=views("tokens")[: len(sampled[1])])
        self._run(self._body, tables, partial(self._run_body, tables, views, rotary, pictures))

    def _launch_head(self, inputs: Inputs, spans: Spans, bucket: Bucket) -> Tensor:
        if not spans.counts.any():
            return self._logits[:0]
        tables, views = self._upload_head(inputs, spans, bucket)
        run = partial(self._run_head, tables, views, inputs.vocab_size)
        if inputs.vocab_size > self._geometry.vocab_size:
            return run()
        self._run(self._head, tables, run)
        return self._logits

    def _launch_hidden(self, inputs: Inputs, spans: Spans) -> Tensor | None:
        if not spans.counts.any():
            return None
        tables, views = self._upload_head(inputs, spans, Bucket(0, True))
        metadata, selected = self._select(tables, views)
        hidden = self._model.hidden(metadata, self._cache, selected)
        self._finite[views("selected")] *= hidden.sum(1).isfinite()
        return hidden

    def _upload_head(
        self, inputs: Inputs, spans: Spans, bucket: Bucket
    ) -> tuple[HalfTables, Views]:
        """`spans` count each input's last rows."""
        geometry, most = self._geometry, self._buckets.max_inputs
        tables = HalfTables(geometry, geometry.head_kinds, spans, inputs, bucket, most)
        owners, places = spread(spans.counts)
        rows = (inputs.counts.cumsum() - spans.counts)[owners] + places
        # The padding must be real rows too, since the head may look their tokens up.
        sections = tables.sections | {"selected": padded(rows, tables.bucket.rows)}
        return tables, self._head.upload(sections)

    def _run(self, half: Staging, tables: HalfTables, function: Callable[[], object]) -> None:
        if not (self._uses_graphs and tables.bucket.rows):
            function()
            return
        key = half, tables.bucket, bool(tables.lora.sections)
        if key not in self._replays:
            self._replays[key] = self._device.capture(function)
        self._replays[key]()

    def _run_body(
        self,
        tables: HalfTables,
        views: Views,
        rotary: Tensor | None,
        pictures: tuple[Tensor, Tensor] | None,
    ) -> None:
        geometry, state = self._geometry, None
        if rotary is None and geometry.has_mrope:
            rotary = views("shifted")
        if geometry.has_state:
            state = StateTables(*(views(f"state.{name}") for name in StateTables._fields))
        tokens, positions = views("tokens"), views("positions")
        metadata = self._metadata(tables, views, tokens, positions)._replace(
            slots={window: views(f"slots{window}") for window in geometry.windows},
            state=state,
            rotary_positions=rotary,
            images=pictures,
        )
        hidden, finite = self._model.body(metadata, self._cache)
        self._finite[: len(finite)].copy_(finite)
        for name, values in (*hidden.items(), ("tokens", tokens), ("positions", positions)):
            if name not in self._results:  # This is the first pass, which is never a capture.
                self._results[name] = values.new_empty((len(self._finite), *values.shape[1:]))
            self._results[name][: len(values)].copy_(values)

    def _run_head(self, tables: HalfTables, views: Views, vocab_size: int) -> Tensor:
        metadata, selected = self._select(tables, views)
        metadata, out = (
            metadata._replace(vocab_size=vocab_size),
            self._logits[: len(metadata.tokens)],
        )
        return self._model.head(metadata, self._cache, selected, out)

    def _select(self, tables: HalfTables, views: Views) -> tuple[DeviceMetadata, Values]:
        """A head gets a copy of its rows, since ops work in place and a capture runs them twice."""
        rows = views("selected")
        own = {name: values.index_select(0, rows) for name, values in self._results.items()}
        metadata = self._metadata(tables, views, own["tokens"], own["positions"])
        return metadata, {each: own[each] for each in self._model.selected}

    def _metadata(
        self, tables: HalfTables, views: Views, tokens: Tensor, positions: Tensor
    ) -> DeviceMetadata:
        blocks = {window: lists.buffer for window, lists in self.reader.tables.items()}
        attention, lora = tables.attention.on_device(views), tables.lora.on_device(views)
        size = self._geometry.vocab_size
        return DeviceMetadata(tokens, positions, {}, blocks, attention, None, lora, size)
