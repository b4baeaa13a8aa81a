"""Captures CUDA graphs, safely beside other threads and other back ends."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch

from multigraft.backends.cuda.pinned import keep_forever

# Held to capture, and for what must not happen meanwhile: destroying a graph and freeing memory.
# It is reentrant because a collection may release one back end in the middle of another's release.
CAPTURE_LOCK = threading.RLock()


class Streams(NamedTuple):
    copy: torch.cuda.Stream
    capture: torch.cuda.Stream
    side: torch.cuda.Stream  # joins a capture


@cache
def streams_of(torch_device: torch.device) -> Streams:
    """Back ends share these, because PyTorch hands out 32 streams in turn.

    With streams of their own, one back end's copy could land in another's capture. Other code
    seldom takes from the pool of high priority.
    """
    return Streams(*(torch.cuda.Stream(torch_device, priority=-1) for _ in Streams._fields))


class GraphPool:
    """Graphs that share their memory, and are destroyed together."""

    def __init__(self, torch_device: torch.device) -> None:
        self._torch_device, self._handle = torch_device, torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, function: Callable[[], object]) -> Callable[[], object]:
        """Unlike `torch.cuda.graph`, this does not wait for the GPU or empty caches each time."""
        scratch = torch.empty(1, device=self._torch_device)
        stream = streams_of(self._torch_device).capture
        with CAPTURE_LOCK, _without_collections(), torch.cuda.stream(stream):
            if not self._graphs:
                torch.cuda.empty_cache()  # A capture that lacks memory cannot take it from there.
            # PyTorch keeps a cuBLAS workspace for each stream, and from 2.12 frees it along with
            # any graph of that stream. Destroying one now makes `function` allocate a workspace in
            # this pool, where the memory stays for as long as these graphs do.
            blank = _new_graph()
            _record(blank, scratch.zero_, None)
            blank.reset()
            # A pool whose last graph is gone cannot be used again, so a failed graph stays too.
            self._graphs.append(graph := _new_graph())
            _record(graph, function, self._handle)
        return graph.replay

    def destroy(self) -> None:
        with CAPTURE_LOCK:
            while self._graphs:
                self._graphs.pop().reset()


def _new_graph() -> torch.cuda.CUDAGraph:
    """Only `reset` destroys it. A destructor could run in a capture, after a fault or a fork."""
    return keep_forever(torch.cuda.CUDAGraph())


def _record(
    graph: torch.cuda.CUDAGraph,
    function: Callable[[], object],
    pool: "torch.cuda._POOL_HANDLE | None",
) -> None:
    # Loader threads, other engines and NCCL's watchdog may use the device meanwhile.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        function()
    finally:
        graph.capture_end()


@contextmanager
def _without_collections() -> Iterator[None]:
    """Garbage may hold a graph, and destroying one in this thread invalidates the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
