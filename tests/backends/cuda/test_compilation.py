"""Every kernel compiles in bfloat16 for each kind of card, and fits its shared memory."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from multigraft.backends.cuda import kernels

SHARED_KIB = {"80": 163, "89": 99, "90": 227}


def test_kernels_compile_ahead_of_time(pytestconfig):
    def compile_for(capability):
        done = subprocess.run(
            [sys.executable, "-m", "tests.backends.cuda.compile_kernels", capability],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"TRITON_INTERPRET": "0"},
            stdout=subprocess.PIPE,
            check=True,
        )
        return json.loads(done.stdout)

    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^    (_\w+)\[", sources, re.MULTILINE))
    with ThreadPoolExecutor() as pool:
        for limit, sizes in zip(
            SHARED_KIB.values(), pool.map(compile_for, SHARED_KIB), strict=True
        ):
            assert sizes.keys() == launched
            assert max(sizes.values()) <= limit * 1024, sizes
