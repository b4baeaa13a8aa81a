"""A stand-in for an H100 and its driver that does no work, so that the host's work can be timed.

It patches PyTorch and Triton, and knows nothing of the engine. Device memory is host memory that
is never touched, so it takes none.

What still costs its real time:
- A Triton launch goes through all of `JITFunction.run`: binding, specializing and the cache key.
- A PyTorch op goes through the dispatcher. GEMMs and the large ops in `_OUTPUT_SHAPES` only
  allocate their output. Other ops compute on the CPU, which costs about a launch if they are small.

What is left out: Triton's launcher and the driver's own calls (some microseconds for each kernel,
copy, event and replay), cuBLAS's choice of kernel, and compiling. A step with more launches is
thus spared more.

A copy of integers from the device to the host gives random ids, which pass for sampled tokens.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

H100 = SimpleNamespace(
    name="H100 (stand-in)",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 * 10**9,
    shared_memory_per_block_optin=227 * 1024,
)
_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "tensor")
_LARGE = 2**14  # floating-point values, from which an op on the CPU would cost more than a launch


def _selected(x: Tensor, dim: int, index: Tensor) -> tuple[int, ...]:
    return *x.shape[:dim], len(index), *x.shape[dim + 1 :]


def _same(x: Tensor, *args: object) -> torch.Size:
    return x.shape


_OUTPUT_SHAPES = {
    "index_select": _selected,
    "gather": lambda x, dim, index: index.shape,
    "sum": lambda x, dim: (*x.shape[:dim], *x.shape[dim:][1:]),
    **dict.fromkeys(("cos", "sin"), _same),
}
_IN_PLACE = ("add_", "__iadd__", "mul_", "__imul__", "zero_", "fill_", "masked_fill_")


def _is_large(x: Tensor) -> bool:
    return x.is_floating_point() and x.numel() >= _LARGE


def _is_cuda(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _nothing(*args: object, **kwargs: object) -> None:
    pass


class _Event:
    __init__ = record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True


class _Stream:
    __init__ = wait_stream = wait_event = synchronize = _nothing
    cuda_stream = 0

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


class NullDriver:
    """`counts` has the "kernels", "gemms" and "replays" that were launched outside a capture."""

    def __init__(self, tokens: range, used_bytes: int = 0, card: SimpleNamespace = H100) -> None:
        self.counts: Counter[str] = Counter()
        self._card, self._free_bytes = card, card.total_memory - used_bytes
        self._tokens, self._random = tokens, np.random.default_rng(0)
        self._pinned: set[int] = set()  # addresses of storages
        self._captured: list[Callable[[], object]] | None = None  # copies to the host

    @contextmanager
    def installed(self) -> Iterator["NullDriver"]:
        """Kernels must be defined without TRITON_INTERPRET, or they are still interpreted."""
        with ExitStack() as stack:
            for owner, changes in (
                (torch.version, {"cuda": "12.8"}),
                (torch.cuda, self._cuda()),
                (torch, self._functions()),
                (Tensor, self._methods()),
                (functional, {"linear": lambda x, weight, bias=None: self._mm(x, weight.T)}),
                (triton.runtime.driver, {"_active": self._triton_driver()}),
                (triton.compiler, {"compile": self._compile}),
            ):
                stack.enter_context(patch.multiple(owner, **changes))
            yield self

    def _count(self, what: str, *args: object) -> None:
        if self._captured is None:
            self.counts[what] += 1

    # torch.cuda

    def _cuda(self) -> dict[str, object]:
        card, stream = self._card, _Stream()
        constants = {
            "is_available": True,
            "is_bf16_supported": card.major >= 8,
            "device_count": 1,
            "get_arch_list": [f"sm_{card.major}{card.minor}"],
            "current_device": 0,
            "get_device_name": card.name,
            "get_device_properties": card,
            "get_device_capability": (card.major, card.minor),
            "mem_get_info": (self._free_bytes, card.total_memory),
            "memory_reserved": 0,
            "max_memory_reserved": 0,
            "graph_pool_handle": (0, 1),
            "current_stream": stream,
            "default_stream": stream,
            "device": nullcontext(),
            "stream": nullcontext(),
        }
        idle = ("empty_cache", "reset_peak_memory_stats", "set_device", "synchronize")
        return {
            **{name: lambda *_, value=value, **__: value for name, value in constants.items()},
            **dict.fromkeys(idle, _nothing),
            "Stream": _Stream,
            "Event": _Event,
            # It must be a class, since libraries name it in their annotations.
            "CUDAGraph": type("CUDAGraph", (), {"__new__": lambda _: self._graph()}),
            "graph": self._capturing,
            "is_current_stream_capturing": lambda: self._captured is not None,
        }

    def _graph(self) -> SimpleNamespace:
        copies: list[Callable[[], object]] = []

        def replay() -> None:
            self._count("replays")
            for copy in copies:
                copy()

        return SimpleNamespace(
            capture_begin=lambda *_, **__: setattr(self, "_captured", copies),
            capture_end=lambda: setattr(self, "_captured", None),
            replay=replay,
            reset=_nothing,
        )

    @contextmanager
    def _capturing(self, graph: SimpleNamespace, *args: object, **kwargs: object) -> Iterator[None]:
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()

    # Tensors

    def _functions(self) -> dict[str, object]:
        return {
            **{name: partial(self._make, getattr(torch, name)) for name in _FACTORIES},
            **{name: _allocating(getattr(torch, name), s) for name, s in _OUTPUT_SHAPES.items()},
            "where": _where(torch.where),
            "mm": self._mm,
        }

    def _methods(self) -> dict[str, object]:
        real_to, real_copy, real_index = Tensor.to, Tensor.copy_, Tensor.__getitem__

        def index(x: Tensor, key: object) -> Tensor:
            if isinstance(key, Tensor) and _is_large(x):
                return x.new_empty((*key.shape, *x.shape[1:]))
            return real_index(x, key)

        def to(x: Tensor, target: object, *args: object, **kwargs: object) -> Tensor:
            if isinstance(target, torch.dtype) and target != x.dtype and _is_large(x):
                return x.new_empty(x.shape, dtype=target)
            if _is_cuda(target):
                return x.new_empty(x.shape) if x.nbytes > 2**20 else x.clone()
            if target == "cpu" and not x.is_floating_point():
                return self._fetch(x.new_empty(x.shape))
            return real_to(x, target, *args, **kwargs)

        def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
            if x.is_floating_point():
                return x if _is_large(x) else real_copy(x, source)
            if x.untyped_storage().data_ptr() in self._pinned:
                return self._fetch(x)
            return real_copy(x, source)

        return {
            **{name: _allocating(getattr(Tensor, name), s) for name, s in _OUTPUT_SHAPES.items()},
            **{name: _skipping(getattr(Tensor, name)) for name in _IN_PLACE},
            "__getitem__": index,
            "__mul__": _allocating(Tensor.__mul__, _same),
            "to": to,
            "float": lambda x: to(x, torch.float32),
            "copy_": copy,
            "record_stream": _nothing,
        }

    def _make(self, factory: Callable, *args, device=None, pin_memory=False, **kwargs) -> Tensor:
        tensor = factory(*args, device=None if _is_cuda(device) else device, **kwargs)
        (self._pinned.add if pin_memory else self._pinned.discard)(tensor.data_ptr())
        return tensor

    def _fetch(self, host: Tensor) -> Tensor:
        if self._captured is not None:
            self._captured.append(partial(self._fetch, host))
        else:
            ids = self._random.integers(self._tokens.start, self._tokens.stop, tuple(host.shape))
            host.numpy()[...] = ids
        return host

    def _mm(self, x: Tensor, y: Tensor, out_dtype=None, out: Tensor | None = None) -> Tensor:
        self._count("gemms")
        return x.new_empty((len(x), y.shape[1]), dtype=out_dtype) if out is None else out

    # Triton

    def _triton_driver(self) -> SimpleNamespace:
        target = GPUTarget("cuda", 10 * self._card.major + self._card.minor, 32)
        return SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )

    def _compile(self, source, **options: object) -> CompiledKernel:
        source.hash()  # This finds the kernel's global constants, which each launch then checks.
        kernel = CompiledKernel.__new__(CompiledKernel)
        kernel.src, kernel.name, kernel.packed_metadata = source, source.name, ()
        kernel.module = kernel.function = 1
        kernel._run = partial(self._count, "kernels")
        return kernel


def _allocating(op: Callable, output_shape: Callable) -> Callable:
    def run(x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if not _is_large(x):
            return op(x, *args, **kwargs)
        if (out := kwargs.get("out")) is not None:
            return out
        return x.new_empty(output_shape(x, *args), dtype=kwargs.get("dtype"))

    return run


def _skipping(op: Callable) -> Callable:
    return lambda x, *args, **kwargs: x if _is_large(x) else op(x, *args, **kwargs)


def _where(op: Callable) -> Callable:
    def run(condition: Tensor, x: object, y: object, **kwargs: object) -> Tensor:
        is_large = isinstance(x, Tensor) and _is_large(x)
        return x.new_empty(x.shape) if is_large else op(condition, x, y, **kwargs)

    return run
