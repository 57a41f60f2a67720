"""The layers that the backbones share."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from facenoise.models.cpu_kernels import norm_prelu, takes


def conv_norm(
    inputs: int, outputs: int, kernel: int, *, stride: int = 1, groups: int = 1, pad: bool = True
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 if pad else 0, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class Layers(nn.Sequential):
    """The same as `nn.Sequential`, with quicker kernels where they apply."""

    def forward(self, input: Tensor) -> Tensor:
        x, done = input, None
        for layer, following in pairwise([*self, None]):
            if layer is done or layer is None:
                continue
            if isinstance(layer, nn.BatchNorm2d) and isinstance(following, nn.PReLU) and layer.training and takes(x):
                x, done = norm_prelu(x, layer, following.weight), following
            elif _is_slow_in_bf16(layer, x):
                with torch.autocast("cpu", enabled=False):
                    x = layer(x.float()).bfloat16()
            else:
                x = layer(x)
        return x


def _is_slow_in_bf16(layer: nn.Module, x: Tensor) -> bool:
    """On a CPU, the gradient of a strided depthwise convolution takes over ten times as long as in fp32."""
    strided = isinstance(layer, nn.Conv2d) and layer.groups > 1 and layer.stride != (1, 1)
    tuned = strided and x.is_cpu and x.is_contiguous(memory_format=torch.channels_last)
    return tuned and x.dtype == torch.bfloat16 and x.requires_grad
