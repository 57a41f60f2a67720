"""Compares facenoise's tuned training step with the *plain step*, which is written in ordinary PyTorch."""

import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.data.images import CROP
from facenoise.distributed import gather_rows, world_size
from facenoise.engine.graphs import EAGER_STEPS, tensors_in
from facenoise.engine.stepper import Stepper
from facenoise.errors import require
from facenoise.networks.net import channels_last
from facenoise.plugin import Batch
from facenoise.recipe import Recipe
from facenoise.speed.meters import Work, in_turn, peak_bytes, seconds
from facenoise.speed.short_runs import Row
from facenoise.training.build import build_method

# The largest allowed relative difference between the two losses. Rounding in bf16 stays well under it.
_MOST_LOSS_DIFFERENCE = 0.05
UNTUNED = "Train with --set runtime.compile=off runtime.graph=false, and report this."


class PlainTrainer(nn.Module):
    """The plain step: eager mode, a dense fp32 ArcFace head and standard SGD. With `bf16`, the backbone uses bf16."""

    def __init__(self, recipe: Recipe, classes: int, device: torch.device, *, bf16: bool) -> None:
        super().__init__()
        self.recipe = recipe
        self.bf16 = bf16
        self.backbone = recipe.model.build().to(device)
        self.centres = nn.Parameter(0.01 * torch.randn(classes, recipe.model.embedding_size, device=device))
        options = recipe.schedule
        self.optimiser = torch.optim.SGD(self.parameters(), options.lr, options.momentum, 0, options.weight_decay)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        scale = self.recipe.head.scale
        margin = self.recipe.head.margin
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            embeddings = self.backbone(images.contiguous())
        cosines = F.linear(F.normalize(embeddings.float()), F.normalize(self.centres))
        with torch.no_grad():  # The cheapest way to add the margin is in place and outside autograd.
            angles = cosines.gather(1, labels[:, None]).clamp(-1, 1).arccos()
            turned = angles.cos() - margin * math.sin(margin)
            cosines.scatter_(1, labels[:, None], (angles + margin).cos().where(angles + margin < math.pi, turned))
        return F.cross_entropy(scale * cosines, labels)

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        loss = self.loss(images, labels)
        loss.backward()
        if self.recipe.schedule.clip:
            nn.utils.clip_grad_norm_(self.backbone.parameters(), self.recipe.schedule.clip)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.detach()


class SideBySide:
    """The tuned step and the plain step, which start from the same weights and alternate between the same two batches.

    On several processes, every rank gets the same part of a batch. The job's loss and gradients then equal the plain
    step's on that one part.
    """

    def __init__(self, recipe: Recipe, classes: int, device: torch.device) -> None:
        recipe = replace(recipe, head=replace(recipe.head, learn_scale=False))  # The plain step has a fixed scale.
        self.lr = recipe.schedule.lr
        self.method = build_method(recipe, np.zeros(recipe.schedule.batch_size, np.int64), classes, device)
        self.stepper = Stepper(self.method, recipe)
        self.round = self.method.plan()[0]
        assert self.round.optim
        self.optimiser = self.stepper.begin(self.round.optim)

        net = self.method.net
        self.plain = PlainTrainer(recipe, classes, device, bf16=net.bf16)
        self.plain.backbone.load_state_dict(net.backbone.state_dict())
        self.plain.centres.data.copy_(gather_rows(net.head.centres.detach(), classes))
        self._first_weights = _flat(net.backbone.parameters())

        size = recipe.schedule.batch_size // world_size()
        ids = torch.arange(size * world_size(), device=device)
        rng = torch.Generator().manual_seed(0)
        self._plain_batches = []
        self._tuned_batches = []
        for _ in range(2):
            images = (2 * torch.rand(size, 3, CROP, CROP, generator=rng) - 1).to(device)
            labels = torch.randint(classes, (size,), generator=rng).to(device)
            self._plain_batches.append((images, labels))
            self._tuned_batches.append(
                Batch(views=(channels_last(images),), ids=ids, labels=labels.repeat(world_size()))
            )
        self._plain_losses: list[Tensor] = []
        self._tuned_losses: list[Tensor] = []

    def close(self) -> None:
        """Free the graphs now. They are in reference cycles, so otherwise they would wait for the garbage collector."""
        self.stepper.end()

    def plain_step(self) -> None:
        images, labels = self._plain_batches[len(self._plain_losses) % 2]
        self._plain_losses.append(self.plain.step(images, labels))

    def tuned_step(self) -> None:
        step = len(self._tuned_losses)
        terms = self.stepper.step(self.round, [self._tuned_batches[step % 2]], self.lr, seed=step)
        self._tuned_losses.append(terms["loss"].clone())

    def check_losses(self, steps: int) -> float:
        """Return the largest relative difference between the two losses in the first `steps` steps.

        Raises:
            UserError: If the difference is more than rounding can explain.
        """
        ratios = torch.stack(self._tuned_losses[:steps]) / torch.stack(self._plain_losses[:steps])
        difference = float((ratios - 1).abs().max())
        require(
            difference < _MOST_LOSS_DIFFERENCE,
            f"The tuned step's loss differs from plain PyTorch's by {difference:.1%}. {UNTUNED}",
        )
        return difference

    def weight_difference(self) -> float:
        """Return the distance between the two backbones, relative to how far the plain step has moved its weights."""
        tuned = _flat(self.method.net.backbone.parameters())
        plain = _flat(self.plain.backbone.parameters())
        return float((tuned - plain).norm() / (plain - self._first_weights).norm())


def _flat(parameters: Iterable[Tensor]) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in parameters])


def step_row(recipe: Recipe, classes: int, device: torch.device, turns: int) -> Row:
    """Return the speed and the peak memory of both steps. Each speed is the median of `turns` timings."""
    with closing(SideBySide(recipe, classes, device)) as pair:
        return _timed(pair, recipe, device, turns)


def _timed(pair: SideBySide, recipe: Recipe, device: torch.device, turns: int) -> Row:
    first_step = seconds(pair.tuned_step, device)
    pair.plain_step()
    warm_up_steps = EAGER_STEPS + 1 if pair.stepper.graph else 1

    def peak_megabytes(step: Work, module: nn.Module, optimiser: torch.optim.Optimizer) -> float:
        held = tensors_in([module.state_dict(), optimiser.state])
        return peak_bytes(lambda: seconds(step, device, warm_up_steps), device, held) / 1e6

    plain_peak = peak_megabytes(pair.plain_step, pair.plain, pair.plain.optimiser)
    tuned_peak = peak_megabytes(pair.tuned_step, pair.method, pair.optimiser)
    steps_per_turn = 20 if device.type == "cuda" else 1
    plain_time, tuned_time = in_turn([pair.plain_step, pair.tuned_step], device, turns, steps_per_turn)
    compiled = bool(pair.stepper.compiler.enabled)
    return {
        "name": "training step",
        "images_per_second": recipe.schedule.batch_size / tuned_time,
        "peak_memory_mb": tuned_peak,
        "baseline_images_per_second": recipe.schedule.batch_size / plain_time,
        "baseline_peak_memory_mb": plain_peak,
        "speedup": plain_time / tuned_time,
        "compile_seconds": max(first_step - tuned_time, 0) if compiled else 0.0,
        "compiled": compiled,
        "graph": pair.stepper.used_graphs,
        "loss_difference": pair.check_losses(warm_up_steps + 2),
    }
