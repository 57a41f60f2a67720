"""Short runs of the real loop on synthetic data: a few steps of every shipped method, and a CIFAR epoch."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from facenoise.data.dataset import Dataset, remap
from facenoise.data.images import ArrayImages
from facenoise.data.synthetic import synthetic_faces
from facenoise.distributed import world_size
from facenoise.engine.loop import Trainer
from facenoise.engine.outputs import Outputs
from facenoise.methods import S2E
from facenoise.recipe import Recipe, load_recipe
from facenoise.recipe.shipped import shipped_recipes
from facenoise.training.build import build_feed, build_method, pick_loader

Row = dict[str, Any]
CIFAR_IMAGES = 50_000
CIFAR_CLASSES = 10
_STEPS = 6  # An epoch has this many steps, which is enough to capture a graph and replay it.
_IMAGES_EACH = 8


class Unsaved(Trainer):
    """A trainer that writes no checkpoints. In such short epochs, saving would take most of the time."""

    def save(self) -> None:
        pass


def build_trainer(
    recipe: Recipe,
    data: Dataset,
    device: torch.device,
    folder: Path,
    *,
    classes: int | None = None,
    validate: bool = False,
    kind: type[Trainer] = Unsaved,
) -> Trainer:
    """Return a trainer on `data`. With `validate`, the same data is also the validation set.

    `classes` can give the head more classes than the data has.
    """
    folder.mkdir(parents=True, exist_ok=True)
    method = build_method(recipe, data.labels, classes or len(data.classes), device, has_validation=validate)
    feed = build_feed(data, recipe, device, pick_loader(recipe, device))
    return kind(method, recipe, Outputs(folder), feed, feed if validate else None)


def method_recipes() -> list[str]:
    """Return the names of shipped recipes that together cover every method, on faces and on CIFAR."""
    return [name for name in shipped_recipes() if name.startswith(("ms1mv0", "cifar10_"))]


def shortened(name: str) -> tuple[Recipe, Dataset]:
    """Return the shipped recipe `name` with a small backbone and two short epochs, and synthetic data for it."""
    on_faces = not name.startswith("cifar")
    batch_size = max(16, 4 * world_size())  # Some methods halve it, and batch norm needs 2 images on each rank.
    recipe = load_recipe(
        name,
        [
            f"model.backbone={'tiny' if on_faces else 'small32'}",
            "model.embedding_size=32",
            "schedule.lr=0.01",
            "schedule.epochs=2",
            f"schedule.batch_size={batch_size}",
            "runtime.workers=0",
        ],
    )
    if isinstance(recipe.method, S2E):
        recipe = replace(recipe, method=replace(recipe.method, groups=1, trials=2, subset=1))
    count = _STEPS * batch_size
    return recipe, synthetic_faces(count // _IMAGES_EACH, _IMAGES_EACH, seed=0) if on_faces else _random_cifar(count)


def method_row(name: str, device: torch.device, scratch: Path) -> Row:
    """Run every stage of a shipped recipe, and return its row. A method that fails on this device raises its error."""
    trainer = build_trainer(*shortened(name), device, scratch / name, validate=True)
    history = trainer.run()
    steps = sum(record["steps"] for record in history)
    return {"name": f"check, {name}", "steps": steps, "graph": trainer.stepper.used_graphs}


def cifar_rows(device: torch.device, count: int, scratch: Path) -> Iterator[Row]:
    """Yield the time of a CIFAR epoch, extrapolated from the second of two epochs on `count` random images."""
    recipe = load_recipe("cifar10_ce", ["schedule.epochs=2"])
    last = build_trainer(recipe, _random_cifar(count), device, scratch / "cifar").run()[-1]
    rate = last["steps"] * recipe.schedule.batch_size / last["seconds"]
    yield {
        "name": "epoch, CIFAR",
        "backbone": recipe.model.backbone,
        "batch_size": recipe.schedule.batch_size,
        "classes": CIFAR_CLASSES,
        "images_per_second": rate,
        "epoch_seconds": CIFAR_IMAGES / rate,
    }


def _random_cifar(count: int) -> Dataset:
    pixels = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    return Dataset(ArrayImages(pixels, "random"), *remap(np.arange(count) % CIFAR_CLASSES))
