"""Time and memory at a usual size and at ten times that, each in a fresh process."""

import asyncio
import json
import subprocess
import sys
import time

from harness import load
from harness.in_process import run_clients
from harness.load import MODEL, WORKLOADS, Workload
from harness.make_adapters import ensure_adapters
from harness.servers import resident_mb
from harness.shape import Shape

from multigraft import LLM

# What grows, and the workload at 1 or 10 times its usual size.
JOBS = {
    "prompt": lambda times: Workload(1, 1, 800 * times, 1),
    "clients": lambda times: Workload(32 * times, 32 * times, 16, 8),
    "waiting": lambda times: Workload(500 * times, 500 * times, 1, 1),
    "adapters": lambda times: Workload(32, 100 * times, 4, 1, "t", 100 * times),
}


def measure(work: Workload) -> dict:
    adapters = ensure_adapters(Shape.of(MODEL), WORKLOADS["thousand"])
    with LLM(MODEL, **load.NO_SPECULATION) as llm:
        asyncio.run(run_clients(llm, load.make_bodies(Workload(1, 1, 8, 2)), 1, adapters))
        before, start = resident_mb("self"), time.perf_counter()
        bodies = load.make_bodies(work)
        asyncio.run(run_clients(llm, bodies, work.clients, adapters))
        seconds = round(time.perf_counter() - start, 2)
        return {"seconds": seconds, "added_mb": resident_mb("self") - before}


def main() -> None:
    if sys.argv[1:]:
        return print(json.dumps(measure(JOBS[sys.argv[1]](int(sys.argv[2])))))
    for name in JOBS:
        runs = (subprocess.check_output([sys.executable, __file__, name, n]) for n in ("1", "10"))
        print(json.dumps({name: [json.loads(run) for run in runs]}), flush=True)
    return None


if __name__ == "__main__":
    main()
