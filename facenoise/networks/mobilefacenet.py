"""MobileFaceNet (Chen et al. 2018, table 1), and InsightFace's wider `mbf`."""

from typing import NamedTuple

from torch import Tensor, nn

from facenoise.networks.layers import Layers, conv_norm


class _Stage(NamedTuple):
    hidden: int  # The width inside a block.
    outputs: int
    blocks: int
    stride: int  # The stride of the stage's first block.


_STAGES = (
    _Stage(hidden=128, outputs=64, blocks=5, stride=2),
    _Stage(hidden=256, outputs=128, blocks=1, stride=2),
    _Stage(hidden=256, outputs=128, blocks=6, stride=1),
    _Stage(hidden=512, outputs=128, blocks=1, stride=2),
    _Stage(hidden=256, outputs=128, blocks=2, stride=1),
)
_STEM_WIDTH = 64
_LAST_WIDTH = 512
_LAST_SIDE = 7  # The crop's 112 pixels are halved four times.


class Bottleneck(nn.Module):
    """MobileNetV2's inverted residual block: widen, convolve each channel alone, and narrow again."""

    def __init__(self, inputs: int, hidden: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.residual = stride == 1
        self.layers = Layers(
            *conv_norm(inputs, hidden, 1),
            nn.PReLU(hidden),
            *conv_norm(hidden, hidden, 3, stride=stride, groups=hidden),
            nn.PReLU(hidden),
            *conv_norm(hidden, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.residual else self.layers(x)


def mobilefacenet(embedding_size: int, dropout: float, *, trunk: int = 1) -> nn.Module:
    """Return a MobileFaceNet. `trunk` = 2 gives `mbf`, which is twice as wide between blocks but not inside them."""
    width = _STEM_WIDTH * trunk
    layers = [*conv_norm(3, width, 3, stride=2), nn.PReLU(width)]
    layers += [*conv_norm(width, width, 3, groups=_STEM_WIDTH), nn.PReLU(width)]
    for stage in _STAGES:
        outputs = stage.outputs * trunk
        for block in range(stage.blocks):
            layers.append(Bottleneck(width, stage.hidden, outputs, stride=stage.stride if block == 0 else 1))
            width = outputs
    net = Layers(
        *layers,
        *conv_norm(width, _LAST_WIDTH, 1),
        nn.PReLU(_LAST_WIDTH),
        # The paper uses a global depthwise convolution instead of average pooling.
        *conv_norm(_LAST_WIDTH, _LAST_WIDTH, _LAST_SIDE, groups=_LAST_WIDTH, pad=False),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(_LAST_WIDTH, embedding_size, bias=False),
        nn.BatchNorm1d(embedding_size),
    )
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return net
