"""Mixup over the global batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from facenoise.distributed import gather_rows, own_span


def blend(parts: Sequence[Tensor], order: Tensor, share: Tensor) -> Tensor:
    """This rank's part of share·x + (1 − share)·x[order], where x is the global batches of `parts`, end to end."""
    images = torch.cat([gather_rows(part) for part in parts])
    own = own_span(len(images))
    return torch.lerp(images[order[own]], images[own], share)
