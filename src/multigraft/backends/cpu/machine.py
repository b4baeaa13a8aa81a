"""The cores and memory that this process may use, within its container's limits."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
# Past memory.high the kernel throttles a process, so much that it counts as a limit.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_INHERITED_LIMIT = re.compile(r"^hierarchical_memory_limit (\d+)$", re.MULTILINE)


def num_cores(root: Path = _ROOT) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    counts = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(math.ceil(quota / period))
    return min(counts)


def memory_bytes(root: Path = _ROOT) -> int:
    """Total memory, not free memory, so that an engine's limits are the same at each start."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _control_groups(root, "memory"):
        limits += _numbers(*(group / name for name in _MEMORY_LIMITS))
        # In version 1 this gives the limit of parents that a container cannot see.
        limits += map(int, _INHERITED_LIMIT.findall(_read(group / "memory.stat")))
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their parents, in either version of cgroups."""
    top = root / "sys/fs/cgroup"
    # A folder of version 1 may list its controllers in another order than /proc does.
    mounts = [each for each in top.glob("*") if controller in each.name.split(",")]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for mount in mounts if controllers else [top]:
                yield from (mount / each for each in (own, *own.parents))


def _numbers(*paths: Path) -> list[int]:
    return [int(word) for path in paths for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
