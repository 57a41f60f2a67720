import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch

from facenoise.devices import pick_device, reuse_freed_memory
from facenoise.errors import require
from facenoise.experiments.speed.epochs import epoch_rows, pass_rows, synthetic_records
from facenoise.experiments.speed.families import cifar_rows, family_rows
from facenoise.experiments.speed.meters import with_peaks
from facenoise.experiments.speed.steps import step_row
from facenoise.progress import log
from facenoise.recipe import Recipe, load_recipe


def benchmark(
    *,
    backbones: Sequence[str] = (),
    batch_sizes: Sequence[int] = (),
    classes: int = 100_000,
    steps_only: bool = False,
    check: bool = False,
) -> list[dict[str, Any]]:
    """Speed and memory on synthetic data, beside plain PyTorch. `check` first trains every method for a few steps."""
    device = pick_device()
    gpu = device.type == "cuda"
    # A long run would compile on a GPU. The rate is low so that the two trainers stay close enough to compare.
    common = ["schedule.lr=1e-3", f"runtime.compile={'on' if gpu else 'auto'}"]
    recipes = [
        load_recipe("ms1mv0_arcface", [*common, f"model.backbone={name}", f"schedule.batch_size={size}"])
        for name, size in product(backbones or ["mbf"] * gpu + ["mobilefacenet"], batch_sizes or [128] + [512] * gpu)
    ]
    require(all(recipe.model.is_for_faces for recipe in recipes), "--backbone must be one for faces.")
    require(2 <= classes <= 10_000_000, "--classes must be from 2 to 10,000,000.")
    if not gpu:
        reuse_freed_memory()  # The baseline gains from it too.
    rows = []
    with tempfile.TemporaryDirectory(prefix="facenoise-") as scratch:
        for row in _rows(recipes, classes, device, Path(scratch), steps_only, check):
            log.info("Measured: %s.", row["name"])
            rows.append(
                {**row, "device": torch.cuda.get_device_name() if gpu else f"CPU, {torch.get_num_threads()} threads"}
            )
    return rows


def _rows(
    recipes: list[Recipe], classes: int, device: torch.device, scratch: Path, steps_only: bool, check: bool
) -> Iterator[dict[str, Any]]:
    gpu, last = device.type == "cuda", recipes[-1]

    def describe(recipe: Recipe) -> dict[str, Any]:
        return {"backbone": recipe.model.backbone, "batch_size": recipe.schedule.batch_size, "classes": classes}

    if check:
        yield from family_rows(synthetic_records(scratch / "few", 96), device, scratch)
    for recipe in recipes:
        yield (step := step_row(recipe, classes, device, turns=5) | describe(recipe))
    if steps_only:
        return
    data = synthetic_records(scratch / "records", (200 if gpu else 3) * last.schedule.batch_size)
    for row in with_peaks(epoch_rows(last, data, max(classes, len(data.classes)), device, scratch), device):
        yield row | describe(last) | {"share_of_step_rate": row["images_per_second"] / step["images_per_second"]}
    for row in with_peaks(pass_rows(last, data, device, scratch), device):
        yield row | describe(last)
    yield from with_peaks(cifar_rows(device, 50_000 if gpu else 128, scratch), device)
