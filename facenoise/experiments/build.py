"""Builds the method that a recipe describes."""

from pathlib import Path

import numpy as np
import torch

from facenoise.devices import gains_from_bf16
from facenoise.distributed import world_size
from facenoise.errors import require
from facenoise.models.backbone_files import initialise_backbone
from facenoise.models.head import ShardedHead
from facenoise.models.net import Net
from facenoise.plugin import Method, Setup
from facenoise.recipe import Head, Recipe
from facenoise.seeding import derive


def build_method(
    recipe: Recipe,
    labels: np.ndarray,
    classes: int,
    device: torch.device,
    *,
    fresh: bool = True,
    has_validation: bool = False,
) -> Method:
    """A run that is not `fresh` gets its weights from its checkpoint, so `model.init` need no longer exist."""
    smallest = min(recipe.schedule.batch_size, len(labels))
    require(
        smallest >= 2 * world_size(),
        f"A batch of {smallest} gives {world_size()} processes fewer than the 2 images each that batch norm needs. "
        "Use fewer processes.",
    )
    precision = recipe.runtime.precision
    bf16 = gains_from_bf16(device) if precision == "auto" else precision == "bf16"

    initialise = fresh

    def new_net(head: Head | None = None) -> Net:
        backbone = recipe.model.build()
        if initialise and recipe.model.init:
            initialise_backbone(backbone, Path(recipe.model.init))
        backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
        return Net(backbone, ShardedHead(head or recipe.head, classes, recipe.model.embedding_size), bf16=bf16).to(
            device
        )

    torch.manual_seed(derive(recipe.seed, "weights"))
    setup = Setup(
        labels=torch.from_numpy(labels).to(device, torch.long),
        classes=classes,
        schedule=recipe.schedule,
        new_net=new_net,
        has_validation=has_validation,
        told_noise_rate=recipe.data.noise_rate,
    )
    method = recipe.method.build(setup).to(device)
    initialise = True  # A network that is reset later starts as the first did.
    return method
