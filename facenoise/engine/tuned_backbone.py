"""A network's backbone as segments, which can each be compiled and replayed."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from facenoise.engine.segments import split_backbone
from facenoise.models.net import Net, channels_last


class Segment:
    def __init__(self, layers: nn.Module, *, bf16: bool, is_last: bool) -> None:
        self.layers = layers
        self.bf16 = bf16
        self.is_last = is_last
        self.run: Callable[[Tensor], Tensor] = self.run_eagerly  # Compiling replaces it.

    def run_eagerly(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            x = self.layers(x)
        return x.float() if self.is_last else x


class TunedBackbone:
    """Gives what `Net.plain_embed` does in training."""

    def __init__(self, net: Net) -> None:
        parts = split_backbone(net.backbone)
        self.segments = [Segment(part, bf16=net.bf16, is_last=part is parts[-1]) for part in parts]

    def __call__(self, images: Tensor) -> Tensor:
        x = channels_last(images)
        for segment in self.segments:
            x = segment.run(x)
        return x
