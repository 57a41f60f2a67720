"""Cuts a backbone into a few segments of consecutive layers, which can each be compiled and replayed.

A compiled or replayed backward pass returns all its gradients at once. With one pass for each segment, the ranks can
sum the gradients of one segment while they compute the gradients of the next.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from facenoise.distributed import world_size
from facenoise.networks.layers import Layers
from facenoise.networks.net import Net, channels_last

# Each segment costs a message and a compilation. The step waits only for the last segment's message.
_MOST_SEGMENTS = 4
MIN_SEGMENT_BYTES = 1 << 20  # This is the size of DDP's first bucket. Latency dominates a smaller message.


def split_backbone(backbone: nn.Module) -> list[nn.Module]:
    """Return modules that share `backbone`'s layers, and compute its result when they are called in order.

    With a single process, the backbone stays whole.
    """
    if world_size() == 1 or not isinstance(backbone, nn.Sequential) or type(backbone) not in (nn.Sequential, Layers):
        return [backbone]
    layers = list(backbone)
    wanted = max(_weight_bytes(layers) // _MOST_SEGMENTS, MIN_SEGMENT_BYTES)
    segments: list[nn.Module] = []
    end = len(layers)
    for start in reversed(range(1, end)):  # Start at the output, as the backward pass does.
        is_full = _weight_bytes(layers[start:end]) >= wanted
        if is_full and _may_begin(layers[start]) and _weight_bytes(layers[:start]):
            segments.insert(0, type(backbone)(*layers[start:end]))
            end = start
    return [type(backbone)(*layers[:end]), *segments]


def _weight_bytes(layers: Iterable[nn.Module]) -> int:
    return sum(parameter.nbytes for layer in layers for parameter in layer.parameters())


def _may_begin(layer: nn.Module) -> bool:
    """Return whether a segment may begin with `layer`, which must contain a convolution or a linear layer.

    A normalisation or an activation stays with the previous layer, with which it can be fused.
    """
    return any(isinstance(module, nn.Conv2d | nn.Linear) for module in layer.modules())


class Segment:
    """Consecutive layers of a backbone, which run in the network's precision."""

    def __init__(self, layers: nn.Module, autocast: Callable[[torch.device], torch.autocast], *, is_last: bool) -> None:
        self.layers = layers
        self.autocast = autocast
        self.is_last = is_last
        self.run: Callable[[Tensor], Tensor] = self.run_eagerly  # `Compiler` may replace this function.

    def run_eagerly(self, x: Tensor) -> Tensor:
        with self.autocast(x.device):
            x = self.layers(x)
        return x.float() if self.is_last else x


class TunedBackbone:
    """A backbone as a list of segments. In training it computes the same result as `Net.plain_embed`."""

    def __init__(self, net: Net) -> None:
        parts = split_backbone(net.backbone)
        self.segments = [Segment(part, net.autocast, is_last=part is parts[-1]) for part in parts]

    def __call__(self, images: Tensor) -> Tensor:
        x = channels_last(images)
        for segment in self.segments:
            x = segment.run(x)
        return x
