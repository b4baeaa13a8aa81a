import pytest

from tests.backends.cpus import CPUS, cpu, cpu_target  # noqa: F401 (a fixture)
from tests.backends.cuda.targets import DTYPES, cuda_target


@pytest.fixture(params=[*CPUS, *(f"cuda-{dtype}" for dtype in DTYPES)])
def target(request, monkeypatch):
    """Every back end. One that is added here has to pass the conformance tests."""
    if request.param in CPUS:
        return cpu_target(request.param, monkeypatch)
    return cuda_target(request.param.removeprefix("cuda-"))
