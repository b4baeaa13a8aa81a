"""The server's start, its memory over a thousand adapters, and the longest pause in a stream."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from harness.load import MODEL, WORKLOADS, make_bodies, post, send
from harness.make_adapters import ensure_adapters
from harness.servers import SERVE, resident_mb, server
from harness.shape import Shape

BODY = make_bodies(WORKLOADS["single"])[0]


def longest_pause(port: int, disturbance: dict) -> float:
    times = []
    with ThreadPoolExecutor(1) as pool, post(port, BODY | {"max_tokens": 4000}) as stream:
        other = pool.submit(send, port, BODY | {"max_tokens": 1} | disturbance)
        for line in stream:
            if line.startswith(b"data:"):
                times.append(time.perf_counter())
            if other.done() and len(times) > 10:
                break
        other.result()
    return round(max(later - earlier for earlier, later in pairwise(times)), 3)


def main() -> None:
    for name in ("thousand", "shared-prefix"):
        folder = ensure_adapters(Shape.of(MODEL), WORKLOADS[name])
    command, start = [*SERVE, MODEL, "--adapter-dir", folder], time.perf_counter()
    with server(command) as (port, _):
        figures = {"healthy_s": round(time.perf_counter() - start, 2)}
        figures["pause_for_adapter_s"] = longest_pause(port, {"model": "wide0"})
        figures["pause_for_prompt_s"] = longest_pause(port, {"prompt": list(range(1000, 5000))})
    print(json.dumps(figures))

    tight = ["--adapter-memory-bytes", "64000000", "--kv-cache-memory-bytes", "32000000"]
    short, resident = BODY | {"prompt": BODY["prompt"][:17], "max_tokens": 2}, []
    with server(command + tight) as (port, pid), ThreadPoolExecutor(16) as clients:
        for first in range(0, 1000, 100):
            bodies = (short | {"model": f"t{index}"} for index in range(first, first + 100))
            list(clients.map(lambda body: send(port, body), bodies))
            resident.append(resident_mb(pid))
    print(json.dumps({"resident_mb_after_each_hundred": resident}))


if __name__ == "__main__":
    main()
