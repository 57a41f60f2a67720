"""The layers that the backbones share."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from facenoise.networks.cpu_kernels import can_fuse, norm_prelu


def conv_norm(
    inputs: int, outputs: int, kernel: int, *, stride: int = 1, groups: int = 1, pad: bool = True
) -> list[nn.Module]:
    """Return a convolution with no bias, and its batch norm. With `pad`, only the stride shrinks the image."""
    padding = kernel // 2 if pad else 0
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class Recomputable(nn.Module):
    """A block that can save memory by computing its activations again in the backward pass."""

    recomputes = False

    def run(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`. It must draw no random numbers, since a CUDA graph could not repeat the draw."""
        if self.recomputes and self.training and torch.is_grad_enabled():
            return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
        return function(*inputs)


class Layers(nn.Sequential):
    """An `nn.Sequential` that uses faster CPU kernels where they apply."""

    def forward(self, input: Tensor) -> Tensor:
        x = input
        fused_prelu = None
        for layer, following in pairwise([*self, None]):
            if layer is None or layer is fused_prelu:
                continue
            if isinstance(layer, nn.BatchNorm2d) and isinstance(following, nn.PReLU) and layer.training and can_fuse(x):
                x = norm_prelu(x, layer, following.weight)
                fused_prelu = following
            elif isinstance(layer, nn.Conv2d) and is_slow_in_bf16(x, layer.groups, layer.stride):
                with torch.autocast("cpu", enabled=False):
                    x = layer(x.float()).bfloat16()
            else:
                x = layer(x)
        return x


def is_slow_in_bf16(x: Tensor, groups: int, stride: tuple[int, ...]) -> bool:
    """Return whether `x` enters a strided depthwise convolution on a CPU, whose bf16 gradient is ten times slower."""
    is_strided_depthwise = groups > 1 and stride != (1, 1)
    return (
        is_strided_depthwise
        and x.is_cpu
        and x.is_contiguous(memory_format=torch.channels_last)
        and x.dtype == torch.bfloat16
        and x.requires_grad
    )
