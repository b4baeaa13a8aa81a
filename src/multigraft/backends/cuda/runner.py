"""Runs steps. While the host reads one decode step's tokens, the device computes the next."""

import itertools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from multigraft.backends.cache_size import CacheSize
from multigraft.backends.cuda.device import Device, Staging
from multigraft.backends.cuda.geometry import Geometry
from multigraft.backends.cuda.graphs import CudaGraphs
from multigraft.backends.cuda.lora_mapping import blend_of
from multigraft.backends.cuda.metadata import HostMetadata, num_logits
from multigraft.backends.cuda.model import CudaModel
from multigraft.backends.cuda.sampler import Sampler
from multigraft.backends.interface import Batch, SequenceInput, SequenceOutput

_STAGING_SPARE = 2**22  # integers, for sample specs and prompts
# A step launched ahead is wasted when a prefill joins, so launching ahead waits for steady decode.
_STEADY_STEPS = 3
# A draft wastes it too, and drafts tend to follow each other. This keeps that waste under 2%.
_STEADY_STEPS_AFTER_DRAFT = 64


class ModelRunner:
    def __init__(
        self,
        device: Device,
        model: CudaModel,
        geometry: Geometry,
        cache_size: CacheSize,
        graph_sizes: Sequence[int],
        logprobs_mode: str,
        broadcast: Callable[[Tensor], object],
    ) -> None:
        """`broadcast` makes a tensor the same on all ranks."""
        self._device, self._model, self._geometry = device, model, geometry
        self._num_blocks, self._graph_sizes = cache_size.num_blocks, graph_sizes
        self.runs_ahead = bool(graph_sizes) and not geometry.has_state
        self._logprobs_mode, self._broadcast = logprobs_mode, broadcast
        most = max(graph_sizes, default=0)
        self._cache = model.new_cache(cache_size, geometry.block_size)
        logits = device.empty(most, geometry.vocab_size, dtype=torch.float32)
        self._graphs = CudaGraphs(device, model, self._cache, logits)
        most_blocks = (
            most * len(geometry.windows) * (geometry.max_length // geometry.block_size + 1)
        )
        self._staging = Staging(device, most_blocks + _STAGING_SPARE)
        self._ahead: dict[Hashable, int] = {}  # the inputs launched ahead, and their logits' rows
        self._wait = _STEADY_STEPS  # decode steps until one is launched ahead

    def run(self, batch: Batch) -> list[SequenceOutput]:
        ahead, self._ahead = self._ahead, {}
        size = self._geometry.vocab_size
        decodes = all(
            len(w.tokens) == 1 and w.sample_specs and w.sample_specs[0].vocab_size <= size
            for w in batch
        )
        if decodes:
            self._wait -= 1
        elif any(len(seq_input.sample_specs) > 1 for seq_input in batch):
            self._wait = _STEADY_STEPS_AFTER_DRAFT
        else:
            self._wait = max(self._wait, _STEADY_STEPS)
        rows = (
            [ahead.get(self._key(seq_input), -1) for seq_input in batch]
            if ahead and decodes
            else [-1]
        )
        is_launched = min(rows) >= 0
        if not is_launched:
            rows = [0, *itertools.accumulate(map(num_logits, batch[:-1]))]
        sampler = Sampler(batch, rows, size, self._logprobs_mode)
        next_step = self._next_step(batch) if self._wait <= 0 else None

        if is_launched:
            views = self._staging.upload(
                (next_step.sections if next_step else {}) | sampler.sections
            )
            logits, finite = self._graphs.logits, None
        else:
            metadata = self._metadata(batch)
            views = self._staging.upload(metadata.sections | sampler.sections)
            logits, finite = self._forward(metadata, views)
        tokens, processed = sampler.sample(logits, views)
        self._broadcast(tokens)
        results = self._device.fetch(
            sampler.results(logits, processed, tokens, finite, views["scored"])
        )
        if next_step:
            views = views if is_launched else self._staging.upload(next_step.sections)
            last = self._geometry.num_embeddings - 1
            torch.clamp(tokens, 0, last, out=views["tokens"][: len(batch)])
            self._graphs.run(next_step, views)

        outputs = sampler.outputs(results(), finite is not None)
        if next_step:
            self._ahead = {
                self._key(_after(seq_input, output.tokens[0])): row
                for row, (seq_input, output) in enumerate(zip(batch, outputs, strict=True))
                if 0 <= output.tokens[0] <= last
            }
        return outputs

    def _metadata(self, batch: Batch) -> HostMetadata:
        return HostMetadata(batch, self._geometry, self._num_blocks, self._graph_sizes)

    def _forward(
        self, metadata: HostMetadata, views: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        if metadata.graph_size:
            return self._graphs.run(metadata, views), None
        return self._model.forward(metadata.on_device(views), self._cache)

    def _next_step(self, batch: Batch) -> HostMetadata | None:
        """The next decode step's metadata, without its tokens, if it has blocks and a graph."""
        geometry = self._geometry
        if not self.runs_ahead or any(
            seq_input.start + 2 > room
            for seq_input in batch
            for room in (
                geometry.max_length,
                *(len(t) * geometry.block_size for t in seq_input.blocks),
            )
        ):
            return None
        metadata = self._metadata([_after(seq_input, 0) for seq_input in batch])
        return metadata if metadata.graph_size else None

    def _key(self, seq_input: SequenceInput) -> Hashable:
        """Everything that a decoding sequence's logits depend on."""
        blend = tuple((adapter.number, strength) for adapter, strength in blend_of(seq_input))
        return (
            seq_input.tokens[0],
            seq_input.start,
            self._geometry.visible_blocks(seq_input),
            blend,
        )


def _after(seq_input: SequenceInput, token: int) -> SequenceInput:
    return SequenceInput(
        (token,), seq_input.start + 1, seq_input.blocks, seq_input.adapters, seq_input.sample_specs
    )
