"""Choosing the device and the number format."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def fast_kernels(*, tf32: bool) -> Iterator[None]:
    """On a GPU: cuDNN times its kernels, as shapes never change; and the head's products may use tensor cores."""
    before = torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32 = True, tf32
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32 = before


def reuse_freed_memory() -> None:
    """glibc hands each large tensor back to the system, so a CPU step spends much of its time in page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, mallopt = -1, -4, ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def cores() -> int:
    """The cores that this process may use, which a container or scheduler can limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
