"""The limits of a container, in the layouts that cgroups have."""

import os

import pytest

from multigraft.backends.cpu import machine

GIB, UNLIMITED = 1 << 30, 9223372036854771712
QUOTA = {"cpu.cfs_quota_us": 150_000, "cpu.cfs_period_us": 100_000}


def container(root, groups, folder, files):
    paths = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}
    for name, text in (paths | {"proc/self/cgroup": groups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("groups", "folder", "files", "cores"),
    [
        ("4:cpuacct,cpu:/docker/a", "cpu,cpuacct", QUOTA, 2),
        ("4:cpu,cpuacct:/a/b", "cpuacct,cpu/a", QUOTA, 2),
        ("4:cpuacct,cpu:/a\n0::/", "cpu/a", QUOTA, 2),
        ("4:cpu:/a\n3:cpuset:/b", "cpu/b", QUOTA, 64),
        ("4:cpu:/", "cpu", QUOTA | {"cpu.cfs_quota_us": -1}, 64),
        ("0::/a/b", "a", {"cpu.max": "300000 100000"}, 3),
        ("0::/", "", {"cpu.max": "max 100000"}, 64),
    ],
)
def test_cores(tmp_path, monkeypatch, groups, folder, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.num_cores(container(tmp_path, groups, folder, files)) == cores


@pytest.mark.parametrize(
    ("groups", "folder", "files"),
    [
        ("0::/a/b", "a", {"memory.max": "max", "memory.high": GIB}),
        ("0::/", "", {"memory.max": GIB, "memory.high": "max", "memory.stat": "anon 4096"}),
        ("0::/", "", {"memory.max": 2 * GIB, "memory.high": GIB}),
        (
            "9:memory:/ecs/task/container",
            "memory",
            {
                "memory.limit_in_bytes": UNLIMITED,
                "memory.stat": f"rss 4096\nhierarchical_memory_limit {GIB}\ntotal_rss 4096",
            },
        ),
    ],
)
def test_memory(tmp_path, groups, folder, files):
    assert machine.memory_bytes(container(tmp_path, groups, folder, files)) == GIB
