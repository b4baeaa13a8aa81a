"""One crop on its way through a tower. Its pieces run eagerly, on the steps' stream."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.layers.forward_context import ForwardContext
from multigraft.backends.cuda.steps.buckets import Bucket
from multigraft.backends.cuda.steps.lora_mapping import Blends, HostLoraMapping, LoraMapping
from multigraft.backends.cuda.steps.metadata import DeviceMetadata
from multigraft.backends.cuda.vision.memory import on_device
from multigraft.backends.cuda.vision.stages import Stage, attend_all
from multigraft.model.operands import Buffer


class CudaEncoding:
    """A stage's results stay apart until it ends, since its attention reads all the old rows."""

    def __init__(
        self,
        device: Device,
        stages: Sequence[Stage],
        merge_count: int,
        inputs: Mapping[Buffer, NDArray[Any]],
        blends: Blends,
    ) -> None:
        self._device, self._stages, self._merge_count = device, stages, merge_count
        self._blends, self._count = blends, max(map(len, inputs.values()))
        for buffer, values in inputs.items():
            if values.shape != (self._count, buffer.width) or len(values) % merge_count:
                raise ValueError(f"the tower takes no {buffer.name} of shape {values.shape}")
        self._values = {each: device.tensor(inputs[each], torch.float32) for each in inputs}
        self._pieces: list[dict[Buffer, Tensor]] = []
        self._mappings: dict[int, LoraMapping] = {}  # by number of rows
        self._next = 0, 0  # stage and row

    def run(self, stage: int, rows: range) -> None:
        is_next = (stage, rows.start) == self._next and stage < len(self._stages)
        if not (is_next and rows and rows.stop <= self._count) or len(rows) % self._merge_count:
            raise ValueError(f"{rows} of stage {stage} is not a piece that can come next")
        on_device(self._device, partial(self._run, self._stages[stage], rows))
        self._next = (stage, rows.stop) if rows.stop < self._count else (stage + 1, 0)

    def result(self) -> NDArray[Any]:
        if self._next != (len(self._stages), 0):
            raise ValueError("the encoding has not ended")
        [embeddings] = self._values.values()
        return on_device(self._device, lambda: embeddings.cpu().numpy())

    def _run(self, stage: Stage, rows: range) -> None:
        none, own = self._device.empty(0), slice(rows.start, rows.stop)
        # A tower's rows have no tokens, positions or cache.
        metadata = DeviceMetadata(none, none, {}, {}, {}, None, self._mapping(len(rows)), 0)
        context = ForwardContext(metadata, {}, None)
        for buffer in stage.reads:
            context[buffer] = self._values[buffer][own]
        if op := stage.attention:
            context[op.dst] = attend_all(op, self._values[op.qkv].to(self._device.dtype), own)
        for run in stage.before_merge:
            run(context)
        if stage.after_merge:
            context.lora = self._mapping(len(rows) // self._merge_count)
        for run in stage.after_merge:
            run(context)
        self._pieces.append({buffer: context[buffer] for buffer in stage.keeps})
        if rows.stop == self._count:
            pieces, self._pieces = self._pieces, []
            self._values = pieces[0]
            if pieces[1:]:
                self._values = {b: torch.cat([each[b] for each in pieces]) for b in stage.keeps}

    def _mapping(self, num_rows: int) -> LoraMapping:
        if num_rows not in self._mappings:
            host = HostLoraMapping(self._blends, np.array([num_rows]), Bucket(0, True), 1)
            tables = {k: self._device.tensor(v, torch.int32) for k, v in host.sections.items()}
            self._mappings[num_rows] = host.on_device(tables.__getitem__)
        return self._mappings[num_rows]
