"""Defines the optimisers and their learning-rate schedules."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import nn

from facenoise.errors import require

_RAMP_START = 0.01  # The ramp starts at this share of the learning rate, so that the first step is not wasted.
_STEP_DECAY = 0.1  # Each milestone multiplies the learning rate by this, as in the papers' schedules.
_ADAM_BETA2 = 0.999  # This is PyTorch's default.


@dataclass(frozen=True, kw_only=True)
class Optim:
    """The modules that a round trains, and their optimiser. Most methods get this from `Schedule.optim`.

    Attributes:
        name: The optimiser's key in a checkpoint. Rounds that use the same name share the optimiser's state.
        modules: The modules to train. The rest of the method is in eval mode.
        build: A function from the modules' parameters to a new optimiser.
        lr: A function from the fractional epoch to the learning rate.
    """

    name: str
    modules: Sequence[nn.Module]
    build: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    lr: Callable[[float], float]

    @staticmethod
    def constant_adam(module: nn.Module, lr: float) -> "Optim":
        """Return Adam at the constant learning rate `lr`, as used for revising a transition matrix."""
        return Optim(name="adam", modules=[module], build=partial(torch.optim.Adam, fused=True), lr=lambda _: lr)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The length of training, and its optimiser. Times are shares of the run, so they scale with `epochs`.

    Attributes:
        epochs: The number of passes over the training set. Some methods add stages after them.
        batch_size: The global batch size, summed over all processes.
        accumulate: The number of parts into which a batch is cut to save memory. Their gradients add up to one step.
        optimiser: "sgd", "adam" or "adamw".
        lr: The peak learning rate.
        decay: The shape of the decay. "step" divides the learning rate by 10 at each milestone. "cosine" and
            "polynomial" fall to 0 from the end of the ramp, and "linear" from the first milestone.
        power: The exponent of the polynomial decay.
        milestones: The times of the decay's steps, as increasing shares of the run.
        ramp: The share of the run over which the learning rate rises, linearly from a hundredth of `lr`.
        momentum: SGD's momentum, or Adam's β₁.
        weight_decay: The optimiser's L2 penalty, or AdamW's decay.
        decay_norms: Whether weight decay also applies to norms, biases and PReLU's slopes.
        clip: The maximum norm of a backbone's gradient, or 0 for no limit.

    Raises:
        UserError: If a value is out of range.
    """

    epochs: int = 20
    batch_size: int = 512
    accumulate: int = 1
    optimiser: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float = 0.1
    decay: Literal["step", "cosine", "linear", "polynomial"] = "step"
    power: float = 1.0
    milestones: tuple[float, ...] = (0.25, 0.5, 0.75)
    ramp: float = 0.0
    momentum: float = 0.9
    weight_decay: float = 5e-4
    decay_norms: bool = True
    clip: float = 5.0

    def __post_init__(self) -> None:
        require(self.epochs >= 1, "schedule.epochs must be at least 1.")
        require(self.batch_size >= 2, "schedule.batch_size must be at least 2, for batch norm.")
        require(self.accumulate >= 1, "schedule.accumulate must be at least 1.")
        require(min(self.lr, self.power) > 0, "schedule.lr and power must be above 0.")
        require(
            0 <= self.ramp < 1 and 0 <= self.momentum < 1, "schedule.ramp and momentum must be in the range [0, 1)."
        )
        require(min(self.weight_decay, self.clip) >= 0, "schedule.weight_decay and clip cannot be negative.")
        require(
            all(earlier < later for earlier, later in pairwise((0, *self.milestones, 1))),
            "schedule.milestones must be increasing shares of the run, between 0 and 1, such as 0.5,0.75.",
        )

    def part(self, share: float) -> int:
        """Return `share` of the schedule as a number of epochs, which is at least 1 unless `share` is 0."""
        if not share:
            return 0
        return max(round(share * self.epochs), 1)

    def lr_at(self, epoch: float) -> float:
        """Return the learning rate at the fractional `epoch`, counted from 0."""
        done = epoch / self.epochs
        if done < self.ramp:
            return self.lr * (_RAMP_START + (1 - _RAMP_START) * done / self.ramp)
        if self.decay == "cosine":
            return self.lr * (1 + math.cos(math.pi * (done - self.ramp) / (1 - self.ramp))) / 2
        if self.decay == "polynomial":
            return self.lr * max((1 - done) / (1 - self.ramp), 0) ** self.power
        if self.decay == "linear":
            decay_start = min(self.milestones, default=0)
            return self.lr * min((1 - done) / (1 - decay_start), 1)
        milestones_passed = sum(done >= milestone for milestone in self.milestones)
        return self.lr * _STEP_DECAY**milestones_passed

    def optim(self, *modules: nn.Module, name: str = "main", start: int = 0) -> Optim:
        """Return an optimiser that follows this schedule.

        Args:
            modules: The modules to train.
            name: The optimiser's `Optim.name`. Use a new name to start with fresh momentum.
            start: The epoch of the run at which the schedule begins.
        """
        return Optim(name=name, modules=modules, build=self._build, lr=lambda at: self.lr_at(at - start))

    def _build(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        everything = list(parameters)
        groups: list[dict[str, Any]] = [{"params": everything}]
        if not self.decay_norms:
            weights = [parameter for parameter in everything if parameter.dim() > 1]
            vectors = [parameter for parameter in everything if parameter.dim() <= 1]
            groups = [
                group for group in ({"params": weights}, {"params": vectors, "weight_decay": 0.0}) if group["params"]
            ]
        shared: dict[str, Any] = {"lr": self.lr, "weight_decay": self.weight_decay, "fused": True}
        if self.optimiser == "sgd":
            return torch.optim.SGD(groups, momentum=self.momentum, **shared)
        adam = torch.optim.AdamW if self.optimiser == "adamw" else torch.optim.Adam
        return adam(groups, betas=(self.momentum, _ADAM_BETA2), **shared)
