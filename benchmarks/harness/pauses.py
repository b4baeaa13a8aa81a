"""How long a stream waits while the server does something else."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from harness.load import WORKLOADS, make_bodies, post

BODY = make_bodies(WORKLOADS["single"])[0]


def longest_pause(port: int, disturb: Callable[[], object]) -> float:
    times = []
    with ThreadPoolExecutor(1) as pool, post(port, BODY | {"max_tokens": 4000}) as stream:
        other = pool.submit(disturb)
        for line in stream:
            if line.startswith(b"data:"):
                times.append(time.perf_counter())
            if other.done() and len(times) > 10:
                break
        other.result()
    return round(max(later - earlier for earlier, later in pairwise(times)), 3)
