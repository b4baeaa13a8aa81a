"""What `Device` asks of torch.cuda, against a fake that keeps CUDA's and PyTorch's rules.

`test_device_on_gpu.py` has the same cases for a real card.
"""

import gc
import inspect
import subprocess
import sys
import threading
import weakref
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from multigraft.backends.cuda import backend, capture, device, pinned
from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.tp.worker import Worker
from multigraft.backends.interface import DeviceLostError, ModuleDelta
from tests.backends import programs
from tests.backends.cuda.targets import cuda_target
from tests.backends.rig import Rig

GPU = torch.device("cuda", 1)


class Stream:
    def __init__(self, cuda, name):
        self.cuda, self.name = cuda, name

    def wait_stream(self, other):
        self.cuda.note("wait", self.name, other.name)
        if other is self.cuda.capturing:
            self.cuda.unjoined.add(self)
        self.cuda.unjoined.discard(other)

    def synchronize(self):
        self.cuda.note("synchronize", self.name)

    def record_event(self, event):
        self.cuda.note("record", self.name)


class Event:
    def __init__(self, cuda):
        self.cuda = cuda
        cuda.note("new event")

    def synchronize(self):
        self.cuda.note("wait for event")

    def __del__(self):
        self.cuda.log.append(("destroy event",))


class Graph:
    def __init__(self, cuda):
        self.cuda, self.workspaces, self.is_live = cuda, [], False

    def capture_begin(self, pool, capture_error_mode):
        cuda = self.cuda
        assert not cuda.capturing
        assert capture_error_mode == "thread_local"
        self.pool, self.stream = pool or object(), cuda.current_stream()
        cuda.capturing, cuda.graph = self.stream, self

    def capture_end(self):
        assert not self.cuda.unjoined
        self.cuda.capturing, self.cuda.graph, self.is_live = None, None, True
        self.cuda.graphs.add(self)

    def replay(self):
        assert self.is_live
        pools = [graph.pool for graph in self.cuda.graphs if graph.is_live]
        for workspace in self.workspaces:
            assert workspace.pool in pools or workspace in self.cuda.workspaces.values()

    def reset(self):
        if self.is_live:
            self.is_live = False
            self.cuda.log.append(("destroy in a capture" if self.cuda.capturing else "destroy",))
            self.cuda.workspaces.pop(self.stream, None)

    __del__ = reset


