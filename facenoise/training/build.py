"""Builds the method and the feeds that a recipe describes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from facenoise.data.dataset import Dataset
from facenoise.data.loading.dali import DaliLoader, dali_problem, has_dali
from facenoise.data.loading.loader import ImageLoader, default_workers
from facenoise.data.loading.memory import MemoryLoader
from facenoise.devices import gains_from_bf16
from facenoise.distributed import world_size
from facenoise.embedding.frozen_features import FeatureLoader
from facenoise.engine.feed import Feed
from facenoise.errors import require
from facenoise.networks.head import ShardedHead
from facenoise.networks.imitation import Imitation
from facenoise.networks.net import Net
from facenoise.networks.outside_backbones import Outside
from facenoise.networks.small import Shrink
from facenoise.plugin import Method, Setup
from facenoise.progress import rank_log
from facenoise.recipe import Head, Recipe
from facenoise.seeding import derive
from facenoise.training.starting import Backbones


def build_method(
    recipe: Recipe,
    labels: np.ndarray,
    classes: int,
    device: torch.device,
    *,
    backbones: Backbones | None = None,
    has_validation: bool = False,
    teacher_size: int = 0,
) -> Method:
    """Return the recipe's method with its initial weights.

    Args:
        recipe: The resolved recipe.
        labels: (N,) the given label of each training image.
        classes: The number of classes.
        device: The device to train on.
        backbones: The source of the backbones. By default they are random, which is enough to time a step.
        has_validation: Whether the run holds out a validation split.
        teacher_size: The size of the teacher's embeddings, or 0 if the run has no teacher.
    """
    smallest = min(recipe.schedule.batch_size, len(labels))
    require(
        smallest >= 2 * world_size(),
        f"A batch of {smallest} is too small for {world_size()} processes, because batch norm needs 2 images in each. "
        "Use fewer processes.",
    )
    precision = recipe.runtime.precision
    bf16 = gains_from_bf16(device) if precision == "auto" else precision == "bf16"
    model = recipe.model
    is_warm = model.is_warm and recipe.head.kind != "linear"
    new_backbone: Callable[[], nn.Module] = backbones.to_train if backbones else model.build

    def new_net(head: Head | None = None) -> Net:
        backbone = new_backbone()
        if not isinstance(backbone, Outside):
            backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
        sharded_head = ShardedHead(head or recipe.head, classes, model.embedding_size, is_warm=is_warm)
        net = Net(backbone, sharded_head, bf16=bf16, fp16=precision == "fp16")
        if model.freeze:
            net.freeze(model.freeze)
        if teacher_size and model.distillation:
            net.imitation = Imitation(teacher_size, model.embedding_size, model.distillation)
        return net.to(device)

    torch.manual_seed(derive(recipe.seed, "weights"))
    setup = Setup(
        labels=torch.from_numpy(labels).to(device, torch.long),
        classes=classes,
        schedule=recipe.schedule,
        new_net=new_net,
        has_validation=has_validation,
        told_noise_rate=recipe.data.noise_rate,
        is_warm=is_warm,
        has_teacher=teacher_size > 0,
    )
    method = recipe.method.build(setup).to(device)
    if backbones:  # A network that the method resets later must start as it would in a run that never stopped.
        new_backbone = backbones.first
    return method


def pick_loader(recipe: Recipe, device: torch.device) -> type[ImageLoader]:
    """Return the loader class that `runtime.loader` names. On a GPU, "auto" chooses DALI if DALI works.

    Raises:
        UserError: If the recipe asks for DALI, and it cannot run.
    """
    name = recipe.runtime.loader
    if name == "memory" or recipe.data.is_cifar:
        return MemoryLoader
    if name == "opencv" or (name == "auto" and not (device.type == "cuda" and has_dali())):
        return ImageLoader
    require(has_dali(), "runtime.loader=dali needs DALI: pip install nvidia-dali-cuda130")
    problem = dali_problem(device)
    if not problem:
        return DaliLoader
    require(name == "auto", f"DALI cannot start: {problem} Set runtime.loader=opencv, or run `facenoise doctor`.")
    rank_log.warning("DALI cannot start, so OpenCV decodes the images instead: %s", problem)
    return ImageLoader


def build_feed(data: Dataset, recipe: Recipe, device: torch.device, kind: type[ImageLoader]) -> Feed:
    """Return the feed that makes batches of `data`. `kind` is the loader class that `pick_loader` returned."""
    labels = torch.from_numpy(data.labels).to(device, torch.long)
    if network := recipe.model.frozen_network:
        return Feed(FeatureLoader(network, data.images, device), labels, recipe.schedule.batch_size)
    shrink = Shrink(recipe.model.resolution)
    workers = default_workers(device) if recipe.runtime.workers is None else recipe.runtime.workers
    loader = MemoryLoader(data.images, device, shrink) if kind is MemoryLoader else kind(data.images, device, workers)
    return Feed(loader, labels, recipe.schedule.batch_size, recipe.data.augment, shrink)
