"""MobileFaceNet (Chen et al. 2018, table 1), and InsightFace's wider `mbf`."""

from torch import Tensor, nn

from facenoise.models.layers import Layers, conv_norm

# Hidden width, output width, blocks, and the first block's stride.
_STAGES = ((128, 64, 5, 2), (256, 128, 1, 2), (256, 128, 6, 1), (512, 128, 1, 2), (256, 128, 2, 1))


class Bottleneck(nn.Module):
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
    """`trunk` = 2 is `mbf`: twice the width between blocks, and the same width inside them."""
    width = 64 * trunk
    layers = [*conv_norm(3, width, 3, stride=2), nn.PReLU(width)]
    layers += [*conv_norm(width, width, 3, groups=64), nn.PReLU(width)]
    for hidden, outputs, blocks, stride in _STAGES:
        for block in range(blocks):
            layers.append(Bottleneck(width, hidden, outputs * trunk, 1 if block else stride))
            width = outputs * trunk
    net = Layers(
        *layers,
        *conv_norm(width, 512, 1),
        nn.PReLU(512),
        *conv_norm(512, 512, 7, groups=512, pad=False),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(512, embedding_size, bias=False),
        nn.BatchNorm1d(embedding_size),
    )
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return net
