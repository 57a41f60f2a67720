"""All that the author of a method needs.

A method is a module that holds all its state, and a fixed list of rounds. A round is one pass over the
training set with one loss. The loop does the rest: batches, steps, evaluation, checkpoints and resuming.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.errors import require
from facenoise.models.logits import Logits
from facenoise.models.net import Net
from facenoise.ops.rows import Rows

__all__ = [
    "Batch",
    "Logits",
    "Method",
    "MethodOptions",
    "Net",
    "NoiseEstimate",
    "OneLoss",
    "Optim",
    "Round",
    "Run",
    "Schedule",
    "Setup",
]


@dataclass(frozen=True, kw_only=True)
class Optim:
    name: str  # Consecutive rounds that use one name share the optimiser's state.
    modules: Sequence[nn.Module]  # These train; the rest of the method is in eval mode.
    build: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    lr: Callable[[float], float]  # Of the fractional epoch.


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """SGD with momentum. Positions are shares of the whole, so changing `epochs` stretches everything."""

    epochs: int = 20
    batch_size: int = 512  # Over all processes.
    lr: float = 0.1
    decay: Literal["step", "cosine"] = "step"
    milestones: tuple[float, ...] = (0.25, 0.5, 0.75)  # Where "step" divides the rate by 10.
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

    def lr_at(self, epoch: float) -> float:
        done = epoch / self.epochs
        if done < self.ramp:
            return self.lr * (0.01 + 0.99 * done / self.ramp)
        if self.decay == "cosine":
            return self.lr * (1 + math.cos(math.pi * (done - self.ramp) / (1 - self.ramp))) / 2
        return self.lr * 0.1 ** sum(done >= milestone for milestone in self.milestones)

    def sgd(self, *modules: nn.Module) -> Optim:
        build = partial(torch.optim.SGD, lr=self.lr, momentum=self.momentum, weight_decay=self.weight_decay)
        return Optim(name="sgd", modules=modules, build=build, lr=self.lr_at)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a method is built from. It holds neither true labels nor test data."""

    labels: Tensor  # (N,) the given label of each sample id, on the training device
    classes: int
    schedule: Schedule
    new_net: Callable[[], Net]


@dataclass(frozen=True, kw_only=True)
class Batch:
    images: Tensor  # This rank's part of the batch: (b, 3, H, W) RGB in [-1, 1], augmented
    ids: Tensor  # (B,) the global batch's positions in the training set, to index per-sample buffers
    labels: Tensor  # (B,) as given


class Run(Protocol):
    """What `prepare` may ask of the loop."""

    rng: np.random.Generator  # Fixed by the seed and the round.

    def scan(self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None = None) -> Rows:
        """A row of `function(images)` for each of `ids` (default: all): eval mode, no gradient, no augmentation."""
        ...

    def restore_best(self, stage: str) -> None:
        """Return the method to its best epoch of the stage just ended, by noisy validation accuracy."""
        ...

    def log(self, figures: dict[str, float]) -> None:
        """Add figures to this round's record."""
        ...


@dataclass(frozen=True, kw_only=True)
class Round:
    stage: str
    epoch: int  # The position on the schedule, from 0.
    optim: Optim
    loss: Callable[[Batch], dict[str, Tensor]]  # Scalars: "loss" is minimised, and all are logged.
    prepare: Callable[[Run], None] | None = None  # Runs once, before the steps, and writes into the method.
    keep_best: bool = False  # Whether a later round will call `restore_best` for this stage.


@dataclass(frozen=True, kw_only=True)
class NoiseEstimate:
    """What a method concluded about the labels, for the report."""

    closed_rate: float
    open_rate: float
    settled: bool = True  # False if the network was too weak to tell hard faces from wrong labels.
    trust: Tensor  # (N,) The lower, the likelier that the label is wrong.


class Method(nn.Module, ABC):
    """Keep every piece of state in a parameter or buffer, allocated in `__init__`. Then resuming is exact."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.net = setup.new_net()  # The one that is evaluated and exported.

    @abstractmethod
    def plan(self) -> list[Round]:
        """Depends on options only, never on results."""

    def noise_estimate(self) -> NoiseEstimate | None:
        return None


@dataclass(frozen=True, kw_only=True)
class MethodOptions(ABC):
    """How a recipe names a method. `--set method.FIELD=…` reaches a subclass's fields."""

    @abstractmethod
    def build(self, setup: Setup) -> Method: ...


@dataclass(frozen=True, kw_only=True)
class OneLoss(MethodOptions):
    """A method with one stage and no state: subclass this and write `loss`."""

    @abstractmethod
    def loss(self, net: Net, batch: Batch) -> dict[str, Tensor]: ...

    def build(self, setup: Setup) -> Method:
        return _SingleStage(setup, self)


class _SingleStage(Method):
    def __init__(self, setup: Setup, options: OneLoss) -> None:
        super().__init__(setup)
        self.options = options

    def plan(self) -> list[Round]:
        sgd, loss = self.setup.schedule.sgd(self.net), partial(self.options.loss, self.net)
        return [Round(stage="train", epoch=e, optim=sgd, loss=loss) for e in range(self.setup.schedule.epochs)]
