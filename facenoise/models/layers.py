"""The layers that the backbones share."""

from itertools import pairwise

from torch import Tensor, nn

from facenoise.models.cpu_kernels import norm_prelu, takes


def conv_norm(
    inputs: int, outputs: int, kernel: int, *, stride: int = 1, groups: int = 1, pad: bool = True
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 if pad else 0, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class Layers(nn.Sequential):
    """The same as `nn.Sequential`, with our own kernel where it applies."""

    def forward(self, input: Tensor) -> Tensor:
        x, done = input, None
        for layer, following in pairwise([*self, None]):
            if layer is done or layer is None:
                continue
            if isinstance(layer, nn.BatchNorm2d) and isinstance(following, nn.PReLU) and layer.training and takes(x):
                x, done = norm_prelu(x, layer, following.weight), following
            else:
                x = layer(x)
        return x
