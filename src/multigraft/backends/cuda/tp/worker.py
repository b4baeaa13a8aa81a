"""The process of one rank. A worker replies to each message with (succeeded, value or error)."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import distributed

from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cache_size import CacheSize
from multigraft.backends.cuda.adapters import DeviceAdapter
from multigraft.backends.cuda.backend import CudaBackend, explained_memory_errors
from multigraft.backends.cuda.collector import collect_less_often
from multigraft.backends.cuda.tp.collectives import TensorParallelGroup
from multigraft.backends.cuda.tp.messages import unpack
from multigraft.backends.cuda.tp.shard import Shard
from multigraft.backends.cuda.weights import Read
from multigraft.backends.formats import QuantizedWeights
from multigraft.backends.interface import DeviceLostError, ModuleDelta, StepResult
from multigraft.errors import MultigraftError
from multigraft.model.ops import Program

logger = logging.getLogger("multigraft")

# These errors come before a step's first collective, and on all ranks alike. Any other error leaves
# the ranks out of step.
_INPUT_ERRORS = MultigraftError, ValueError, TypeError, OverflowError


class Worker:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._adapters: dict[int, DeviceAdapter] = {}

    def start(
        self,
        program: Program,
        read: Read,
        quantized: QuantizedWeights,
        config: EngineConfig,
        max_model_len: int,
        devices: list[torch.device],
        store: str,
    ) -> tuple[CacheSize, int, int, int, int, bool, int]:
        torch_device, count = devices[self._rank], len(devices)
        if torch_device.type == "cuda":
            torch.cuda.set_device(torch_device)
            collect_less_often()
        transport = "nccl" if len(set(devices)) == count else "gloo"  # NCCL needs a GPU for each
        distributed.init_process_group(transport, store, rank=self._rank, world_size=count)
        shard = self._shard = Shard(program, read, self._rank, count)
        if shard.has_whole_heads and self._rank == 0:
            logger.warning("Some heads do not split %d ways, so each GPU holds them all.", count)
        tp_group = TensorParallelGroup(count, shard.partial_ops)
        with explained_memory_errors(config):
            own = CudaBackend(
                shard.program,
                shard.read,
                config,
                max_model_len,
                torch_device,
                tp_group,
                shard.cut_quantized(quantized),
            )
            if torch_device.type == "cuda":
                own.warm_up()
        self._backend = own
        adapters = own.adapter_budget_bytes, own.bytes_per_value
        sizes = own.cache_size, own.block_size, own.max_rows
        return *sizes, *adapters, own.runs_ahead, own.spare_bytes

    def load(
        self, number: int, modules: dict[str, ModuleDelta], dropped: list[int]
    ) -> Exception | None:
        for each in dropped:
            self._adapters.pop(each, None)
        try:
            self._adapters[number] = self._backend.prepare_adapter(self._shard.adapter(modules))
        except DeviceLostError:
            raise
        except Exception as error:  # A load may fail on one rank alone, and that harms no step.
            return RuntimeError(f"rank {self._rank}: {error!r}")
        return None

    def run(self, *batch: Any) -> StepResult:
        outputs = self._backend.run(unpack(batch, self._adapters.__getitem__))
        return [] if self._rank else outputs

    def reply(self, channel: Connection, function: Callable[..., object]) -> None:
        arguments = channel.recv()
        try:
            reply = True, function(*arguments)
        except _INPUT_ERRORS as error:
            reply = False, error
        except Exception as error:
            reply = False, DeviceLostError(f"rank {self._rank} failed: {error!r}")
        channel.send(reply)

    def serve(self, channel: Connection, function: Callable[..., object]) -> None:
        try:
            while True:
                self.reply(channel, function)
        finally:
            os._exit(0)  # The engine's process is gone, and a step may be stuck in a collective.


def main(index: int, step_handle: int, load_handle: int) -> None:
    worker, steps, loads = Worker(index), Connection(step_handle), Connection(load_handle)
    threading.Thread(target=worker.serve, args=(loads, worker.load), daemon=True).start()
    worker.reply(steps, worker.start)
    worker.serve(steps, worker.run)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
