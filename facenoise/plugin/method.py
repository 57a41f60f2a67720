"""The classes that a method derives from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import partial
from typing import ClassVar, Protocol

from torch import Tensor, nn

from facenoise.errors import require
from facenoise.models.logits import Head
from facenoise.models.net import Net
from facenoise.plugin.rounds import Batch, Round
from facenoise.plugin.schedule import Schedule


class NetFactory(Protocol):
    def __call__(self, head: Head | None = None) -> Net:
        """A new network on the training device, with the recipe's head or the one given."""
        ...


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a method is built from. It holds neither true labels nor test data."""

    labels: Tensor  # (N,) the given label of each sample id, on the training device
    classes: int
    schedule: Schedule
    new_net: NetFactory
    has_validation: bool = False
    told_noise_rate: float = 0.0  # The recipe's data.noise_rate, for the baselines whose papers are told it.


@dataclass(frozen=True, kw_only=True)
class NoiseEstimate:
    """What a method concluded about the labels, for the report and the run's audit."""

    closed_rate: float
    open_rate: float
    settled: bool = True  # False if the network was too weak to tell hard faces from wrong labels.
    trust: Tensor  # (N,) The lower, the likelier that the label is wrong.
    kinds: Tensor | None = None  # (N, 3) the probabilities of clean, closed-set and open-set


class Method(nn.Module, ABC):
    """Keep every piece of state in a parameter or buffer, allocated in `__init__`. Then resuming is exact."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.net = setup.new_net()  # The one that is evaluated and exported.

    @abstractmethod
    def plan(self) -> list[Round]:
        """Depends on options only, never on results."""

    def predict(self, images: Tensor) -> Tensor:
        """(B,) the true class of each of the global batch's samples."""
        return self.net(images).topk(1)[1][:, 0]

    def predict_label(self, images: Tensor) -> Tensor:
        """(B,) the label that each is likeliest to have been given, which is what noisy validation checks."""
        return self.predict(images)

    def sample_loss(self, batch: Batch) -> Tensor:
        """(B,) the loss by which the method tells labels apart, for `compare`'s histograms."""
        return self.net(batch.images).cross_entropy(batch.labels)

    def noise_estimate(self) -> NoiseEstimate | None:
        return None

    def transition(self) -> Tensor | None:
        """The estimate of P(given j | true i), (c, c) or with a last row for outsiders, if the method has it whole."""
        return None

    def reset(self, *nets: Net) -> None:
        """New weights, in place. Call it in `prepare`."""
        for net in nets:
            net.load_state_dict(self.setup.new_net(net.head.options).state_dict())


@dataclass(frozen=True, kw_only=True)
class MethodOptions(ABC):
    """How a recipe names a method. `--set method.FIELD=…` reaches a subclass's fields."""

    noise_aware: ClassVar[bool] = True  # Whether a run on faces ends with an audit.

    @abstractmethod
    def build(self, setup: Setup) -> Method: ...

    def _check(self, *, shares: str = "", counts: str = "") -> None:
        """The fields named in `shares` are from 0 to 1, those in `counts` at least 1, and no number is negative."""
        for name, value in ((field.name, getattr(self, field.name)) for field in fields(self)):
            if isinstance(value, int | float):
                require(name not in shares.split() or 0 <= value <= 1, f"method.{name} must be from 0 to 1.")
                require(name not in counts.split() or value >= 1, f"method.{name} must be at least 1.")
                require(value >= 0, f"method.{name} cannot be negative.")


def plain_loss(net: Net, batch: Batch) -> dict[str, Tensor]:
    """Cross entropy with the head's margin, believing every label."""
    return {"loss": net(batch.images).margin_loss(batch.labels).mean()}


def weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    """Divided by the weights' sum, so that doubting labels does not lower the learning rate."""
    return (weights * losses).sum() / weights.detach().sum().clamp(min=1)


@dataclass(frozen=True, kw_only=True)
class OneLoss(MethodOptions):
    """A method with no state: subclass this and write `loss`."""

    warmup: float = 0.0  # The share of the schedule that uses `plain_loss` first.

    def __post_init__(self) -> None:
        require(0 <= self.warmup <= 1, "method.warmup must be from 0 to 1.")

    @abstractmethod
    def loss(self, net: Net, batch: Batch) -> dict[str, Tensor]: ...

    def build(self, setup: Setup) -> Method:
        return _OneLossMethod(setup, self)


class _OneLossMethod(Method):
    def __init__(self, setup: Setup, options: OneLoss) -> None:
        super().__init__(setup)
        self.options = options

    def plan(self) -> list[Round]:
        schedule = self.setup.schedule
        optim, warm = schedule.optim(self.net), schedule.part(self.options.warmup)
        plain, own = partial(plain_loss, self.net), partial(self.options.loss, self.net)
        return [
            *(Round(stage="warm-up", epoch=e, optim=optim, loss=plain) for e in range(warm)),
            *(Round(stage="train", epoch=e, optim=optim, loss=own) for e in range(warm, schedule.epochs)),
        ]
