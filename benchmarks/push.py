"""Print the time from the start of a push to its first answer, and a large upload's memory.

The adapters are in float32, as PEFT saves them, on every linear layer. The memory needs Linux.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import load, servers
from harness.make_adapters import FOLDER
from harness.shape import Shape, short_name
from safetensors.numpy import save_file

import multigraft

RANK = 16


def write_adapter(folder: Path, shape: Shape, rank: int, seed: int) -> int:
    """Return the size of the weights' file."""
    rng, modules = np.random.default_rng(seed), shape.modules()
    tensors = {
        f"base_model.model.{module}.lora_{half}.weight": rng.standard_normal(size, np.float32) / 64
        for module, (inputs, outputs) in modules.items()
        for half, size in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    save_file(tensors, file := folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": shape.model, "r": rank}
    config |= {"lora_alpha": rank, "target_modules": sorted({*map(short_name, modules)})}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return file.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=9)
    repeat, shape = parser.parse_args().repeat, Shape.of(load.MODEL)
    FOLDER.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=FOLDER) as served, TemporaryDirectory(dir=FOLDER) as saved:
        command = [*servers.SERVE, load.MODEL, "--adapter-dir", served, "--allow-adapter-updates"]
        with servers.server(command) as (port, pid):

            def push() -> str:
                return multigraft.push(saved, "pushed", f"http://127.0.0.1:{port}", "").model

            def ask(model: str) -> None:
                load.post(port, {"model": model, "prompt": "Hello", "max_tokens": 1}).read()

            ask("base")
            rows = []
            for seed in range(repeat + 1):
                size = write_adapter(Path(saved), shape, RANK, seed)
                start, model, pushed = time.perf_counter(), push(), time.perf_counter()
                ask(model)
                rows.append((pushed - start, time.perf_counter() - start))
            print(f"rank {RANK}, {size / 1e6:.1f} MB: seconds until it is pushed, and has answered")
            print("first: {:.3f}, {:.3f}".format(*rows[0]))
            print(
                "median: {:.3f}, {:.3f}".format(
                    *map(statistics.median, zip(*rows[1:], strict=True))
                )
            )

            size = write_adapter(Path(saved), shape, 10 * RANK, 0)
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # This resets the peak.
            before, model = servers.resident_mb(pid), push()
            print(f"rank {10 * RANK}, {size / 1e6:.0f} MB: the growth of the server's peak memory")
            print(f"by the push: {servers.resident_mb(pid, 'VmHWM') - before} MB")
            ask(model)
            print(f"by its first answer too: {servers.resident_mb(pid, 'VmHWM') - before} MB")
            print(f"held afterwards: {servers.resident_mb(pid) - before} MB")


if __name__ == "__main__":
    main()
