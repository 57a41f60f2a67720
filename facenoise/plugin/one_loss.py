"""Defines the base class for a method that is only a loss, and the functions that most losses use."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from facenoise.networks.net import Net
from facenoise.plugin.method import Method, MethodOptions, Setup
from facenoise.plugin.ranges import Share
from facenoise.plugin.rounds import Batch, Round


def plain_loss(net: Net, batch: Batch) -> dict[str, Tensor]:
    """Return the cross entropy with the head's margin, treating every label as correct.

    Args:
        net: The network to train. `partial(plain_loss, net)` is a round's `loss`.
        batch: The batch, whose first view and labels are used.

    Returns:
        The mean over the global batch, under the key "loss". It includes the teacher's loss, if the run has one.
    """
    features = net.features(batch.images)
    return with_teacher({"loss": net.head(features).margin_loss(batch.labels).mean()}, net, features, batch)


def with_teacher(terms: dict[str, Tensor], net: Net, features: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Return a step's `terms` with the distillation loss added, or unchanged if the run has no such loss.

    Args:
        terms: The scalars of a loss. Without a "loss" among them, only the distillation loss is trained.
        net: The student.
        features: (B, d) its `features` of the batch's images.
        batch: The batch. Its labels are not used, so a face with a wrong label teaches as much as any other.
    """
    if not net.imitation:
        return terms
    distillation = net.imitation(features, batch.teacher)
    return terms | {"loss": terms.get("loss", 0) + net.imitation.weight * distillation, "distillation": distillation}


def weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    """Return Σ weights·losses / Σ weights, so that low weights do not lower the learning rate.

    Args:
        losses: The losses, in any shape, usually (B,).
        weights: The non-negative weights, in the same shape.

    Returns:
        A scalar. The divisor is at least 1, and no gradient flows through it.
    """
    return (weights * losses).sum() / weights.detach().sum().clamp(min=1)


@dataclass(frozen=True, kw_only=True)
class OneLoss(MethodOptions):
    """A method with one network and no state: subclass this and write `loss`.

    Attributes:
        warmup: The share of the schedule that uses `plain_loss` first.
    """

    warmup: Share = 0.0

    @abstractmethod
    def loss(self, net: Net, batch: Batch) -> dict[str, Tensor]:
        """Return the loss of one step. Keep shapes fixed, and read no tensor's value.

        Args:
            net: The network. `net(batch.images)` gives the global batch's `Logits`.
            batch: The images and their given labels.

        Returns:
            Scalars by name. "loss" is minimised, and all are recorded in metrics.json and TensorBoard.
        """

    def build(self, setup: Setup) -> Method:
        """Return a method that warms up, and then trains with `loss` for the rest of the schedule."""
        return _OneLossMethod(setup, self)


class _OneLossMethod(Method):
    def __init__(self, setup: Setup, options: OneLoss) -> None:
        super().__init__(setup)
        self.options = options

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        optim = schedule.optim(self.net)
        warmup_epochs = self.setup.warmup_epochs(self.options.warmup)
        # Each stage's rounds share one loss object, so that the engine compiles and captures it only once.
        warm_up = partial(Round, stage="warm-up", optim=optim, loss=partial(plain_loss, self.net))
        train = partial(Round, stage="train", optim=optim, loss=partial(self.options.loss, self.net))
        rounds = [warm_up(epoch=epoch) for epoch in range(warmup_epochs)]
        return rounds + [train(epoch=epoch) for epoch in range(warmup_epochs, schedule.epochs)]
