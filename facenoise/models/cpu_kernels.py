"""Batch norm and PReLU on a CPU, by cpu_kernels.cpp. PyTorch's own took over half of a MobileFaceNet step."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from facenoise.progress import log

_NUMBERS = {torch.float32: "float", torch.bfloat16: "bfloat16"}
_FLAGS = ("-std=c++17", "-O2", "-march=native", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC")
_PAYS_FROM = 1 << 17  # Numbers in a tensor.
_PARTS = 256


class _Shape(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_long) for name in ("rows", "width", "parts", "threads"))


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """Built anew by each process, in under a second: a cached one might have been made for another CPU."""
    source = Path(__file__).with_suffix(".cpp")
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = f"{folder}/kernels.so"
            command = ["g++", *_FLAGS, f"-DNUMBER={_NUMBERS[dtype]}", str(source), "-o", built]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(built)
    except (OSError, subprocess.CalledProcessError):
        log.warning("The CPU kernels cannot be built, so training is slower. They need g++ 11 or later.")
        return None


def takes(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    laid_out = x.is_cpu and x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return laid_out and x.dtype in _NUMBERS and x.numel() >= _PAYS_FROM and _library(x.dtype) is not None


def _call(kernel: str, x: Tensor, *others: Tensor) -> None:
    """`others` are like `x`, or contiguous fp32."""
    shape = _Shape(x.numel() // x.shape[1], x.shape[1], _PARTS, torch.get_num_threads())
    getattr(_library(x.dtype), kernel)(shape, *(ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, *others)))


def norm_prelu(x: Tensor, norm: nn.BatchNorm2d, slope: Tensor) -> Tensor:
    """PReLU of `norm(x)` in training. The normalised tensor is never stored: the backward pass works it out again."""
    assert norm.momentum is not None and norm.num_batches_tracked is not None
    mean, variance = torch.batch_norm_update_stats(x.detach(), norm.running_mean, norm.running_var, norm.momentum)
    norm.num_batches_tracked += 1
    channels = norm.weight, norm.bias, slope, mean, (variance + norm.eps).rsqrt()
    return _NormPReLU.apply(x, *(values.float().expand(x.shape[1]).contiguous() for values in channels))


class _NormPReLU(torch.autograd.Function):
    """z = x·gain + shift, with gain = weight·scale and scale = 1 / deviation."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, slope: Tensor, mean: Tensor, scale: Tensor
    ) -> Tensor:
        y, gain = torch.empty_like(x), weight * scale
        shift = bias - mean * gain
        ctx.save_for_backward(x, gain, shift, slope, mean, scale)
        _call("forward", x, gain, shift, slope, y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, shift, slope, mean, scale = ctx.saved_tensors
        known = x, gain, shift, slope, gradient.to(x.dtype).contiguous(memory_format=torch.channels_last)
        to_x, sums = torch.empty_like(x), mean.new_zeros(3, _PARTS, len(mean))
        _call("backward_sums", *known, mean, *sums)
        to_bias, moment, to_slope = sums.sum(1)
        # What reaches x through the batch's mean and variance is linear in x.
        to_weight, count = moment * scale, x.numel() // len(mean)
        pull = -gain * scale * to_weight / count
        _call("backward", *known, pull, -gain * to_bias / count - pull * mean, to_x)
        return to_x, to_weight, to_bias, to_slope, None, None
