"""Encode one crop on the CPU back end, with no engine around it."""

import json
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np

from harness.real_shapes import TOWERS
from multigraft.backends.interface import Backend, ModuleDelta
from multigraft.model.config import read_config
from multigraft.model.operands import Weight
from multigraft.model.ops import AttendAll, Linear, Merge
from multigraft.model.program import projections
from multigraft.model.vision.tower import Grid, Patches, Tower, stages

RANK = 16
PIECE_ROWS = 288  # about what the engine gives a crop in one step


class TimedTower:
    """A square crop of random pixels, with `side` patches along each side."""

    def __init__(self, backend: Backend, tower: Tower, read: Callable, side: int) -> None:
        self.tower, self.num_patches = tower, side**2
        self.loaded = backend.load_tower(tower, read)
        pixels = np.random.default_rng(0).uniform(-1, 1, (self.num_patches, tower.pixels.width))
        patches = Patches(pixels.astype(np.float32), Grid(side, side))
        self.inputs = tower.inputs(patches, read(tower.table).astype(np.float32))
        self.adapter = self.loaded.prepare_adapter(random_deltas(tower))

    @classmethod
    def of_shape(cls, backend: Backend, name: str) -> "TimedTower":
        config, side = TOWERS[name]
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "config.json")).write_text(json.dumps(config))
            spec, _ = read_config(path, None)
        return cls(backend, spec.vision.tower, random_weight, side)

    def operations(self, is_adapted: bool) -> int:
        """Those of the GEMMs and of attention. Norms, softmax and GELU count for nothing."""
        products, rows = 0, self.num_patches
        for op in self.tower.ops:
            if isinstance(op, Merge):
                rows //= op.count
            elif isinstance(op, AttendAll):
                products += 2 * rows**2 * op.dst.width
            elif isinstance(op, Linear):
                lora = sum(RANK * sum(part.weight.shape) for part in op.parts)
                products += rows * (op.src.width * op.dst.width + is_adapted * lora)
        return 2 * products

    def speed(self, is_adapted: bool, clock: Callable[[], float] = time.perf_counter) -> float:
        """Operations a second, from the start of an encoding to its end."""
        rows, per_token = range(self.num_patches), self.tower.merge_size**2
        count, start = PIECE_ROWS // per_token * per_token, clock()
        encoding = self.loaded.start(self.inputs, [(self.adapter, 1.0)] * is_adapted)
        for stage in range(len(stages(self.tower.ops))):
            for first in rows[::count]:
                encoding.run(stage, rows[first : first + count])
        if not np.isfinite(encoding.result()).all():
            raise SystemExit("an embedding is not finite")
        del encoding
        return self.operations(is_adapted) / (clock() - start)


def random_weight(weight: Weight) -> np.ndarray:
    if not weight.shape:  # a clamp's bound
        return np.float32(4 if weight.name.endswith("max") else -4)
    shape = (len(weight.rows), *weight.shape[1:]) if weight.rows else weight.shape
    noise = np.random.default_rng(0).standard_normal(shape, np.float32) / math.sqrt(shape[-1])
    return (noise + (len(shape) == 1 and "bias" not in weight.name)).astype(ml_dtypes.bfloat16)


def random_deltas(tower: Tower) -> dict[str, ModuleDelta]:
    """A LoRA on every linear layer."""
    rng, deltas = np.random.default_rng(0), {}
    for name, part in projections(tower.ops).items():
        outputs, inputs = part.weight.shape
        a = rng.standard_normal((RANK, inputs), np.float32) / inputs**0.5
        deltas[name] = ModuleDelta(a, rng.standard_normal((outputs, RANK), np.float32) / 100)
    return deltas
