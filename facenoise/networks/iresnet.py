"""The improved ResNet of the ArcFace paper (Deng et al. 2019)."""

from torch import Tensor, nn

from facenoise.networks.layers import Layers, Recomputable, conv_norm

# The number of blocks in each stage, for each depth.
BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 14, 3), 100: (3, 13, 30, 3), 200: (6, 26, 60, 6)}
_WIDTHS = (64, 128, 256, 512)
_LAST_SIDE = 7  # Each of the four stages halves the crop's 112 pixels.


class Block(Recomputable):
    """A residual block: batch norm, convolution, batch norm, PReLU, convolution, batch norm."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = Layers(
            nn.BatchNorm2d(inputs),
            *conv_norm(inputs, outputs, 3),
            nn.PReLU(outputs),
            *conv_norm(outputs, outputs, 3, stride=stride),
        )
        projection = conv_norm(inputs, outputs, 1, stride=stride) if stride > 1 else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return self.run(self.branch, x) + self.shortcut(x)


def iresnet(embedding_size: int, dropout: float, *, depth: int) -> nn.Module:
    """Return the network of a `depth` in `BLOCKS`. It has the layers of arcface_torch's, so its weights load."""
    width = _WIDTHS[0]
    layers = [*conv_norm(3, width, 3), nn.PReLU(width)]
    for outputs, blocks in zip(_WIDTHS, BLOCKS[depth], strict=True):
        for block in range(blocks):
            layers.append(Block(width, outputs, stride=2 if block == 0 else 1))
            width = outputs
    last_norm = nn.BatchNorm1d(embedding_size)
    last_norm.weight.requires_grad_(False)
    net = Layers(
        *layers,
        nn.BatchNorm2d(width),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(width * _LAST_SIDE * _LAST_SIDE, embedding_size),
        last_norm,
    )
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.normal_(module.weight, std=0.1)  # This follows InsightFace's arcface_torch.
    return net
