"""Choosing the device and the number format."""

import os

import torch

from facenoise.errors import require


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    require(name == "cpu" or torch.cuda.is_available(), "PyTorch finds no GPU. Set runtime.device=cpu.")
    return torch.device(name)


def gains_from_bf16(device: torch.device) -> bool:
    """Whether the hardware has bf16 instructions. Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def cores() -> int:
    """The cores that this process may use, which a container or scheduler can limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
