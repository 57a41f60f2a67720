"""Fuses batch norm and PReLU into one CPU kernel. Unfused, they take over half of a MobileFaceNet step."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from facenoise.progress import log

_CPP_TYPES = {torch.float32: "float", torch.bfloat16: "bfloat16"}
_FLAGS = ("-std=c++17", "-O2", "-march=native", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC")
_MIN_ELEMENTS = 1 << 17  # On a smaller tensor, the kernel saves less time than calling it costs.
_PARTS = 256  # Rows are summed in a fixed number of parts, so that no result depends on the number of threads.


class _Shape(ctypes.Structure):
    """The C++ `Shape`. A row is one pixel of one image, and the width is the number of channels."""

    _fields_ = tuple((name, ctypes.c_long) for name in ("rows", "width", "parts", "threads"))


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """Compile cpu_kernels.cpp, which takes under a second. It is not cached, since another CPU may share the cache."""
    source = Path(__file__).with_suffix(".cpp")
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = f"{folder}/kernels.so"
            command = ["g++", *_FLAGS, f"-DNUMBER={_CPP_TYPES[dtype]}", str(source), "-o", built]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(built)
    except (OSError, subprocess.CalledProcessError):
        log.warning("The CPU kernels cannot be built, so training is slower. They need g++ 11 or later.")
        return None


def can_build() -> bool:
    return _library(torch.float32) is not None


def can_fuse(x: Tensor) -> bool:
    """Return whether `norm_prelu` works on `x` and saves time. The first suitable tensor has the kernels built."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    laid_out = x.is_cpu and x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return laid_out and x.dtype in _CPP_TYPES and x.numel() >= _MIN_ELEMENTS and _library(x.dtype) is not None


def _call(name: str, x: Tensor, *others: Tensor) -> None:
    """Run a kernel, which fills its last arguments. `others` are laid out like `x`, or are contiguous fp32."""
    channels = x.shape[1]
    shape = _Shape(rows=x.numel() // channels, width=channels, parts=_PARTS, threads=torch.get_num_threads())
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, *others)]
    kernel = getattr(_library(x.dtype), name)
    kernel(shape, *pointers)


def norm_prelu(x: Tensor, norm: nn.BatchNorm2d, slope: Tensor) -> Tensor:
    """Return the PReLU of `norm(x)` in training. The normalised tensor is not stored: the backward pass recomputes it.

    Args:
        x: The (B, C, H, W) input, for which `can_fuse` is true.
        norm: The batch norm. Its running statistics are updated, as in its usual forward pass.
        slope: The PReLU's weight, (C,) or (1,).
    """
    assert norm.momentum is not None and norm.num_batches_tracked is not None
    mean, variance = torch.batch_norm_update_stats(x.detach(), norm.running_mean, norm.running_var, norm.momentum)
    norm.num_batches_tracked += 1
    inverse_std = (variance + norm.eps).rsqrt()
    per_channel = (norm.weight, norm.bias, slope, mean, inverse_std)
    return _NormPReLU.apply(x, *(values.float().expand(x.shape[1]).contiguous() for values in per_channel))


class _NormPReLU(torch.autograd.Function):
    """The function y = PReLU(z), where z = x·gain + shift is the batch norm's output."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, slope: Tensor, mean: Tensor, inverse_std: Tensor
    ) -> Tensor:
        gain = weight * inverse_std
        shift = bias - mean * gain
        ctx.save_for_backward(x, gain, shift, slope, mean, inverse_std)
        y = torch.empty_like(x)
        _call("forward", x, gain, shift, slope, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, shift, slope, mean, inverse_std = ctx.saved_tensors
        grad_y = grad_y.to(x.dtype).contiguous(memory_format=torch.channels_last)
        channels = len(mean)

        # The kernel computes three sums for each channel: Σ grad_z, Σ grad_z·(x − mean), and the slope's gradient.
        sums_by_part = mean.new_zeros(3, _PARTS, channels)
        _call("backward_sums", x, gain, shift, slope, grad_y, mean, *sums_by_part)
        grad_bias, moment, grad_slope = sums_by_part.sum(1)
        grad_weight = moment * inverse_std

        # The gradient that reaches x through the batch's mean and variance is linear in x:
        # grad_x = grad_z·gain + x·pull + offset.
        rows = x.numel() // channels
        pull = -gain * inverse_std * grad_weight / rows
        offset = -gain * grad_bias / rows - pull * mean
        grad_x = torch.empty_like(x)
        _call("backward", x, gain, shift, slope, grad_y, pull, offset, grad_x)
        return grad_x, grad_weight, grad_bias, grad_slope, None, None
