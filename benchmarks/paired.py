"""Time two builds of multigraft in alternation, so that a drift in machine speed hits both."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import load
from servers import server


def time_pairs(
    commands: list[list], work: load.Workload, model: str, repeat: int, slice_seconds: float
) -> list[list[float]]:
    """Return the seconds of each command's server, for each of `repeat` fresh sets of prompts."""
    with ExitStack() as stack:
        servers = [
            stack.enter_context(server(command, log_name=f"server-{index}.log"))
            for index, command in enumerate(commands)
        ]
        pairs, slices = [], [slice_seconds or None] * len(servers)
        for number in range(repeat):
            for port, _ in servers:
                load.send_all(work, port, load.warm_up_bodies(work))
            order = -1 if number % 2 else 1
            pairs.append(alternate(servers[::order], work, slices)[::order])
        if model == load.MODEL:
            for port, _ in servers:
                load.logprob_gap(work, port, together=True)
    return pairs


def alternate(
    servers: list[tuple[int, int]], work: load.Workload, slices: list[float | None]
) -> list[float]:
    """Send both servers the same requests, and let only one of them run at any moment."""
    bodies, seconds, runs = load.make_bodies(work), [0.0] * len(servers), {}
    with ThreadPoolExecutor(len(servers)) as pool, ExitStack() as stack:
        for _, pid in servers:
            stack.callback(os.killpg, pid, signal.SIGCONT)
            os.killpg(pid, signal.SIGSTOP)
        unfinished = dict(enumerate(servers))
        while unfinished:
            for index, (port, pid) in list(unfinished.items()):
                start = time.perf_counter()
                os.killpg(pid, signal.SIGCONT)
                if index not in runs:
                    runs[index] = pool.submit(load.send_all, work, port, bodies)
                done, _ = wait([runs[index]], slices[index])
                os.killpg(pid, signal.SIGSTOP)
                seconds[index] += time.perf_counter() - start
                if done:
                    runs[index].result()
                    del unfinished[index]
    return seconds
