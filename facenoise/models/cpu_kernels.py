"""Batch norm and PReLU on a CPU, in blocks that stay in the cache. PyTorch's own took half of a MobileFaceNet step."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_BLOCK = 1 << 16  # Numbers for each thread.


def takes(x: Tensor) -> bool:
    eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    return eager and x.is_cpu and x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)


def _blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """(rows, channels) views of channels-last tensors."""
    channels = tensors[0].shape[1]
    rows = max(_BLOCK * torch.get_num_threads() // channels, 1)
    return zip(*(tensor.permute(0, 2, 3, 1).view(-1, channels).split(rows) for tensor in tensors), strict=True)


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """Without gradients."""
    y, slope = torch.empty_like(x), slope.to(x.dtype)
    for part, result in _blocks(x, y):
        torch.clamp_min(part, 0, out=result).addcmul_(part.clamp_max(0), slope)
    return y


def norm_prelu(x: Tensor, norm: nn.BatchNorm2d, slope: Tensor) -> Tensor:
    """PReLU of `norm(x)` in training. The normalised tensor is never stored: the backward pass works it out again."""
    assert norm.momentum is not None and norm.num_batches_tracked is not None
    mean, variance = torch.batch_norm_update_stats(x.detach(), norm.running_mean, norm.running_var, norm.momentum)
    norm.num_batches_tracked += 1
    return _NormPReLU.apply(x, norm.weight, norm.bias, slope, mean, (variance + norm.eps).rsqrt())


class _NormPReLU(torch.autograd.Function):
    """z = x·gain + shift, with gain = weight·scale and scale = 1 / deviation."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, slope: Tensor, mean: Tensor, scale: Tensor
    ) -> Tensor:
        y, gain = torch.empty_like(x), weight * scale
        shift, bend = bias - mean * gain, slope - 1
        ctx.save_for_backward(x, slope, mean, scale, gain, shift)
        for part, result in _blocks(x, y):
            z = torch.addcmul(shift, part, gain)
            torch.addcmul(z, z.clamp_max(0), bend, out=result)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, slope, mean, scale, gain, shift = ctx.saved_tensors
        to_x, (to_bias, moment, to_slope) = torch.empty_like(x), mean.new_zeros(3, len(mean))
        for stored, incoming, result in _blocks(x, gradient.contiguous(memory_format=torch.channels_last), to_x):
            part, upstream = stored.to(mean.dtype), incoming.to(mean.dtype)
            z = torch.addcmul(shift, part, gain)
            positive = torch.ops.aten.threshold_backward(upstream, z, 0)
            negative = upstream - positive
            to_z = positive.addcmul_(negative, slope)
            torch.mul(to_z, gain, out=result)
            to_slope += negative.mul_(z).sum(0)
            to_bias += to_z.sum(0)
            moment += to_z.mul_(part).sum(0)
        # What reaches x through the batch's mean and variance is linear in x.
        to_weight, count = (moment - mean * to_bias) * scale, x.numel() // len(mean)
        pull = -gain * scale * to_weight / count
        offset = -gain * to_bias / count - pull * mean
        for part, result in _blocks(x, to_x):
            result.add_(torch.addcmul(offset, part, pull))
        return to_x, to_weight, to_bias, to_slope, None, None
