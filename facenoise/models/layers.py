"""The block that the backbones share."""

from torch import nn


def conv_norm(
    inputs: int, outputs: int, kernel: int, *, stride: int = 1, groups: int = 1, pad: bool = True
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 if pad else 0, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]
