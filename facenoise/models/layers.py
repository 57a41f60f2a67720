"""The layers that the backbones share."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_BLOCK = 1 << 16  # Numbers for each thread.


def conv_norm(
    inputs: int, outputs: int, kernel: int, *, stride: int = 1, groups: int = 1, pad: bool = True
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 if pad else 0, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class PReLU(nn.PReLU):
    """PyTorch's CPU kernels for PReLU are not vectorised, and took over a third of a MobileFaceNet step."""

    def forward(self, input: Tensor) -> Tensor:
        own = input.is_cpu and input.dim() == 4 and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        if own and input.is_contiguous(memory_format=torch.channels_last):
            return _BlockwisePReLU.apply(input.permute(0, 2, 3, 1), self.weight).permute(0, 3, 1, 2)
        return super().forward(input)


def _blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Pieces of (…, channels) tensors, small enough that their temporaries stay in the cache."""
    channels = tensors[0].shape[-1]
    rows = max(_BLOCK * torch.get_num_threads() // channels, 1)
    return zip(*(tensor.view(-1, channels).split(rows) for tensor in tensors), strict=True)


class _BlockwisePReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        y, slope = torch.empty_like(x), weight.to(x.dtype)
        for part, result in _blocks(x, y):
            torch.clamp_min(part, 0, out=result).addcmul_(part.clamp_max(0), slope)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        to_x, to_weight, slope = torch.empty_like(x), x.new_zeros(x.shape[-1], dtype=weight.dtype), weight.to(x.dtype)
        for part, incoming, result in _blocks(x, gradient.contiguous(), to_x):
            positive = torch.ops.aten.threshold_backward(incoming, part, 0)
            negative = incoming - positive
            torch.addcmul(positive, negative, slope, out=result)
            to_weight += negative.mul_(part).sum(0)
        return to_x, to_weight.sum_to_size(weight.shape)
