"""Implements mixup over the global batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from facenoise.distributed import gather_rows, own_span


def mix_images(parts: Sequence[Tensor], partners: Tensor, share: Tensor) -> Tensor:
    """Blend each image with another, which may be on another rank.

    Args:
        parts: This rank's images of one or more batches. Let x be their M images on all ranks, batch after batch.
        partners: (M,) the position in x of the image to blend into each.
        share: A scalar, the weight of the original image in each blend.

    Returns:
        This rank's part of share·x + (1 − share)·x[partners], which is the input for a `Net`.
    """
    images = torch.cat([gather_rows(part) for part in parts])
    own = own_span(len(images))
    return torch.lerp(images[partners[own]], images[own], share)
