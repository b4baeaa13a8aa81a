"""`multigraft batch`: its time against the same work over HTTP, and its memory at two sizes."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.load import MODEL, WORKLOADS, make_bodies, post
from harness.make_adapters import ensure_adapters
from harness.servers import SERVE, SPECULATION_OFF, server
from harness.shape import Shape
from random_model import TINY, write_model

WORK = replace(WORKLOADS["mixed"], requests=128, prompt_tokens=32, output_tokens=32)


def run_batch(bodies, *flags) -> tuple[float, int]:
    """Return the seconds from start to exit and the peak of resident MB. Exit if a line fails."""
    with TemporaryDirectory() as folder:
        source = Path(folder, "in")
        with source.open("w") as file:
            for number, body in enumerate(bodies):
                line = {"custom_id": f"line-{number}", "url": "/v1/completions", "body": body}
                print(json.dumps(line), file=file)
        command = [sys.executable, "-m", "multigraft", "batch", "-i", source, "-o", f"{folder}/out"]
        start = time.perf_counter()
        process = subprocess.Popen([*command, "--served-model-name=base", SPECULATION_OFF, *flags])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit("the batch failed")
        return time.perf_counter() - start, round(usage.ru_maxrss * 1024 / 1e6)


def run_http(bodies, *flags) -> float:
    """Seconds from the server's start to the last response, with a client for each line."""

    def ask(body: dict) -> None:
        with post(port, body) as response:
            json.load(response)

    start = time.perf_counter()
    with server([*SERVE, *flags]) as (port, _), ThreadPoolExecutor(len(bodies)) as clients:
        list(clients.map(ask, bodies))
        return time.perf_counter() - start


def speed(repeat: int) -> dict:
    flags = "--model", MODEL, "--adapter-dir", ensure_adapters(Shape.of(MODEL), WORK)
    bodies = [body | {"stream": False, "stream_options": None} for body in make_bodies(WORK)]
    ways = {"batch": lambda: run_batch(bodies, *flags)[0], "http": lambda: run_http(bodies, *flags)}
    ratios = []
    # The two ways alternate in going first, because the machine's speed drifts.
    for turn in range(repeat):
        seconds = {name: ways[name]() for name in sorted(ways, reverse=turn % 2 == 1)}
        ratios.append(round(seconds["http"] / seconds["batch"], 3))
    return {"speed_ratios": ratios, "median": statistics.median(ratios)}


def memory(sizes: list[int]) -> dict:
    with TemporaryDirectory() as folder:
        write_model(Path(folder), TINY)
        flags = "--model", folder, "--kv-cache-memory-bytes", "4000000", "--num-threads", "1"
        peaks = {}
        for size in sizes:
            bodies = ({"prompt": f"{n}", "max_tokens": 1, "temperature": 0} for n in range(size))
            peaks[size] = run_batch(bodies, *flags)[1]
    return {"peak_mb_by_lines": peaks}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--lines", type=int, nargs="+", default=[10_000, 100_000])
    args = parser.parse_args()
    print(json.dumps(speed(args.repeat) if args.what == "speed" else memory(args.lines)))
