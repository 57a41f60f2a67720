"""Chooses the device and the number format, and moves data to the device."""

import ctypes
import os
import platform
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from facenoise.errors import UserError, first_line, is_out_of_memory
from facenoise.progress import warn_once

CPU = torch.device("cpu")
_DRIVER_TIMEOUT_SECONDS = 20  # nvidia-smi can take several seconds to wake a machine's idle GPUs.


def pick_device(name: str = "auto") -> torch.device:
    """Return the device that `name` asks for: "cpu", "cuda", or "auto" for a GPU if PyTorch can use one.

    "auto" warns if the machine has a GPU that PyTorch cannot use.

    Raises:
        UserError: If "cuda" is not available, or if this process is part of a job and its GPU does not work.
    """
    if name == "cpu":
        return CPU
    if has_gpu():
        return torch.device("cuda")
    problem = gpu_problem()
    if name == "cuda":
        raise UserError(f"{problem or 'PyTorch finds no GPU.'} To train without one, set runtime.device=cpu.")
    if problem and _sees_gpu() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # The other processes' GPUs may work, and a job cannot mix devices.
        raise UserError(f"{problem} To run the whole job on the CPU, set CUDA_VISIBLE_DEVICES to an empty value.")
    if problem:
        warn_once(f"Running on the CPU. {problem}")
    return CPU


def has_gpu() -> bool:
    """Return whether PyTorch can compute on this process's GPU."""
    return _sees_gpu() and not _kernel_problem()


def _sees_gpu() -> bool:
    with warnings.catch_warnings(action="ignore"):  # `gpu_problem` gives the same cause, and the cure.
        return torch.cuda.is_available()


def _kernel_problem() -> str | None:
    """Return why a small kernel fails on this process's GPU, with the cure, or None if it runs.

    PyTorch reports a GPU as available even if its build has no code for it.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            # Under torchrun each process tests only its assigned GPU, because a test on GPU 0 would hold memory there
            # until the process ends.
            number = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
            if number < torch.cuda.device_count():  # If there are too few GPUs, `claim_gpu` reports it later.
                torch.ones(1, device=torch.device("cuda", number)).add(1).item()
    except RuntimeError as error:
        if is_out_of_memory(error) or "busy or unavailable" in str(error):
            return "The GPU is full or busy. Stop what uses it, or choose another with CUDA_VISIBLE_DEVICES."
        return (
            f"PyTorch {torch.__version__} cannot run code on the GPU ({first_line(error)}). "
            "Install a PyTorch that is built for this GPU (docs/gpus.md)."
        )
    return None


def driver_version() -> str | None:
    """Return the NVIDIA driver's version, or None if no NVIDIA GPU responds."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_DRIVER_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(answer.stdout.split()), None)


def gpu_problem() -> str | None:
    """Return why PyTorch cannot use this machine's GPU, with the cure.

    Return None if the GPU works, if the machine has no GPU, or if the user has hidden it.
    """
    if _sees_gpu():
        return _kernel_problem()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    driver = driver_version()
    if not driver:
        return None
    if not torch.version.cuda:
        return f"This machine has an NVIDIA GPU, but PyTorch {torch.__version__} is a CPU build. Install a CUDA build."
    reason = "it sees no device"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = str(error).partition(". ")[0]
    return (
        f"PyTorch is built for CUDA {torch.version.cuda}, and cannot use the GPU with driver {driver}: {reason}. "
        "Update the driver, or install a PyTorch built for an older CUDA (docs/gpus.md)."
    )


def gains_from_bf16(device: torch.device) -> bool:
    """Return whether the hardware has bf16 instructions. Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def overriding(owner: object, attribute: str, value: object) -> Iterator[None]:
    """Set an attribute to `value` in this context, and then restore its earlier value."""
    before = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)


@contextmanager
def tensor_float_32(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32, which rounds fp32 products on a GPU to 10 bits.

    PyTorch's convolutions use it by default.
    """
    with (
        overriding(torch.backends.cudnn, "allow_tf32", allowed),
        overriding(torch.backends.cuda.matmul, "allow_tf32", allowed),
    ):
        yield


@contextmanager
def fast_kernels(*, tf32: bool) -> Iterator[None]:
    """Let cuDNN time its kernels and keep the fastest. This suits training steps, whose shapes never change."""
    with overriding(torch.backends.cudnn, "benchmark", True), tensor_float_32(tf32):
        yield


def send(values: np.ndarray | float, device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`. A GPU copies from pinned memory, so the host does not wait."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def reuse_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns each large tensor to the system, so a CPU step spends much of its time in page faults.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    trim_threshold = -1  # These two codes are M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h.
    mmap_max = -4
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(mmap_max, 0)
    mallopt(trim_threshold, 2**31 - 1)


def peak_memory(device: torch.device) -> int:
    """Return the peak memory so far in bytes: of the tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if platform.system() == "Windows":
        return 0
    import resource

    unit = 1 if platform.system() == "Darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextmanager
def all_cores() -> Iterator[None]:
    """Use all cores in this context, for work that rank 0 does alone. torchrun gives each process one thread."""
    threads = torch.get_num_threads()
    if "LOCAL_WORLD_SIZE" in os.environ:
        torch.set_num_threads(cores())
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def cores() -> int:
    """Return the number of cores that this process may use, which a container or a scheduler can limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
