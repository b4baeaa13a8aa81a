"""The CPU back end as a target. It needs no PyTorch, so it also runs under an emulator."""

import pytest

from tests.backends.rig import Target

# In float32, amx is avx512.
CPUS = ["amx-bfloat16"] + [
    f"{name}-{dtype}"
    for name in ("avx512", "avx512f", "avx2", "portable")
    for dtype in ("float32", "bfloat16")
]
# These have the float kernels of another, and integer dot products of their own.
QUANTIZED_CPUS = [label for label in CPUS if label.endswith("bfloat16")] + [
    f"{name}-bfloat16" for name in ("avx512vnni", "avxvnni", "dotprod")
]


def cpu_target(label, monkeypatch):
    # Imported late, so that the CUDA back end can be tested where the native module is not built.
    from multigraft.backends.cpu.backend import CpuBackend, instruction_sets

    name, dtype = label.split("-")
    if name not in instruction_sets():
        pytest.skip(f"this processor does not run {name}")
    monkeypatch.setenv("MULTIGRAFT_ISA", name)
    rounds = label in ("amx-bfloat16", "avx512-bfloat16")
    return Target(CpuBackend, dtype, rounds_activations=rounds)


@pytest.fixture(params=CPUS)
def cpu(request, monkeypatch):
    """The CPU back end, on each instruction set and at each precision."""
    return cpu_target(request.param, monkeypatch)
