"""What a kernel's tile shapes may depend on. Wrappers ask about their tensors' device."""

import torch

INTERPRETED = 9, 0  # the compute capability that the CPU stands in for


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else INTERPRETED


def is_before_ampere(device: torch.device) -> bool:
    """A V100 or T4 has no bfloat16 and no asynchronous copies, and as little as 64 KiB of shared
    memory. Triton uses no tensor cores there, so `tl.dot` holds its operands in registers."""
    return capability(device) < (8, 0)
