"""After the warm-up, no ordinary request compiles a kernel or captures a graph."""

from functools import cache

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import KernelInterface, create_function_from_signature

from multigraft.backends.cuda.device import Device
from multigraft.backends.interface import SampleSpec, Sampling
from multigraft.model.program import build_program
from tests.backends import programs
from tests.backends.cuda.targets import HAS_GPU
from tests.backends.cuda.test_steps import EXACT
from tests.backends.programs import VOCAB_SIZE, random_adapter
from tests.backends.rig import Rig, TowerRig
from tests.backends.towers import TOWERS, random_crop

_SPEC = programs._with_layers((programs._DELTA_NET,), (programs._ATTENTION, programs._EXPERTS))
PROGRAM = programs.with_images(build_program(_SPEC), lambda op: True, has_mrope=True)
PLAIN = SampleSpec(Sampling(), VOCAB_SIZE)
SPECS = [
    PLAIN,
    PLAIN._replace(num_logprobs=3, allowed=b"\xff" * 26, banned=[1]),
    SampleSpec(Sampling(presence_penalty=1, temperature=1, min_p=0.1), VOCAB_SIZE, history=[1, 2]),
    SampleSpec(Sampling(temperature=1, top_k=5, top_p=0.5), VOCAB_SIZE - 3),
]


@cache
def binder(kernel):
    """Triton's own code for what a launch's compilation depends on."""
    jit = kernel if HAS_GPU else triton.JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(jit.signature, jit.params, backend)


@pytest.fixture
def made(monkeypatch):
    """The kernels that have been compiled, and the graphs."""
    made, launcher, capture = set(), KernelInterface.__getitem__, Device.capture

    def watched(kernel, grid):
        def launch(*args, **kwargs):
            named, specialization, options = binder(kernel)(*args, **kwargs)
            made.add((kernel.fn.__name__, str(specialization), str(options)))
            if HAS_GPU:
                launcher(kernel, grid)(*args, **kwargs)
            elif "tokens" in named:  # To interpret the kernels would take minutes.
                named["tokens"].zero_()

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", watched)
    monkeypatch.setattr(Device, "capture", lambda *a: made.add(object()) or capture(*a))
    return made


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_requests_find_every_kernel_and_graph_ready(monkeypatch, made, enforce_eager):
    monkeypatch.setattr("multigraft.backends.cuda.steps.buckets._LONG_SIZES", (32, 64, 320))
    rig = Rig(EXACT, PROGRAM, enforce_eager=enforce_eager, max_num_batched_tokens=400)
    rig.backend.warm_up()
    ready = set(made)
    assert {"_attend", "_expand", "_edit"} < {each[0] for each in ready if type(each) is tuple}

    for adapters in ([], [random_adapter(PROGRAM, 40)]):
        for index, lengths in enumerate(([1], [1] * 17, [16, 3], [17], [70, 1], [300], [333, 2])):
            inputs = [rig.seq_input(rig.sequence(length, *adapters)) for length in lengths]
            rig.backend.run([each._replace(sample_specs=[SPECS[index % 4]]) for each in inputs])
            for count in (1, min(lengths)):
                rig.backend.run([each._replace(num_hidden=count) for each in inputs])
        rig.backend.run([rig.scoring(rig.sequence(90, *adapters))])
        rig.backend.run([rig.seq_input(rig.sequence(5, *adapters), sample_specs=[PLAIN] * 5)])
        rig.backend.run([rig.scoring(rig.illustrated([3, (2, 3), 20, (5, 8)], *adapters))])
    assert made == ready


@pytest.mark.parametrize("name", TOWERS)
def test_images_find_every_kernel_of_a_tower_ready(made, name):
    rig = TowerRig(EXACT, TOWERS[name])
    rig.backend.warm_up()
    ready = set(made)
    for adapters in ([], [(random_adapter(rig.tower.ops, 40), 1.0)]):
        rig.encode(random_crop(rig.tower, 1), adapters)
        rig.encode(random_crop(rig.tower, 84), adapters, sizes=[64, 20])
    assert made == ready
