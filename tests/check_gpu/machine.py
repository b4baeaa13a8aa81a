"""What a bug report needs to say of the machine, and how many processes fit on it."""

import platform
import subprocess
from importlib import metadata

import torch

from multigraft.backends.cpu import machine

_PACKAGES = "torch", "triton", "transformers", "numpy", "ml_dtypes", "pytest", "peft"
_PROCESS_BYTES = 3 << 30  # on the host, and on the GPU
_MAX_JOBS = 16


def _output(*command):
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return done.stdout.partition("\n")[0]


def _version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def _cards():
    return [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]


def describe():
    cards = (
        f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)"
        for card in _cards()
    )
    memory = f"{machine.memory_bytes() / 2**30:.0f} GiB"
    return {
        "GPUs": ", ".join(cards) or "none",
        "driver": _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "PyTorch's CUDA": torch.version.cuda or "none",
        "host": f"{platform.machine()}, {machine.num_cores()} cores, {memory}",
        "Python": platform.python_version(),
        "packages": ", ".join(f"{name} {_version(name)}" for name in _PACKAGES),
        "commit": _output("git", "describe", "--always", "--dirty"),
    }


def num_jobs():
    memory = min([machine.memory_bytes(), *(card.total_memory for card in _cards())])
    return max(min(machine.num_cores(), memory // _PROCESS_BYTES, _MAX_JOBS), 1)
