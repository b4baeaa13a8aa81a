"""An idle thread commits some of the KV cache ahead of its use, and leaves the rest."""

import gc
import mmap
import time
from dataclasses import replace
from pathlib import Path

from tests.backends.cpus import cpu_target
from tests.backends.rig import Rig
from tests.backends.test_kernels import attention


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_as_much_again_as_is_used_is_committed(monkeypatch):
    target = cpu_target("portable-bfloat16", monkeypatch)
    rig = Rig(target, attention(1, 1, 256), kv_cache_memory_bytes=2**30)
    gc.disable()  # Freeing an earlier test's garbage would hide the growth.
    used, before = 2**26, resident_bytes()
    last_block = rig.backend.cache_size.num_blocks[0] * used // 2**30
    rig.logits(replace(rig.sequence(3), blocks=[[last_block]]))
    deadline = time.monotonic() + 30
    while resident_bytes() - before < 0.9 * used:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    time.sleep(0.2)
    assert resident_bytes() - before < 1.5 * used
