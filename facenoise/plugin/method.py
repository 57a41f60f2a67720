"""Defines a method's base classes, the `Setup` that it is built from, and the `NoiseEstimate` that it reports."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from facenoise.networks.logits import Head
from facenoise.networks.net import Net
from facenoise.plugin.ranges import annotated_ranges
from facenoise.plugin.rounds import Batch, Round
from facenoise.plugin.schedule import Schedule


class NetFactory(Protocol):
    """The type of `Setup.new_net`."""

    def __call__(self, head: Head | None = None) -> Net:
        """Return a new network on the training device, with `head` or otherwise the recipe's head."""
        ...


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The inputs from which a method is built. They include neither true labels nor test data.

    Attributes:
        labels: (N,) the given label of each sample id, from 0 to c − 1, on the training device.
        classes: The number of classes, c.
        schedule: The recipe's epochs, batch size and optimiser.
        new_net: A function that returns a new `Net` with the recipe's backbone. It takes an optional other `Head`.
        has_validation: Whether the run holds out noisy validation data, which `Run.validate` needs.
        told_noise_rate: The recipe's `data.noise_rate`, for the baselines that assume a known noise rate.
        is_warm: Whether the networks start pretrained, with each class centre at the centroid of its trusted faces.
        has_teacher: Whether a teacher judges the labels.
    """

    labels: Tensor
    classes: int
    schedule: Schedule
    new_net: NetFactory
    has_validation: bool = False
    told_noise_rate: float = 0.0
    is_warm: bool = False
    has_teacher: bool = False

    @property
    def can_judge_at_once(self) -> bool:
        """Whether `Run.judge` gives useful verdicts before the first step."""
        return self.is_warm or self.has_teacher

    def warmup_epochs(self, share: float) -> int:
        """Return the length of a warm-up that takes `share` of the schedule. A pretrained network needs none."""
        return 0 if self.is_warm else self.schedule.part(share)


@dataclass(frozen=True, kw_only=True)
class NoiseEstimate:
    """A method's conclusions about the labels, for the report and the run's audit.

    Attributes:
        closed_rate: The share of the samples that show another listed person.
        open_rate: The share of the samples that show nobody listed.
        settled: Whether the estimate is reliable. It is false if the network was too weak to tell hard faces from
            wrong labels.
        trust: (N,) any score that ranks the labels. A lower score means that the label is more likely to be wrong.
        kinds: (N, 3) each sample's probabilities of clean, closed-set and open-set, if the method has them. The
            run's audit uses them for the training samples if the finished model may have memorised the labels.
    """

    closed_rate: float
    open_rate: float
    settled: bool = True
    trust: Tensor
    kinds: Tensor | None = None


class Method(nn.Module, ABC):
    """A way to train: its networks, its state, and its `plan`.

    Keep every piece of state in a parameter or buffer, allocated in `__init__`. Then resuming is exact.

    Attributes:
        setup: The inputs that the method was built from.
        net: The network that is evaluated and exported.
        former_names: A map from the old name of a buffer or submodule to its present name. Set it in a subclass when
            you rename either, so that earlier runs still resume.
    """

    former_names: ClassVar[Mapping[str, str]] = {}

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.net = setup.new_net()

    @abstractmethod
    def plan(self) -> list[Round]:
        """Return every round of the run, in order. The plan may depend on options, but never on results."""

    def predict(self, images: Tensor) -> Tensor:
        """Return (B,) the likeliest true classes of the global batch, given this rank's (b, 3, H, W) images."""
        _, classes = self.net(images).topk(1)
        return classes[:, 0]

    def predict_label(self, images: Tensor) -> Tensor:
        """Return (B,) the likeliest given labels, right or wrong. Validation compares them with its noisy labels."""
        return self.predict(images)

    def sample_loss(self, batch: Batch) -> Tensor:
        """Return (B,) the loss by which the method tells right labels from wrong, for `compare`'s histograms."""
        return self.net(batch.images).cross_entropy(batch.labels)

    def noise_estimate(self) -> NoiseEstimate | None:
        """Return the method's conclusions about the labels, or None if it has none.

        Every rank calls this after training, and after any epoch in which the method has logged `noise_rate`.
        """
        return None

    def transition(self) -> Tensor | None:
        """Return the estimate of P(given label j | true class i), or None if the method has no dense matrix.

        The matrix is (c, c), or (c + 1, c) with a last row for open-set samples.
        """
        return None

    def reset(self, *nets: Net) -> None:
        """Give each of `nets` its initial weights again, or new random ones. Call it in a round's `prepare`."""
        for net in nets:
            fresh = self.setup.new_net(net.head.options)
            if self.setup.is_warm:  # The head stays, because random centres would harm a pretrained backbone.
                net.backbone.load_state_dict(fresh.backbone.state_dict())
            else:
                net.load_state_dict(fresh.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load the state as `nn.Module` does, but also accept the `former_names`."""
        if self.former_names:
            state_dict = {self._present_name(key): value for key, value in state_dict.items()}
        return super().load_state_dict(state_dict, strict, assign)

    def _present_name(self, key: str) -> str:
        attribute, dot, rest = key.partition(".")
        return self.former_names.get(attribute, attribute) + dot + rest


@dataclass(frozen=True, kw_only=True)
class MethodOptions(ABC):
    """A method's options in a recipe. Subclass this as a frozen dataclass, and `--set method.FIELD=…` sets the fields.

    A field annotated as `Share`, `Count` or `NonNegative[...]` is checked. For other rules, write a `__post_init__`
    that calls `super().__post_init__()` and then `require`.

    Attributes:
        noise_aware: Whether a run on faces ends with an audit. This is a class attribute, not a field.
        takes_teacher: Whether the method's losses call `with_teacher`, so that a recipe may set `model.teacher`. This
            is a class attribute too.

    Raises:
        UserError: If a field is outside the range of its annotation.
    """

    noise_aware: ClassVar[bool] = True
    takes_teacher: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, allowed in annotated_ranges(type(self)):
            allowed.check(name, getattr(self, name))

    @abstractmethod
    def build(self, setup: Setup) -> Method:
        """Return the method with these options, for the data and networks that `setup` describes."""
