"""Optimisers and their learning rates."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import nn

from facenoise.errors import require


@dataclass(frozen=True, kw_only=True)
class Optim:
    name: str  # Rounds that use one name share the optimiser's state.
    modules: Sequence[nn.Module]  # These train; the rest of the method is in eval mode.
    build: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    lr: Callable[[float], float]  # Of the fractional epoch.

    @staticmethod
    def gentle(module: nn.Module, lr: float) -> "Optim":
        """Adam at a constant rate, as the revision of a transition matrix uses."""
        return Optim(name="adam", modules=[module], build=partial(torch.optim.Adam, fused=True), lr=lambda _: lr)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Positions are shares of the whole, so changing `epochs` stretches everything."""

    epochs: int = 20
    batch_size: int = 512  # Over all processes.
    optimiser: Literal["sgd", "adam"] = "sgd"
    lr: float = 0.1
    decay: Literal["step", "cosine", "linear"] = "step"
    milestones: tuple[float, ...] = (0.25, 0.5, 0.75)  # "step" divides by 10 at each; "linear" falls from the first.
    ramp: float = 0.0  # The rate rises linearly over this share.
    momentum: float = 0.9
    weight_decay: float = 5e-4
    clip: float = 5.0  # The largest gradient norm of a backbone; 0 for no limit.

    def __post_init__(self) -> None:
        require(self.epochs >= 1, "schedule.epochs must be at least 1.")
        require(self.batch_size >= 2, "schedule.batch_size must be at least 2, for batch norm.")
        require(self.lr > 0, "schedule.lr must be above 0.")
        require(0 <= self.ramp < 1 and 0 <= self.momentum < 1, "schedule.ramp and momentum must be from 0 to under 1.")
        require(min(self.weight_decay, self.clip) >= 0, "schedule.weight_decay and clip cannot be negative.")
        require(
            all(a < b for a, b in pairwise((0, *self.milestones, 1))),
            "schedule.milestones are rising shares of the run, between 0 and 1, such as 0.5,0.75.",
        )

    def part(self, share: float) -> int:
        """So much of the schedule in whole epochs: at least one, unless `share` is 0."""
        return max(round(share * self.epochs), 1) if share else 0

    def lr_at(self, epoch: float) -> float:
        done = epoch / self.epochs
        if done < self.ramp:
            return self.lr * (0.01 + 0.99 * done / self.ramp)
        if self.decay == "cosine":
            return self.lr * (1 + math.cos(math.pi * (done - self.ramp) / (1 - self.ramp))) / 2
        if self.decay == "linear":
            return self.lr * min((1 - done) / (1 - min(self.milestones, default=0)), 1)
        return self.lr * 0.1 ** sum(done >= milestone for milestone in self.milestones)

    def optim(self, *modules: nn.Module, name: str = "main", start: int = 0) -> Optim:
        """Trains `modules` on this schedule, which begins at the epoch `start`."""
        build: Callable[..., torch.optim.Optimizer] = partial(torch.optim.SGD, momentum=self.momentum)
        if self.optimiser == "adam":
            build = partial(torch.optim.Adam, betas=(self.momentum, 0.999))
        build = partial(build, lr=self.lr, weight_decay=self.weight_decay, fused=True)
        return Optim(name=name, modules=modules, build=build, lr=lambda epoch: self.lr_at(epoch - start))
