"""A short run of every shipped recipe's method on the device, and the time of a CIFAR epoch."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from facenoise.data.dataset import Dataset, remap
from facenoise.data.images import ArrayImages
from facenoise.experiments.build import build_method
from facenoise.experiments.experiment import build_feed
from facenoise.experiments.run_folder import RunFolder
from facenoise.experiments.speed.epochs import Unsaved
from facenoise.methods import S2E
from facenoise.recipe import Recipe, load_recipe
from facenoise.recipe.loading import shipped_recipes


def _random_cifar(count: int) -> Dataset:
    pixels = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    return Dataset(ArrayImages(pixels, "random"), *remap(np.arange(count) % 10))


def _run(
    recipe: Recipe, data: Dataset, device: torch.device, folder: Path, *, validate: bool
) -> tuple[Unsaved, list[dict[str, Any]]]:
    method = build_method(recipe, data.labels, len(data.classes), device, has_validation=validate)
    feed = build_feed(data, recipe, device)
    trainer = Unsaved(method, recipe, RunFolder(folder), feed, feed if validate else None)
    return trainer, trainer.run()


def cifar_rows(device: torch.device, count: int, scratch: Path) -> Iterator[dict[str, Any]]:
    recipe = load_recipe("cifar10_ce", ["schedule.epochs=2"])
    last = _run(recipe, _random_cifar(count), device, scratch / "cifar", validate=False)[1][-1]
    rate = last["steps"] * recipe.schedule.batch_size / last["seconds"]
    described = {"backbone": recipe.model.backbone, "batch_size": recipe.schedule.batch_size, "classes": 10}
    yield {"name": "epoch, CIFAR", **described, "images_per_second": rate, "epoch_seconds": 50_000 / rate}


def family_rows(faces: Dataset, device: torch.device, scratch: Path) -> Iterator[dict[str, Any]]:
    """With small backbones. A method that cannot train on this device raises its error."""
    for name in shipped_recipes():
        if name.startswith(("ms1mv0", "cifar10_")):
            on_faces = name.startswith("ms1mv0")
            small = [
                f"model.backbone={'tiny' if on_faces else 'small32'}",
                "model.embedding_size=32",
                "schedule.lr=0.01",
            ]
            recipe = load_recipe(name, [*small, "schedule.epochs=2", "schedule.batch_size=16", "runtime.workers=0"])
            if isinstance(recipe.method, S2E):
                recipe = replace(recipe, method=replace(recipe.method, groups=1, trials=2, subset=1))
            data = faces.select(np.arange(96)).without_empty_classes() if on_faces else _random_cifar(96)
            trainer, history = _run(recipe, data, device, scratch / name, validate=True)
            graph = trainer.stepper.graph
            yield {
                "name": f"check, {name}",
                "steps": sum(r["steps"] for r in history),
                "graph": bool(graph and not graph.refused),
            }
