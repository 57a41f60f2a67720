"""Cuts a backbone into a few runs of layers.

A compiled or replayed backward pass hands over all its gradients at once. With a pass for each segment, the ranks
can sum one segment's gradients while they compute the next one's.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from facenoise.distributed import world_size
from facenoise.networks.layers import Layers
from facenoise.networks.net import Net, channels_last

_MOST_SEGMENTS = 4  # Each costs a message and a compilation. Only the last to finish is waited for.
MIN_SEGMENT_BYTES = 1 << 20  # The size of DDP's first bucket. A smaller message is all latency.


def split_backbone(backbone: nn.Module) -> list[nn.Module]:
    """Modules that share `backbone`'s layers, and give its result when called in turn. One process needs no cut."""
    if world_size() == 1 or not isinstance(backbone, nn.Sequential) or type(backbone) not in (nn.Sequential, Layers):
        return [backbone]
    layers = list(backbone)
    wanted = max(_weight_bytes(layers) // _MOST_SEGMENTS, MIN_SEGMENT_BYTES)
    segments: list[nn.Module] = []
    end = len(layers)
    for start in reversed(range(1, end)):  # From the output, as the backward pass goes.
        is_full = _weight_bytes(layers[start:end]) >= wanted
        if is_full and _may_begin(layers[start]) and _weight_bytes(layers[:start]):
            segments.insert(0, type(backbone)(*layers[start:end]))
            end = start
    return [type(backbone)(*layers[:end]), *segments]


def _weight_bytes(layers: Iterable[nn.Module]) -> int:
    return sum(parameter.nbytes for layer in layers for parameter in layer.parameters())


def _may_begin(layer: nn.Module) -> bool:
    """A convolution or a block may. A norm or an activation stays with the layer that it can be fused with."""
    return any(isinstance(module, nn.Conv2d | nn.Linear) for module in layer.modules())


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
