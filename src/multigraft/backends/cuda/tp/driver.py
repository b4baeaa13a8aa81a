"""Tensor parallelism, in the engine's process: the driver sends each step to a worker for each GPU.

The engine's own process joins no collective, so a dead rank can never leave it waiting in one.
"""

import itertools
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import torch

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cache_size import CacheSize
from multigraft.backends.cuda.backend import dtype_of, forked_error
from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.tp.messages import pack
from multigraft.backends.cuda.vision.tower import CudaTower
from multigraft.backends.cuda.weights import Read
from multigraft.backends.formats import NONE_QUANTIZED, QuantizedWeights
from multigraft.backends.interface import Batch, DeviceLostError, ModuleDelta, StepResult
from multigraft.errors import ModelError
from multigraft.model.ops import Program
from multigraft.model.vision.tower import Tower

_GRACE_SECONDS = 5.0  # for the other ranks to reject a step too, once one rank has


@dataclass(frozen=True, eq=False)
class _RemoteAdapter:
    number: int


class ParallelBackend:
    def __init__(
        self,
        program: Program,
        read: Read,
        config: EngineConfig,
        max_model_len: int,
        devices: Sequence[torch.device],
        quantized: QuantizedWeights = NONE_QUANTIZED,
    ) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._steps: list[Connection] = []
        self._loads: list[Connection] = []
        self._load_lock, self._numbers, self._dropped = (
            threading.Lock(),
            itertools.count(),
            deque[int](),
        )
        self._process, folder = os.getpid(), TemporaryDirectory(prefix="multigraft-")
        self._stop = weakref.finalize(self, _stop, self._process, self.processes, folder)
        try:
            for rank in range(len(devices)):
                self._spawn(rank)
            store = f"file://{folder.name}/store"
            setup = program, read, dict(quantized), config, max_model_len, devices, store
            sizes = self._call_workers(self._steps, setup)
        except BaseException as error:
            self._stop()
            if isinstance(error, DeviceLostError):
                raise ModelError(f"the ranks could not start: {error}") from error
            raise
        caches, *others = zip(*sizes, strict=True)
        num_blocks, num_slots = zip(*caches, strict=True)
        self.cache_size = CacheSize(tuple(map(min, zip(*num_blocks, strict=True))), min(num_slots))
        self.block_size, self.max_rows, *rest = map(min, others)
        self.adapter_budget_bytes, self.bytes_per_value, self.runs_ahead, self._spare_bytes = rest
        self._first_device, self._dtype = devices[0], dtype_of(config)

    def prepare_adapter(self, modules: Mapping[str, ModuleDelta]) -> object:
        with self._load_lock:
            adapter = _RemoteAdapter(next(self._numbers))
            # Workers learn of a dropped adapter with the next load, which needs its memory.
            weakref.finalize(adapter, self._dropped.append, adapter.number)
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            for error in filter(
                None, self._call_workers(self._loads, (adapter.number, dict(modules), dropped))
            ):
                raise error
        return adapter

    def load_tower(self, tower: Tower, read: Read) -> CudaTower:
        """It is whole, on the first GPU. In this process it cannot take a rank's cached memory."""
        return CudaTower(tower, read, Device(self._first_device, self._dtype), self._spare_bytes)

    def run(self, batch: Batch) -> StepResult:
        outputs: StepResult = self._call_workers(self._steps, pack(batch, _number))[0]
        return outputs

    def after_fork(self) -> None:
        if os.getpid() != self._process:
            raise forked_error()

    def _spawn(self, rank: int) -> None:
        (steps, their_steps), (loads, their_loads) = Pipe(), Pipe()
        self._steps.append(steps)
        self._loads.append(loads)
        handles = their_steps.fileno(), their_loads.fileno()
        # Unlike multiprocessing, `python -m` never runs the user's script again.
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", *map(str, (rank, *handles))]
        defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        with their_steps, their_loads:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=handles,
                env=defaults | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the user's program to handle
            )
        self.processes.append(process)

    def _call_workers(self, channels: Sequence[Connection], message: object) -> list[Any]:
        """Return every worker's reply, or raise the exception that all workers gave."""
        data, replies = pickle.dumps(message), dict[Any, tuple[bool, Any]]()
        errors: list[Exception] = []
        try:
            for channel in channels:
                channel.send_bytes(data)
            while len(replies) < len(channels):
                ready = wait(channels, _GRACE_SECONDS if errors else None)
                replies |= {each: each.recv() for each in channels if each in ready}
                errors = [value for succeeded, value in replies.values() if not succeeded]
                if not ready or any(isinstance(error, DeviceLostError) for error in errors):
                    self._fail(errors[0])
        except (EOFError, OSError):
            self._fail(errors[0] if errors else DeviceLostError("the process of a rank has died"))
        if errors:
            if len(errors) < len(channels):
                self._fail(errors[0])
            raise errors[0]
        return [replies[channel][1] for channel in channels]

    def _fail(self, error: Exception) -> NoReturn:
        self._stop()
        raise DeviceLostError(str(error)) from error


def _number(adapter: object) -> int:
    if not isinstance(adapter, _RemoteAdapter):
        raise TypeError("an adapter was not prepared by this back end")
    return adapter.number


def _stop(
    owner: int, processes: Sequence[subprocess.Popen[bytes]], folder: TemporaryDirectory[str]
) -> None:
    # A forked child inherits this finalizer, and must not kill its parent's workers.
    if os.getpid() == owner:
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
        folder.cleanup()
