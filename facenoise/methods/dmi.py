"""Determinant-based mutual information (Xu et al. 2019)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from facenoise.methods.stages import stage
from facenoise.plugin import Batch, Method, MethodOptions, NonNegative, Round, Setup, Stream, plain_loss, require

# This ridge keeps the loss finite when all predictions are equal. It is far below any entry that matters.
_RIDGE = 1e-9
# Fine-tuning follows the authors' code, whose batches of 256 are twice the usual size.
_TUNING_BATCHES = 2
_TUNING_WEIGHT_DECAY = 1e-4


@dataclass(frozen=True, kw_only=True)
class DMI(MethodOptions):
    """Cross entropy, followed by fine-tuning with the loss −log |det(PᵀY / B)|.

    P holds a batch's (B, c) posteriors, and Y holds its (B, c) one-hot labels. Each of the two stages ends by
    restoring its epoch with the best noisy validation accuracy.

    Departure from the paper: a class that is absent from the batch is left out of the determinant, which would
    otherwise be 0.
    A tiny ridge keeps the loss finite.

    Attributes:
        classes: The classes that the determinant covers: "all", or only the classes in the "batch". The second is a
            variant for more classes than a batch can hold.
        tune: The length of fine-tuning as a share of the schedule. These epochs come after the schedule.
        lr: The constant learning rate of fine-tuning.
    """

    classes: Literal["all", "batch"] = "all"
    tune: NonNegative[float] = 1.0
    lr: NonNegative[float] = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.lr > 0, "method.lr must be above 0.")

    def build(self, setup: Setup) -> Method:
        require(
            self.classes == "batch" or setup.classes <= _TUNING_BATCHES * setup.schedule.batch_size,
            f"Exact DMI needs all {setup.classes:,} classes in each batch. Set method.classes=batch.",
        )
        return DMIMethod(setup, self)


def dmi_loss(posteriors: Tensor, labels: Tensor, columns: Tensor) -> Tensor:
    """Return −log |det(PᵀY / B)|. `posteriors` is (B, n), and holds the probabilities of the (n,) classes `columns`."""
    one_hot = labels[:, None] == columns
    joint = posteriors.double().T @ one_hot.double() / len(labels)

    # An absent or repeated class would make the matrix singular, so it gets the identity's row and column.
    is_repeat = (columns[:, None] == columns).tril(-1).any(1)
    is_used = one_hot.any(0) & ~is_repeat
    identity = torch.eye(len(columns), dtype=torch.double, device=labels.device)
    matrix = torch.where(is_used[:, None] & is_used, joint + _RIDGE * identity, identity)
    return -matrix.slogdet().logabsdet.float()


class DMIMethod(Method):
    """DMI's stages and loss."""

    def __init__(self, setup: Setup, options: DMI) -> None:
        super().__init__(setup)
        self.options = options

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        constant = replace(
            schedule, lr=self.options.lr, decay="step", milestones=(), ramp=0, weight_decay=_TUNING_WEIGHT_DECAY
        )
        end = schedule.epochs + schedule.part(self.options.tune)
        train = partial(stage, keep_best=True)
        warm_up = train(
            "warm-up", range(schedule.epochs), optim=schedule.optim(self.net), loss=partial(plain_loss, self.net)
        )
        tune = train(
            "tune",
            range(schedule.epochs, end),
            prepare=lambda run: run.restore_best("warm-up"),
            optim=constant.optim(self.net, name="tune"),
            loss=self.loss,
            streams=lambda: [Stream(share=_TUNING_BATCHES)],
        )
        return [*warm_up, *tune, Round(stage="select", epoch=end, prepare=lambda run: run.restore_best("tune"))]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        labels = batch.labels
        columns = labels if self.options.classes == "batch" else torch.arange(self.setup.classes, device=labels.device)
        posteriors = self.net(batch.images).probability(columns.repeat(len(labels), 1))
        return {"loss": dmi_loss(posteriors, labels, columns)}
