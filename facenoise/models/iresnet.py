"""The improved ResNet of the ArcFace paper (Deng et al. 2019)."""

from torch import Tensor, nn

from facenoise.models.layers import Layers, conv_norm

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 14, 3), 100: (3, 13, 30, 3)}


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = Layers(
            nn.BatchNorm2d(inputs),
            *conv_norm(inputs, outputs, 3),
            nn.PReLU(outputs),
            *conv_norm(outputs, outputs, 3, stride=stride),
        )
        self.shortcut = nn.Sequential(*(conv_norm(inputs, outputs, 1, stride=stride) if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def iresnet(embedding_size: int, dropout: float, *, depth: int) -> nn.Module:
    width = 64
    layers = [*conv_norm(3, width, 3), nn.PReLU(width)]
    for outputs, blocks in zip((64, 128, 256, 512), BLOCKS[depth], strict=True):
        for block in range(blocks):
            layers.append(Block(width, outputs, 1 if block else 2))
            width = outputs
    last_norm = nn.BatchNorm1d(embedding_size)
    last_norm.weight.requires_grad_(False)
    net = Layers(
        *layers,
        nn.BatchNorm2d(width),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(width * 7 * 7, embedding_size),
        last_norm,
    )
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.normal_(module.weight, std=0.1)
    return net
