"""The product's training step beside the baseline's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.engine.graphs import EAGER_STEPS, tensors_in
from facenoise.engine.stepper import Stepper
from facenoise.errors import require
from facenoise.experiments.build import build_method
from facenoise.experiments.speed.baseline import PlainTrainer
from facenoise.experiments.speed.meters import in_turn, peak_bytes, seconds
from facenoise.plugin import Batch
from facenoise.recipe import Recipe

_AGREEMENT = 0.05  # Of the losses, relative. Rounding in bf16 stays well under it, and a stale graph does not.


def _held(module: nn.Module, optimiser: torch.optim.Optimizer) -> Iterator[Tensor]:
    return tensors_in([module.state_dict(), optimiser.state])


def step_row(recipe: Recipe, classes: int, device: torch.device, turns: int) -> dict[str, Any]:
    """Both start from the same weights and see the same batches, so their losses must agree too."""
    size, rng = recipe.schedule.batch_size, torch.Generator().manual_seed(0)
    method = build_method(recipe, np.zeros(size, np.int64), classes, device)
    stepper, round_ = Stepper(method, recipe), method.plan()[0]
    assert round_.optim
    optimiser, plain = stepper.begin(round_.optim), PlainTrainer(recipe, classes, device, bf16=method.net.bf16)
    plain.backbone.load_state_dict(method.net.backbone.state_dict())
    plain.centres.data.copy_(method.net.head.centres)

    batches = []
    for _ in range(2):
        images = (2 * torch.rand(size, 3, 112, 112, generator=rng) - 1).to(device)
        batches.append(
            (
                images,
                images.contiguous(memory_format=torch.channels_last),
                torch.randint(classes, (size,), generator=rng).to(device),
            )
        )
    ids, theirs, ours = torch.arange(size, device=device), list[Tensor](), list[Tensor]()

    def baseline() -> None:
        images, _, labels = batches[len(theirs) % 2]
        theirs.append(plain.step(images, labels))

    def tuned() -> None:
        _, images, labels = batches[len(ours) % 2]
        terms = stepper.step(round_, Batch(views=(images,), ids=ids, labels=labels), recipe.schedule.lr, len(ours))
        ours.append(terms["loss"].clone())

    first, more = seconds(tuned, device), EAGER_STEPS + 1 if stepper.graph else 1
    baseline()
    peaks = [
        peak_bytes(lambda: seconds(step, device, more), device, _held(*owner))  # noqa: B023
        for step, owner in ((baseline, (plain, plain.optimiser)), (tuned, (method, optimiser)))
    ]
    slow, fast = in_turn([baseline, tuned], device, turns, 20 if device.type == "cuda" else 1)
    error = float((torch.stack(ours) / torch.stack(theirs) - 1)[: more + 2].abs().max())
    require(
        error < _AGREEMENT,
        f"The tuned step's loss differs from plain PyTorch's by {error:.1%}. Train with "
        "--set runtime.compile=off runtime.graph=false, and report this.",
    )
    return {
        "name": "training step",
        "images_per_second": size / fast,
        "peak_memory_mb": peaks[1] / 1e6,
        "baseline_images_per_second": size / slow,
        "baseline_peak_memory_mb": peaks[0] / 1e6,
        "speedup": slow / fast,
        "compile_seconds": max(first - fast, 0) if method.net.tuned else 0.0,
        "compiled": method.net.tuned is not None,
        "graph": stepper.used_graphs,
        "loss_difference": error,
    }
