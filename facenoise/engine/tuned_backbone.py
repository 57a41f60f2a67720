"""A network's backbone as segments, which can each be compiled and replayed."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from facenoise.engine.segments import split_backbone
from facenoise.networks.net import Net, channels_last


class Segment:
    def __init__(self, layers: nn.Module, autocast: Callable[[torch.device], torch.autocast], *, is_last: bool) -> None:
        self.layers = layers
        self.autocast = autocast
        self.is_last = is_last
        self.run: Callable[[Tensor], Tensor] = self.run_eagerly  # Compiling replaces it.

    def run_eagerly(self, x: Tensor) -> Tensor:
        with self.autocast(x.device):
            x = self.layers(x)
        return x.float() if self.is_last else x


class TunedBackbone:
    """Gives what `Net.plain_embed` does in training."""

    def __init__(self, net: Net) -> None:
        parts = split_backbone(net.backbone)
        self.segments = [Segment(part, net.autocast, is_last=part is parts[-1]) for part in parts]

    def __call__(self, images: Tensor) -> Tensor:
        x = channels_last(images)
        for segment in self.segments:
            x = segment.run(x)
        return x
