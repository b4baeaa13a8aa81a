"""A graph can neither read a value back nor copy one from the host. The interpreter allows both."""

import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from multigraft.backends.cuda.device import Device
from multigraft.backends.cuda.kernels import prompts
from multigraft.backends.cuda.model import CudaModel
from tests.backends import programs
from tests.backends.cuda.targets import cuda_target
from tests.backends.rig import Rig

PROGRAMS = {name: getattr(programs, name) for name in ("LLAMA", "GPT2", "GEMMA", "MPT", "MIXTURE")}
PROGRAMS |= programs.HYBRIDS
PROGRAMS["images"] = programs.with_images(programs.LLAMA, lambda op: True, has_mrope=True)
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = "aten::index", "aten::index_put", "aten::index_put_"


class HostWork(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = set()

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.name().split(".")[0]
        if name in _INDEXING:
            needs_host = any(each is not None and each.dtype == torch.bool for each in args[1])
        else:
            needs_host = name == "aten::lift_fresh" or _NEEDS_VALUES.intersection(op.tags)
        if needs_host:
            self.found.add(name)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "function",
    [lambda x: int(x[0]), lambda x: x[x > 0], torch.nonzero, lambda x: x + torch.tensor([1.0])],
)
def test_host_work_is_noticed(function):
    x = torch.ones(3)
    with HostWork() as work:
        function(x)
    assert work.found


@pytest.mark.parametrize(
    ("name", "quantization"), [*((name, None) for name in PROGRAMS), ("LLAMA", "int4")]
)
def test_captured_code_leaves_the_host_out(name, quantization, monkeypatch):
    work, captured = HostWork(), []

    def capture(_, function):
        function()
        with work:
            captured.append(function())
        return function

    for half in ("body", "head"):  # `targets` trims their tables by value, for the interpreter.
        monkeypatch.setattr(CudaModel, half, inspect.unwrap(getattr(CudaModel, half)))
    monkeypatch.setattr(prompts, "LEAST_TOKENS", 1000)  # A T4 would run the long step eagerly.
    monkeypatch.setattr(Device, "capture", capture)
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    rig = Rig(cuda_target("float16"), PROGRAMS[name], quantization=quantization)
    adapter = programs.random_adapter(PROGRAMS[name], 4)
    # Long steps take other code than decodes, in quantized GEMMs and in recurrences.
    for sequence in (rig.sequence(1), rig.sequence(300, adapter)):
        forward = rig.backend._forward
        forward.launch(forward.reader.read([rig.scoring(sequence, 1)])[0])
    assert (len(captured), work.found) == (4, set())
