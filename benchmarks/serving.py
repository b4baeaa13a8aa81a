"""The server's start, its memory over a thousand adapters, and the longest pause in a stream."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness.load import MODEL, WORKLOADS, send
from harness.make_adapters import ensure_adapters
from harness.pauses import BODY, longest_pause
from harness.servers import SERVE, resident_mb, server
from harness.shape import Shape


def main() -> None:
    for name in ("thousand", "shared-prefix"):
        folder = ensure_adapters(Shape.of(MODEL), WORKLOADS[name])
    command, start = [*SERVE, MODEL, "--adapter-dir", folder], time.perf_counter()
    with server(command) as (port, _):
        figures = {"healthy_s": round(time.perf_counter() - start, 2)}
        others = {"adapter": {"model": "wide0"}, "prompt": {"prompt": list(range(1000, 5000))}}
        for name, fields in others.items():
            disturb = partial(send, port, BODY | {"max_tokens": 1} | fields)
            figures[f"pause_for_{name}_s"] = longest_pause(port, disturb)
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
