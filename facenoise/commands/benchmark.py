"""The `benchmark` command, which runs the speed test."""

import tempfile
from collections.abc import Sequence
from itertools import chain, product
from pathlib import Path
from typing import Any

import torch

from facenoise.devices import pick_device
from facenoise.errors import explain_memory, require
from facenoise.progress import log
from facenoise.speed.short_runs import method_recipes, method_row
from facenoise.speed.suite import speed_rows, timed_recipe

_MOST_CLASSES = 10_000_000


def benchmark(
    *,
    backbones: Sequence[str] = (),
    batch_sizes: Sequence[int] = (),
    classes: int = 100_000,
    steps_only: bool = False,
    check: bool = False,
) -> list[dict[str, Any]]:
    """Measure speed and memory on synthetic data, and compare the training step with plain PyTorch.

    Args:
        backbones: The names of the face backbones to time. The default is MobileFaceNet, and with a GPU also `mbf`.
        batch_sizes: The batch sizes to time. The default is 128, and with a GPU also 512.
        classes: The number of classes in the head.
        steps_only: Whether to measure only the training step.
        check: Whether to first train every shipped method for a few steps.

    Returns:
        A row for each measurement, with its `name` and `device`. docs/speed.md lists the other fields.

    Raises:
        UserError: If an argument is invalid, memory runs out, or the tuned step's loss differs from the plain step's.
    """
    device = pick_device()
    gpu = device.type == "cuda"
    backbones = backbones or (["mbf", "mobilefacenet"] if gpu else ["mobilefacenet"])
    batch_sizes = batch_sizes or ([128, 512] if gpu else [128])
    recipes = [timed_recipe(backbone, size, device) for backbone, size in product(backbones, batch_sizes)]
    require(all(recipe.model.is_for_faces for recipe in recipes), "--backbone must name a backbone for faces.")
    require(2 <= classes <= _MOST_CLASSES, f"--classes must be from 2 to {_MOST_CLASSES:,}.")
    device_name = torch.cuda.get_device_name() if gpu else f"CPU, {torch.get_num_threads()} threads"

    rows = []
    with tempfile.TemporaryDirectory(prefix="facenoise-") as folder, explain_memory("Lower --batch-size or --classes."):
        scratch = Path(folder)
        checks = (method_row(name, device, scratch) for name in (method_recipes() if check else ()))
        for row in chain(checks, speed_rows(recipes, classes, device, scratch, steps_only=steps_only)):
            log.info("Measured: %s.", row["name"])
            rows.append({**row, "device": device_name})
    return rows
