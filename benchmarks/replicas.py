"""Replicas of one thread each: the speed of `mixed`, and how often an adapter is found loaded.

The script runs itself in a network namespace with only loopback, so the model must be cached.
"""

import argparse
import fcntl
import json
import os
import random
import socket
import statistics
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import load
from harness.make_adapters import ensure_adapters
from harness.servers import SERVE, counters, server
from harness.shape import Shape

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
MIXED = load.WORKLOADS["mixed"]
EVEN = load.Workload(32, 600, 16, 8, "t", 100)
MAX_CPU_LORAS = 60
SPEEDS = {
    "one-replica": ["--replicas", "1", "--num-threads", "1"],
    "two-replicas": ["--replicas", "2", "--num-threads", "1"],
    "one-thread": ["--num-threads", "1"],
    "two-threads": ["--num-threads", "2"],
}


def isolate() -> None:
    if sys.argv[-1] != "--inside":
        os.environ["HF_HUB_OFFLINE"] = "1"
        os.execvp("unshare", ["unshare", "-rn", sys.executable, *sys.argv, "--inside"])
    sys.argv.pop()
    with socket.socket() as probe:
        fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def speed(command: list, repeat: int) -> dict:
    with server(command) as (port, _):
        runs = load.repeated(MIXED, port, load.MODEL, repeat)
    speeds = [round(load.counted_tokens(MIXED) / seconds) for seconds in runs]
    return {"tokens_per_s": statistics.median(speeds), "runs": speeds}


def lookups(port: int) -> list[float]:
    totals = counters(port)
    return [totals[f"multigraft:adapter_cache_{name}"] for name in ("hits", "queries")]


def hits(command: list) -> dict:
    """Each request picks its adapter at random. The first round starts with none loaded."""
    picks, shares = random.Random(0), []
    with server(command) as (port, _), ThreadPoolExecutor(EVEN.clients) as clients:
        for _ in range(2):
            bodies = [
                body | {"model": f"t{picks.randrange(EVEN.adapters)}"}
                for body in load.make_bodies(EVEN)
            ]
            hits_before, queries_before = lookups(port)
            list(clients.map(lambda body: load.send(port, body), bodies))
            num_hits, num_queries = lookups(port)
            shares.append(round((num_hits - hits_before) / (num_queries - queries_before), 3))
    return dict(zip(("found_loaded_from_cold", "found_loaded"), shares, strict=True))


def main() -> None:
    isolate()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*SPEEDS, "hits"], default=[*SPEEDS, "hits"])
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    for work in (MIXED, load.WORKLOADS["thousand"]):
        folder = ensure_adapters(Shape.of(load.MODEL), work)
    command = [*SERVE, load.MODEL, "--adapter-dir", folder]
    for name in arguments.only:
        if name == "hits":
            figures = hits(
                [*command, *SPEEDS["two-replicas"], "--max-cpu-loras", str(MAX_CPU_LORAS)]
            )
        else:
            figures = speed([*command, *SPEEDS[name]], arguments.repeat)
        print(json.dumps({"case": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
