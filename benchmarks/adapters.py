"""Print how long adapters take to load, and the speed of `mixed` with DoRA over plain LoRA."""

import argparse
import asyncio
import statistics
import time
from pathlib import Path

import load
import numpy as np
from in_process import run_clients
from make_adapters import ensure_adapters
from shape import Shape

from multigraft import LLM
from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cpu.backend import CpuBackend
from multigraft.lora.peft.plan import AdapterReader
from multigraft.lora.source.folder import check_folder
from multigraft.model.hub import Hub
from multigraft.model.load import Model, open_model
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


def print_speeds(work: load.Workload, folders: dict[str, Path], repeat: int) -> None:
    """The kinds take turns on one engine, so that a change in the machine's speed hits both."""
    speeds = {name: [] for name in folders}
    with LLM(load.MODEL, device="cpu", **load.NO_SPECULATION) as llm:
        for folder in folders.values():
            asyncio.run(run_clients(llm, load.warm_up_bodies(work), work.clients, folder))
        for name, folder in [*folders.items()] * repeat:
            seconds = asyncio.run(run_clients(llm, load.make_bodies(work), work.clients, folder))
            speeds[name].append(load.counted_tokens(work) / seconds)
    plain, dora = map(statistics.median, speeds.values())
    print(f"mixed, tokens a second: plain {plain:.0f}, DoRA {dora:.0f} ({dora / plain:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3, help="runs of `mixed`; 0 for none")
    repeat = parser.parse_args().repeat
    model, shape = open_model(load.MODEL, Hub(), None, None), Shape.of(load.MODEL)
    mixed = load.WORKLOADS["mixed"]
    plain, dora = ensure_adapters(shape, mixed), ensure_adapters(shape, mixed, row_norms(model))
    small = ensure_adapters(shape, load.WORKLOADS["thousand"])
    print_load_times(model, {"rank 16": plain / "a", "DoRA": dora / "a", "small": small / "t"})
    if repeat:
        print_speeds(mixed, {"plain": plain, "DoRA": dora}, repeat)


if __name__ == "__main__":
    main()
