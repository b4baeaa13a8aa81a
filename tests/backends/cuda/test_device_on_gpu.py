"""Streams, graphs and faults on a real card. `test_device.py` checks the calls without one."""

import gc
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch

from multigraft.backends.cuda.device import Device
from tests.backends.cuda.targets import PLACE, needs_gpu

pytestmark = needs_gpu
BUSY_CYCLES = 200_000_000  # about a tenth of a second


class Product:
    """A graph of a GEMM whose sum is so long that cuBLAS splits it, in its workspace."""

    def __init__(self, meanwhile=lambda: None):
        self.device = Device(PLACE, torch.float16)
        self.x = torch.full((16, 2**16), 2**-4, dtype=torch.float16, device=PLACE)
        self.y = self.device.empty(16, 16)

        def forward():
            torch.mm(self.x, self.x.T, out=self.y)
            if torch.cuda.is_current_stream_capturing():
                meanwhile()

        with self.device.current():
            self.replay = self.device.capture(forward)

    def check(self):
        self.y.zero_()
        self.replay()
        assert self.y.unique().tolist() == [256]


def test_graphs_outlive_those_of_other_back_ends():
    first, second, third = (Product() for _ in range(3))
    for gone in (first, third):
        gone.device.release()
        gone.device.empty_cache()
        bystanders = [torch.zeros(2**23, device=PLACE) for _ in range(8)]
        second.check()
        assert not any(each.any() for each in bystanders)
    second.device.release()


def test_capture_survives_garbage_and_other_threads():
    old, loaded = Product(), []
    garbage = [Product()]
    garbage.append(garbage)

    def load():
        with old.device.current():
            loaded.append(old.device.load(2**24, lambda host: host.fill_(3)))
            old.check()

    releasing = threading.Thread(target=old.device.release)

    def meanwhile():
        nonlocal garbage
        garbage = None
        gc.collect()
        loader = threading.Thread(target=load)
        loader.start()
        loader.join()
        releasing.start()

    new = Product(meanwhile)
    releasing.join()
    new.check()
    assert loaded[0].unique().tolist() == [3]
    new.device.release()


def test_capture_that_runs_out_of_memory_leaves_the_device_usable():
    product = Product()
    device = product.device

    def forward():
        with device.overlapped(product.y.zero_):
            device.empty(2**40)

    with pytest.raises(torch.OutOfMemoryError):
        device._graphs.capture(forward)
    device._graphs.capture(partial(product.y.fill_, 5))()
    assert product.y.unique().tolist() == [5]
    product.check()
    device.release()


def test_dropped_adapter_is_not_overwritten_while_a_step_reads_it():
    device = Device(PLACE, torch.float16)
    device.empty_cache()
    with device.current():
        old = device.load(2**24, lambda host: host.fill_(1))
        address, read = old.data_ptr(), old.clone()
        torch.cuda._sleep(BUSY_CYCLES)
        read.copy_(old)
        del old
        new = device.load(2**24, lambda host: host.fill_(2))
    assert new.data_ptr() == address
    assert (read.unique().tolist(), new.unique().tolist()) == ([1], [2])


def test_fetches_in_flight_keep_their_own_values():
    device, waits = Device(PLACE, torch.float16), []
    values = torch.zeros(1000, dtype=torch.int32, device=PLACE)
    torch.cuda._sleep(BUSY_CYCLES)
    for _ in range(4):
        device.fetch(values.add_(1))
        waits.append(device.fetch(values.add_(1)))
    assert [set(wait().tolist()) for wait in waits] == [{2}, {4}, {6}, {8}]
    device.release()


TWO_DEVICES = """
import gc, os, torch
from multigraft.backends.cuda.device import Device

def use():
    device = Device(torch.device("cuda:0"), torch.float16)
    x, host = device.empty(8), device.pinned(8, torch.float16)
    x.copy_(host, non_blocking=True)
    return device, host, device.capture(x.zero_), device.fetch(x), device.load(8, lambda _: None)

dropped, kept_until_exit = use(), use()
"""
FAULT = """
try:
    torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]
    dropped[0].check()
except RuntimeError:
    del dropped
    gc.collect()
    print("alive")
"""
FORK = """
if not os.fork():
    del dropped, kept_until_exit
    gc.collect()
    print("alive", flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.parametrize("event", [FAULT, FORK], ids=["fault", "fork"])
def test_nothing_aborts_once_the_device_is_out_of_reach(event):
    command = [sys.executable, "-c", TWO_DEVICES + event]
    done = subprocess.run(command, stdout=subprocess.PIPE, timeout=120)
    assert (done.returncode, done.stdout.split()[-1:]) == (0, [b"alive"])


SECOND_GPU = """
import threading, torch
from multigraft.api.engine_config import EngineConfig
from multigraft.backends.cuda.backend import CudaBackend
from tests.backends.programs import LLAMA, random_adapter, random_weight

torch.cuda.set_device(1)
config = EngineConfig(dtype="float16", kv_cache_memory_bytes=2**22, enforce_eager=True)
backend, loaded = CudaBackend(LLAMA, random_weight, config, 64, torch.device("cuda:1")), []
load = lambda: loaded.append(backend.prepare_adapter(random_adapter(LLAMA, 4)))
loader = threading.Thread(target=load)
loader.start()
loader.join()
print(len(loaded), torch._C._cuda_hasPrimaryContext(0))
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_loader_thread_makes_no_context_on_the_first_gpu(pytestconfig):
    command = [sys.executable, "-c", SECOND_GPU]
    found = subprocess.check_output(command, cwd=pytestconfig.rootpath, timeout=120)
    assert found.split() == [b"1", b"False"]
