"""Runs the parts of the speed test in order, for `benchmark` and `doctor --full`."""

from collections.abc import Iterator
from pathlib import Path

import torch

from facenoise.devices import reuse_freed_memory
from facenoise.recipe import Recipe, load_recipe
from facenoise.speed.epochs import epoch_rows, pass_rows, synthetic_records
from facenoise.speed.meters import with_peaks
from facenoise.speed.short_runs import CIFAR_IMAGES, Row, cifar_rows
from facenoise.speed.steps import step_row

_TURNS = 5
_EPOCH_STEPS = {"cuda": 200, "cpu": 3}
_CIFAR_IMAGES = {"cuda": CIFAR_IMAGES, "cpu": 128}


def timed_recipe(backbone: str, batch_size: int, device: torch.device) -> Recipe:
    """Return the ArcFace recipe to time. On a GPU it is compiled, as a long run would be."""
    settings = [
        f"model.backbone={backbone}",
        f"schedule.batch_size={batch_size}",
        "schedule.lr=1e-3",  # A low learning rate keeps the tuned step and the plain step close enough to compare.
        f"runtime.compile={'on' if device.type == 'cuda' else 'auto'}",
    ]
    return load_recipe("ms1mv0_arcface", settings)


def speed_rows(
    recipes: list[Recipe], classes: int, device: torch.device, scratch: Path, *, steps_only: bool = False
) -> Iterator[Row]:
    """Yield a row for each recipe's training step.

    Unless `steps_only` is set, rows follow for epochs, loading, scans and ONNX with the last recipe, and then for
    CIFAR.
    """

    def describe(recipe: Recipe) -> Row:
        return {"backbone": recipe.model.backbone, "batch_size": recipe.schedule.batch_size, "classes": classes}

    if device.type == "cpu":
        reuse_freed_memory()  # The plain step gains from this too.
    for recipe in recipes:
        step = step_row(recipe, classes, device, _TURNS)
        yield step | describe(recipe)
    if steps_only:
        return

    data = synthetic_records(scratch / "records", _EPOCH_STEPS[device.type] * recipe.schedule.batch_size)
    for row in with_peaks(epoch_rows(recipe, data, max(classes, len(data.classes)), device, scratch), device):
        yield row | describe(recipe) | {"share_of_step_rate": row["images_per_second"] / step["images_per_second"]}
    for row in with_peaks(pass_rows(recipe, data, device, scratch), device):
        yield row | describe(recipe)
    yield from with_peaks(cifar_rows(device, _CIFAR_IMAGES[device.type], scratch), device)
