"""Determinant-based mutual information (Xu et al. 2019)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from facenoise.errors import require
from facenoise.plugin import Batch, Method, MethodOptions, Round, Run, Setup, Stream, plain_loss

_RIDGE = 1e-9  # Keeps the loss finite when all predictions are alike. Far under any entry that matters.


@dataclass(frozen=True, kw_only=True)
class DMI(MethodOptions):
    classes: Literal["all", "batch"] = "all"  # "batch" is a variant for more classes than a batch can hold.
    tune: float = 1.0  # The length of fine-tuning, which follows the schedule, as a share of it.
    lr: float = 1e-6

    def __post_init__(self) -> None:
        self._check()
        require(self.lr > 0, "method.lr must be above 0.")

    def build(self, setup: Setup) -> Method:
        require(
            self.classes == "batch" or setup.classes <= 2 * setup.schedule.batch_size,
            f"Exact DMI needs all {setup.classes:,} classes in each batch. Set method.classes=batch.",
        )
        return DMIMethod(setup, self)


def dmi_loss(posteriors: Tensor, labels: Tensor, columns: Tensor) -> Tensor:
    """−log |det PᵀY / B|. `posteriors` is (B, n), for the classes `columns`. Absent and repeated ones are left out."""
    given = labels[:, None] == columns
    used = given.any(0) & ~(columns[:, None] == columns).tril(-1).any(1)
    joint = posteriors.double().T @ given.double() / len(labels)
    identity = torch.eye(len(columns), dtype=torch.double, device=labels.device)
    return -(joint + _RIDGE * identity).where(used[:, None] & used, identity).slogdet()[1].float()


class DMIMethod(Method):
    def __init__(self, setup: Setup, options: DMI) -> None:
        super().__init__(setup)
        self.options = options

    def plan(self) -> list[Round]:
        schedule, end = self.setup.schedule, self.setup.schedule.epochs
        gentle = replace(schedule, lr=self.options.lr, decay="step", milestones=(), ramp=0, weight_decay=1e-4)
        plain = partial(Round, stage="warm-up", optim=schedule.optim(self.net), loss=partial(plain_loss, self.net))
        tune = partial(Round, stage="tune", optim=gentle.optim(self.net, name="tune"), loss=self.loss, keep_best=True)
        last = end + schedule.part(self.options.tune)
        return [
            *(plain(epoch=e) for e in range(end)),
            *(tune(epoch=e, streams=lambda: [Stream(share=2)]) for e in range(end, last)),
            Round(stage="select", epoch=last, prepare=self.select),
        ]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        labels = batch.labels
        columns = labels if self.options.classes == "batch" else torch.arange(self.setup.classes, device=labels.device)
        posteriors = self.net(batch.images).probability(columns.repeat(len(labels), 1))
        return {"loss": dmi_loss(posteriors, labels, columns)}

    def select(self, run: Run) -> None:
        run.restore_best("tune")
