"""Time two builds of multigraft in alternation, so that a drift in machine speed hits both."""

import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

from harness import load
from harness.servers import server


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
    """Send the servers the same requests, and return the seconds that each takes."""
    bodies = load.make_bodies(work)
    return take_turns(servers, lambda port: load.send_all(work, port, bodies), slices)[0]


def take_turns(
    servers: list[tuple[int, int]], job: Callable[[int], object], slices: list[float | None]
) -> tuple[list[float], list]:
    """Call `job` with each server's port, and let only one server run at any moment.

    Return each one's seconds and each job's result.
    """
    seconds, runs = [0.0] * len(servers), {}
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
                    runs[index] = pool.submit(job, port)
                done, _ = wait([runs[index]], slices[index])
                os.killpg(pid, signal.SIGSTOP)
                seconds[index] += time.perf_counter() - start
                if done:
                    runs[index].result()
                    del unfinished[index]
    return seconds, [run.result() for run in runs.values()]
