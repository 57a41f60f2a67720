"""Folds each batch norm into the convolution before it, to speed up passes that do not train."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from facenoise.devices import overriding
from facenoise.networks.layers import Layers
from facenoise.networks.net import nets_of


def folded_copy(backbone: nn.Module) -> nn.Module:
    """Return a folded copy in eval mode, which gives the same embeddings with fewer passes over memory."""
    folded = copy.deepcopy(backbone).eval()
    sequences = [module for module in folded.modules() if isinstance(module, nn.Sequential)]
    for layers in [sequence for sequence in sequences if type(sequence) in (nn.Sequential, Layers)]:
        for index, (conv, norm) in enumerate(pairwise(list(layers))):
            # Subclasses are left alone. For example, timm's batch norm has an activation inside.
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.track_running_stats:
                layers[index] = fuse_conv_bn_eval(conv, norm)
                layers[index + 1] = nn.Identity()
    return folded


@contextmanager
def folding(method: nn.Module) -> Iterator[None]:
    """Make every network of the method embed with a folded copy inside this block, where no weight may change."""
    with ExitStack() as stack:
        for net in nets_of(method):
            stack.enter_context(overriding(net, "folded", folded_copy(net.backbone).forward))
        yield
