"""The AMX paths, which few machines run, on emulated tile registers."""

import subprocess
from pathlib import Path

import pytest

from multigraft.backends.cpu.backend import instruction_sets

HERE = Path(__file__).parent


@pytest.mark.skipif("avx512" not in instruction_sets(), reason="the rest of the path is AVX-512")
@pytest.mark.parametrize("source", ["amx.cpp", "amx_attention.cpp"])
def test_amx_has_the_bits_of_the_vector_kernel(tmp_path, source):
    features = "avx512f avx512bw avx512dq avx512vl avx512bf16 avx512vnni fma"
    options = ["-std=c++20", "-O1", "-ffp-contract=off", "-fno-strict-aliasing"]
    options += [f"-m{feature}" for feature in features.split()]
    options += ["-DISA=amx", '-DSIMD_HEADER="emulated_amx.h"']
    options += ["-I", HERE, "-I", HERE.parents[1] / "csrc"]
    subprocess.run(["c++", *options, HERE / source, "-o", tmp_path / "amx"], check=True)
    subprocess.run([tmp_path / "amx"], check=True)