class FakeCuda(threading.local):
    """A thread's current device and stream are its own, and the slots are shared."""

    __slots__ = ("capturing", "graph", "graphs", "is_lost", "log", "pins", "unjoined", "workspaces")
    index, stream_now = 0, None

    def install(self, monkeypatch):
        self.log, self.pins, self.unjoined, self.workspaces = [], [], set(), {}
        self.capturing, self.graph, self.graphs, self.is_lost = None, None, weakref.WeakSet(), False
        default, numbers = Stream(self, "default"), count()
        streams = [Stream(self, number) for number in range(32)]
        card = SimpleNamespace(multi_processor_count=132, major=9, minor=0)
        for name, value in {
            "CUDAGraph": lambda: Graph(self),
            "Event": lambda: Event(self),
            "Stream": lambda *_, **__: streams[next(numbers) % 32],
            "current_stream": lambda: self.stream_now or default,
            "default_stream": lambda *_: default,
            "device": lambda place: self._with("index", place.index),
            "empty_cache": lambda: self.note("empty_cache"),
            "get_device_capability": lambda *_: (9, 0),
            "get_device_properties": lambda _: card,
            "graph_pool_handle": object,
            "is_current_stream_capturing": lambda: self.current_stream() is self.capturing,
            "stream": self._stream,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        real_empty = torch.empty

        def empty(*shape, device=None, pin_memory=False, **options):
            tensor = real_empty(*shape, **options)
            if pin_memory:
                self.pins.append(weakref.ref(tensor))
            elif device == GPU:
                self.note("allocate", self.current_stream().name)
            return tensor

        monkeypatch.setattr(torch, "empty", empty)

    def current_stream(self):
        return torch.cuda.current_stream()

    def note(self, *call):
        if self.is_lost:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self.log.append(call)

    def gemm(self):
        new = SimpleNamespace(pool=self.graph and self.graph.pool, identity=object())
        workspace = self.workspaces.setdefault(self.current_stream(), new)
        if self.graph:
            self.graph.workspaces.append(workspace)

    def _stream(self, stream):
        self.log.append(("context", self.index))  # Leaving restores a stream of that device.
        return self._with("stream_now", stream)

    @contextmanager
    def _with(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    fake.install(monkeypatch)
    monkeypatch.setattr(device, "POOL", pinned.PinnedPool())
    capture.streams_of.cache_clear()
    yield fake
    capture.streams_of.cache_clear()


def gpu():
    return Device(GPU, torch.float16)


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    return thread


def test_fetches_keep_their_values_and_share_a_few_buffers(cuda):
    card, results = gpu(), []
    for step in range(20):
        values = torch.arange(6 * step).view(step, 6)
        first, second = card.fetch(values.T), card.fetch(-values.float())
        card.fetch(values)
        results.append((values.numpy(), second(), first()))
    for values, negated, transposed in results:
        np.testing.assert_array_equal(negated, -values)
        np.testing.assert_array_equal(transposed, values.T)
    assert max(len(cuda.pins), cuda.log.count(("new event",))) <= 4


def test_pinned_memory_is_never_freed_and_serves_the_next_back_end(cuda):
    for _ in range(3):
        card = gpu()
        assert card.pinned(5, torch.int32).shape == (5,)
        card.fetch(torch.ones(3))()
        assert card.load(9, lambda host: host.fill_(7)).tolist() == [7] * 9
        card.release()
    vars(device.POOL).clear()
    del card
    assert [pin() is not None for pin in cuda.pins] == [True] * 3


def test_kept_value_outlives_the_interpreter():
    code = f"""
import ctypes, io
T = object
{inspect.getsource(pinned.keep_forever)}
kept, other = (io.BufferedWriter(io.FileIO(1, "w", closefd=False)) for _ in range(2))
kept.write(b"kept"), other.write(b"other")  # Each is flushed when it is destroyed.
keep_forever(kept)
"""
    assert subprocess.check_output([sys.executable, "-S", "-c", code]) == b"other"


@pytest.mark.parametrize("is_lost", [False, True])
def test_back_end_frees_its_graphs_after_its_last_step_and_only_on_a_live_device(cuda, is_lost):
    card = gpu()
    card.capture(cuda.gemm)
    cuda.log.clear()
    cuda.is_lost = is_lost
    backend._release(card, {"_is_forked": False})
    del card
    calls = [call[0] for call in cuda.log if call[0] != "context"]
    assert calls == ([] if is_lost else ["synchronize", "destroy", "empty_cache"])


def test_forked_child_makes_no_call_to_cuda(cuda):
    card = gpu()
    card.capture(cuda.gemm)
    attributes = {"_is_forked": True, "waits": [card.fence(), card.fetch(torch.ones(3))]}
    cuda.log.clear()
    backend._release(card, attributes)
    del card, attributes
    assert not cuda.log


def test_adapter_waits_for_the_steps_that_may_read_its_memory(cuda):
    gpu().load(9, torch.Tensor.zero_)
    assert cuda.log[-2:] == [("allocate", 0), ("wait", 0, "default")]


def test_loader_thread_touches_no_other_gpu(cuda):
    card, loaded = gpu(), []
    own = backend.CudaBackend.__new__(backend.CudaBackend)
    own._device, own._pool = card, backend.AdapterPool(card, {})
    modules = {"norm": ModuleDelta(gain=np.ones(4, np.float32))}
    in_thread(lambda: loaded.append(own.prepare_adapter(modules))).join()
    assert loaded
    assert {call[1] for call in cuda.log if call[0] == "context"} == {GPU.index}


def test_garbage_is_not_collected_in_a_capture(cuda):
    def forward():
        assert not gc.isenabled()

    gpu()._graphs.capture(forward)
    assert gc.isenabled()


def test_other_thread_destroys_its_graphs_only_after_the_capture(cuda):
    old, threads = gpu(), []
    old.capture(cuda.gemm)

    def forward():
        threads.append(in_thread(old.release))
        threads[0].join(0.05)

    gpu()._graphs.capture(forward)
    threads[0].join()
    assert cuda.log[-1] == ("destroy",)
    assert ("destroy in a capture",) not in cuda.log


def test_graphs_keep_their_workspace_when_other_back_ends_go(cuda):
    cards = [gpu() for _ in range(40)]
    replays = [[card.capture(cuda.gemm) for _ in range(2)] for card in cards]
    for index, card in enumerate(cards[:-1]):
        card.release()
        for replay in (replay for own in replays[index + 1 :] for replay in own):
            replay()


def test_many_captures_neither_wait_nor_empty_the_cache_again(cuda):
    card = gpu()
    for _ in range(5):
        card.capture(cuda.gemm)
    calls = [call[0] for call in cuda.log]
    assert (calls.count("empty_cache"), calls.count("synchronize")) == (1, 0)


def test_capture_that_runs_out_of_memory_ends_and_another_can_follow(cuda):
    card = gpu()

    def forward():
        with card.overlapped(lambda: None):
            raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        card._graphs.capture(forward)
    assert gc.isenabled()
    assert cuda.current_stream().name == "default"
    card.capture(cuda.gemm)()


def test_rank_that_loses_its_gpu_in_a_load_says_so():
    def lose(_):
        raise DeviceLostError("the GPU is lost")

    worker = Worker(0)
    worker._shard = SimpleNamespace(adapter=dict)
    worker._backend = SimpleNamespace(prepare_adapter=lose)
    with pytest.raises(DeviceLostError):
        worker.load(0, {}, [])


def test_modes_of_the_callers_thread_do_not_reach_the_back_end():
    with torch.inference_mode():
        rig = Rig(cuda_target("float32"), programs.LLAMA, max_num_seqs=2)
    with torch.autocast("cuda" if torch.cuda.is_available() else "cpu"):
        rig.check(rig.sequence(2), tolerance=5e-5)
