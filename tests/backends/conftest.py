from importlib.util import find_spec

import pytest

from tests.backends.cpus import CPUS, cpu, cpu_target  # noqa: F401 (a fixture)
from tests.backends.cuda.targets import DTYPES, HAS_GPU, cuda_target, stand_in_for_t4

TARGETS = [*CPUS, *(f"cuda-{dtype}" for dtype in DTYPES)]
TARGETS += [] if HAS_GPU else ["cuda-float16-t4"]
# The CUDA back end's tests need no build. These are the CPU's alone, and cannot load without one.
if not find_spec("multigraft.backends.cpu._native"):
    collect_ignore = ["test_formats.py", "test_kernels_hybrids.py", "test_quantization.py"]


def _target(label, monkeypatch):
    if label in CPUS:
        return cpu_target(label, monkeypatch)
    if label.endswith("-t4"):
        stand_in_for_t4(monkeypatch)
    return cuda_target(label.split("-")[1])


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Every back end. One that is added here has to pass the conformance tests."""
    return _target(request.param, monkeypatch)


@pytest.fixture(params=[label for label in TARGETS if label.endswith("float32")])
def exact_target(request, monkeypatch):
    """Where values are rounded, a near tie between experts may fall the other way."""
    return _target(request.param, monkeypatch)
