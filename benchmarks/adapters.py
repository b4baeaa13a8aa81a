"""Print how long adapters take to load."""

import time
from pathlib import Path

import numpy as np
from harness import load
from harness.make_adapters import ensure_adapters
from harness.shape import Shape

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cpu.backend import CpuBackend
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source.folder import check_folder
from multigraft.model.files.hub import Hub
from multigraft.model.load import open_model
from multigraft.model.model import Model
from multigraft.model.program import projections

NUM_LOADS = 9


def row_norms(model: Model) -> dict[str, np.ndarray]:
    """The magnitudes at which PEFT starts DoRA."""
    return {
        name: np.linalg.norm(model.read(part.weight).astype(np.float32), axis=1)
        for name, part in projections(model.program).items()
    }


def print_load_times(model: Model, kinds: dict[str, Path]) -> None:
    backend = CpuBackend(model.program, model.read, EngineConfig(model=model.name), 256)
    print("milliseconds from the page cache: check + read + prepare = total")
    for name, stem in kinds.items():
        reader, rows = AdapterReader(model, None, None), []
        for folder in (Path(f"{stem}{index}") for index in range(NUM_LOADS)):
            (folder / "adapter_model.safetensors").read_bytes()
            marks = [time.perf_counter()]
            ref = check_folder(reader, folder, None).ref
            marks.append(time.perf_counter())
            adapter = ref.read()
            marks.append(time.perf_counter())
            backend.prepare_adapter(adapter.modules)
            rows.append(1000 * np.diff([*marks, time.perf_counter()]))
        for label, row in ("first", rows[0]), ("median", np.median(rows, axis=0)):
            print(f"{name}, {label}: {' + '.join(f'{ms:.1f}' for ms in row)} = {row.sum():.1f}")


def main() -> None:
    model, shape = open_model(load.MODEL, Hub(), None, None), Shape.of(load.MODEL)
    mixed = load.WORKLOADS["mixed"]
    plain, dora = ensure_adapters(shape, mixed), ensure_adapters(shape, mixed, row_norms(model))
    small = ensure_adapters(shape, load.WORKLOADS["thousand"])
    print_load_times(model, {"rank 16": plain / "a", "DoRA": dora / "a", "small": small / "t"})


if __name__ == "__main__":
    main()
